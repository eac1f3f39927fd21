"""What the exporter and the host need to know of a model, whatever its family or file format."""

import json
import re
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, PositiveFloat, model_validator

from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.bundle.rope import LongScaling, Rope
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.schema import Record

MAX_LAYERS = 512
MAX_WIDTH = 1 << 18
MAX_VOCAB = 1 << 21
MAX_CONTEXT = 1 << 18

Kind = Literal["sw", "full", "delta", "conv"]
"""How a layer mixes tokens: by sliding-window or full attention, spelled as in the graphs' input names, by the gated
delta rule, or by a short convolution."""

Width = Annotated[int, Field(gt=0, le=MAX_WIDTH)]
OptionalWidth = Annotated[int, Field(ge=0, le=MAX_WIDTH)]
Shapes = dict[str, tuple[int, ...]]

# Hashes of format 1 cover these even at their defaults.
_FIRST_DEFAULTS: dict[str, Any] = {"window": None, "attn_gate": None, "qk_norm": False, "qkv_bias": False, "tied": True}


class Experts(Record):
    """A mixture of experts. Each token goes through the `chosen` of `count` MLPs with the highest router logits."""

    count: Width
    chosen: Width
    width: Width
    renormalised: bool = True
    """Their weights are the softmax of the chosen logits; if not, their shares of the softmax of all."""
    own_norms: bool = False
    """Gemma's form, beside a dense MLP. With x the stream, the router reads `router_norm`(x) / sqrt(hidden), the
    weights are multiplied by `expert_scale`, and the branch is
    `dense_post_norm`(mlp(`mlp_norm`(x))) + `experts_post_norm`(experts(`experts_norm`(x)))."""

    @model_validator(mode="after")
    def _enough(self) -> Self:
        if self.chosen > self.count:
            raise ValueError(f"cannot choose {self.chosen} of {self.count} experts")
        return self


class Delta(Record):
    """The heads of the gated delta rule. Each value head has a state of `key_dim` by `value_dim`."""

    key_heads: Width
    value_heads: Width
    key_dim: Width
    value_dim: Width

    @model_validator(mode="after")
    def _grouped(self) -> Self:
        if self.value_heads % self.key_heads:
            raise ValueError(f"{self.value_heads} value heads cannot share {self.key_heads} key heads evenly")
        return self

    @property
    def conv_head(self) -> int | None:
        """The size of the heads in which the convolution is computed, which is cheapest, or None for whole rows.

        With a few tokens, QNN 2.51 computes garbage from heads of 32 channels or fewer.
        """
        return self.key_dim if self.key_dim == self.value_dim >= 64 else None

    @property
    def widths(self) -> tuple[int, int, int]:
        """The channels of the queries, the keys and the values."""
        return self.key_heads * self.key_dim, self.key_heads * self.key_dim, self.value_heads * self.value_dim


class Sizes(Record):
    """The sizes of one layer."""

    mlp: OptionalWidth
    heads: Width
    kv_heads: Width
    head_dim: Width
    experts: Experts | None = None
    rotary: bool = True
    k_as_v: bool = False
    """There is no v_proj: V starts as the output of k_proj, before its norm and rotation."""
    kv_from: Annotated[int, Field(ge=0)] | None = None
    """The earlier layer whose K and V this one reads, having none of its own."""

    @property
    def group(self) -> int:
        """The number of query heads that read one KV head."""
        return self.heads // self.kv_heads


class Spec(Record):
    """The architecture of a model. Ask `sizes` for a layer's sizes, since `resized` may override the model's own."""

    architecture: str
    hidden: Width
    mlp: OptionalWidth
    heads: Width
    kv_heads: Width
    head_dim: Width
    vocab: Annotated[int, Field(gt=0, le=MAX_VOCAB)]
    eps: PositiveFloat
    kinds: Annotated[tuple[Kind, ...], Field(min_length=1, max_length=MAX_LAYERS)]
    window: Annotated[int, Field(ge=2)] | None = None
    rope: dict[Kind, Rope]
    activation: Literal["gelu", "gelu_tanh", "silu"]
    attn_gate: Literal["sigmoid", "silu"] | None = None
    qk_norm: bool = False
    qkv_bias: bool = False
    tied: bool = True
    resized: dict[int, Sizes] = {}
    experts: Experts | None = None
    embedding_scale: PositiveFloat = 1.0
    score_scale: PositiveFloat | None = None
    """The factor on attention scores. None stands for 1 / sqrt(head_dim)."""
    branch_scale: PositiveFloat = 1.0
    """The factor on attention and the MLP as they are added to the stream."""
    logit_scale: PositiveFloat = 1.0
    logit_cap: PositiveFloat | None = None
    """Logits become cap * tanh(logits / cap)."""
    norm_offset: bool = False
    """Every norm's gain is 1 + its weight."""
    post_norms: bool = False
    """Attention and the MLP are normed before they are added to the stream."""
    v_norm: bool = False
    """Each head of V is normed, with no gain."""
    layer_scalar: bool = False
    """Each layer's whole output is multiplied by a stored number."""
    side: Width | None = None
    """The width of the input that each layer takes from the token itself. Those of all layers, side by side, are
    (`side_table`[token] * sqrt(side) + `side_proj_norm`(`side_proj`(scaled embedding) / sqrt(hidden))) / sqrt(2)."""
    gate_in_query: bool = False
    """Each head of q_proj is followed by as many channels whose sigmoid multiplies that head's result."""
    conv_taps: Annotated[int, Field(ge=2, le=16)] | None = None
    """How many tokens the causal convolution of a delta or conv layer sees."""
    delta: Delta | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if "sw" in self.kinds and self.window is None:
            raise ValueError("there are sliding layers but no window")
        for layer, kind in enumerate(self.kinds):
            sizes = self.sizes(layer)
            if sizes.heads % sizes.kv_heads:
                raise ValueError(f"{sizes.heads} query heads cannot share {sizes.kv_heads} KV heads evenly")
            if self.recurrent(layer) and not (self.conv_taps and (self.delta or kind == "conv")):
                raise ValueError(f"the {kind} layers have no sizes")
            if not self.recurrent(layer) and kind not in self.rope:
                raise ValueError(f"the {kind} layers have no rotary parameters")
            dims = self.rope[kind].dims if kind in self.rope else 0
            if dims % 2 or dims > sizes.head_dim:
                raise ValueError(f"cannot rotate {dims} dimensions of a head of {sizes.head_dim}")
            if not sizes.mlp and not sizes.experts:
                raise ValueError(f"layer {layer} has neither an MLP nor experts")
            if sizes.kv_from is not None and not self._can_share(sizes.kv_from, layer):
                raise ValueError(f"layer {layer} cannot read the K and V of layer {sizes.kv_from}")
        return self

    def _can_share(self, owner: int, reader: int) -> bool:
        if owner >= reader or self.kinds[owner] != self.kinds[reader]:
            return False
        theirs, ours = self.sizes(owner), self.sizes(reader)
        return theirs.kv_from is None and (theirs.kv_heads, theirs.head_dim) == (ours.kv_heads, ours.head_dim)

    @property
    def layers(self) -> int:
        return len(self.kinds)

    @property
    def hybrid(self) -> bool:
        """Whether some layers keep a recurrent state, which no mask can take back."""
        return self.conv_taps is not None

    def recurrent(self, layer: int) -> bool:
        return self.kinds[layer] in ("delta", "conv")

    def conv_width(self, layer: int) -> int:
        return sum(self.delta.widths) if self.delta and self.kinds[layer] == "delta" else self.hidden

    def sizes(self, layer: int) -> Sizes:
        return self.resized.get(layer) or Sizes(
            mlp=self.mlp, heads=self.heads, kv_heads=self.kv_heads, head_dim=self.head_dim, experts=self.experts
        )

    def rms(self, x: Array) -> Array:
        """Return what the model's norms divide each row by."""
        return np.asarray(np.sqrt(np.mean(x**2, axis=-1, keepdims=True) + np.float32(self.eps)))

    def capped(self, logits: Array) -> Array:
        """Apply the model's cap on logits, if it has one. A cap keeps their order, so it is left to the host."""
        cap = np.float32(self.logit_cap or 0)
        return cap * np.tanh(logits / cap) if cap else logits

    def check_context(self, context: int) -> None:
        """Refuse a context in which no cache can give what transformers computes."""
        for rope in self.rope.values():
            if isinstance(rope.scaling, LongScaling) and context > (limit := rope.scaling.original_context):
                raise SparkportError(
                    f"Past {limit:,} tokens this model's LongRoPE changes the angles of every earlier token too, "
                    f"which a KV cache cannot follow, so {context:,} tokens are too many. Use at most {limit:,}."
                )

    def parse_layers(self, text: str, flag: str = "--layers") -> range:
        """Parse `all`, `A:B`, or `sliding` or `full` for the first layer of that type."""
        text = text.strip().lower()
        if text in ("sliding", "full"):
            kind = "sw" if text == "sliding" else "full"
            if kind not in self.kinds:
                raise SparkportError(f"This model has no {text} layer. Choose layers by number, such as {flag} 0:1.")
            return range(self.kinds.index(kind), self.kinds.index(kind) + 1)
        match = re.fullmatch(r"(-?\d{1,9})?\s*:\s*(-?\d{1,9})?|all", text)
        if not match:
            raise SparkportError(f"Cannot read {flag} {text!r}. Use all, sliding, full, or A:B such as 0:4.")
        start, stop = int(match[1] or 0), int(match[2] or self.layers)
        if not 0 <= start < stop <= self.layers:
            raise SparkportError(
                f"{flag} {text} is out of range: the model has {self.layers} layers. "
                f"Use A:B with 0 <= A < B <= {self.layers}."
            )
        return range(start, stop)

    def identity(self) -> str:
        """Return the text that a source's hash covers.

        Unset fields are left out, so that adding one changes no hash.
        """
        fields = _FIRST_DEFAULTS | self.model_dump(mode="json", exclude_defaults=True)
        fields["rope"] = {kind: {"scaling": None, **rope} for kind, rope in fields["rope"].items()}
        return json.dumps(fields, sort_keys=True)

    def layer_shapes(self, layer: int) -> Shapes:
        """Return a layer's shapes by common name. Matrices are [out, in], and experts' rows follow one another."""
        sizes, gain = self.sizes(layer), (self.hidden,)
        shapes = self._recurrent_shapes(layer) if self.recurrent(layer) else self._attention_shapes(sizes)
        shapes |= self._mlp_shapes(sizes)
        if self.post_norms:
            shapes |= {"attn_post_norm.weight": gain, "mlp_post_norm.weight": gain}
        if self.side:
            shapes |= {"side_gate.weight": (self.side, self.hidden), "side_up.weight": (self.hidden, self.side)}
            shapes["side_norm.weight"] = gain
        if self.layer_scalar:
            shapes["layer_scalar.weight"] = (1,)
        return {f"layer{layer}.{name}": shape for name, shape in shapes.items()}

    def head_shapes(self) -> Shapes:
        return {"final_norm.weight": (self.hidden,), "head.weight": (self.vocab, self.hidden)}

    def side_shapes(self) -> Shapes:
        """Return the shapes of the tensors that make the side inputs, if the model has any."""
        if not self.side:
            return {}
        width = self.layers * self.side
        matrices: Shapes = {"side_table.weight": (self.vocab, width), "side_proj.weight": (width, self.hidden)}
        return matrices | {"side_proj_norm.weight": (self.side,)}

    def _attention_shapes(self, sizes: Sizes) -> Shapes:
        q, kv = sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
        rows = {"q": q} if sizes.kv_from is not None else {"q": q, "k": kv} | ({} if sizes.k_as_v else {"v": kv})
        shapes: Shapes = {"attn_norm.weight": (self.hidden,)}
        rows["q"] *= 1 + self.gate_in_query
        shapes |= {f"{name}_proj.weight": (count, self.hidden) for name, count in rows.items()}
        shapes["o_proj.weight"] = (self.hidden, q)
        if self.attn_gate:
            shapes["g_proj.weight"] = (sizes.heads, self.hidden)
        if self.qk_norm:
            shapes |= {f"{name}_norm.weight": (sizes.head_dim,) for name in rows if name != "v"}
        if self.qkv_bias:
            shapes |= {f"{name}_proj.bias": (count,) for name, count in rows.items()}
        return shapes

    def _recurrent_shapes(self, layer: int) -> Shapes:
        hidden, width, delta = self.hidden, self.conv_width(layer), self.delta
        shapes: Shapes = {"attn_norm": (hidden,), "conv": (width, self.conv_taps or 0)}
        if delta and self.kinds[layer] == "delta":
            heads, values = delta.value_heads, delta.widths[2]
            shapes |= {"conv_in": (width, hidden), "z_proj": (values, hidden), "out_proj": (hidden, values)}
            shapes |= {"beta_proj": (heads, hidden), "decay_proj": (heads, hidden)}
            shapes |= {"decay_bias": (heads,), "decay_rate": (heads,), "delta_normed": (delta.value_dim,)}
        else:
            shapes |= {"in_proj": (3 * hidden, hidden), "out_proj": (hidden, hidden)}
        return {f"{name}.weight": shape for name, shape in shapes.items()}

    def _mlp_shapes(self, sizes: Sizes) -> Shapes:
        shapes: Shapes = {"mlp_norm.weight": (self.hidden,)}
        if sizes.mlp:
            shapes |= dict.fromkeys(("gate_proj.weight", "up_proj.weight"), (sizes.mlp, self.hidden))
            shapes["down_proj.weight"] = (self.hidden, sizes.mlp)
        if experts := sizes.experts:
            shapes["router.weight"] = (experts.count, self.hidden)
            wide = (experts.count * experts.width, self.hidden)
            shapes |= {"expert_gate.weight": wide, "expert_up.weight": wide}
            shapes["expert_down.weight"] = (experts.count * self.hidden, experts.width)
            if experts.own_norms:
                norms = ("router_norm", "experts_norm", "experts_post_norm", "dense_post_norm")
                shapes |= {f"{name}.weight": (self.hidden,) for name in norms}
                shapes["expert_scale.weight"] = (experts.count,)
        return shapes
