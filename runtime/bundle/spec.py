"""What the exporter and the host need to know of a model, whatever its family or file format."""

import json
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from sparkport.runtime.errors import SparkportError
from sparkport.runtime.schema import Record

MAX_LAYERS = 512
MAX_WIDTH = 1 << 18
MAX_VOCAB = 1 << 21
MAX_CONTEXT = 1 << 18

Kind = Literal["sw", "full"]
"""A layer's attention, sliding-window or full, spelled as in the graphs' input names."""

Width = Annotated[int, Field(gt=0, le=MAX_WIDTH)]


# Hashes of format 1 cover these even at their defaults.
_FIRST_DEFAULTS: dict[str, Any] = {"window": None, "attn_gate": None, "qk_norm": False, "qkv_bias": False, "tied": True}


class Llama3Scaling(Record):
    factor: PositiveFloat
    low_freq_factor: PositiveFloat
    high_freq_factor: PositiveFloat
    original_context: Annotated[int, Field(gt=0)]


class Rope(Record):
    dims: Width
    theta: PositiveFloat
    scaling: Llama3Scaling | None = None


class Sizes(Record):
    """Of one layer."""

    mlp: Width
    heads: Width
    kv_heads: Width
    head_dim: Width

    @property
    def group(self) -> int:
        """The query heads that read one KV head."""
        return self.heads // self.kv_heads


class Spec(Record):
    """Ask `sizes` for a layer's: the model's own hold only where `resized` has no others."""

    architecture: str
    hidden: Width
    mlp: Width
    heads: Width
    kv_heads: Width
    head_dim: Width
    vocab: Annotated[int, Field(gt=0, le=MAX_VOCAB)]
    eps: PositiveFloat
    kinds: Annotated[tuple[Kind, ...], Field(min_length=1, max_length=MAX_LAYERS)]
    window: Annotated[int, Field(ge=2)] | None = None
    rope: dict[Kind, Rope]
    activation: Literal["gelu", "silu"]
    attn_gate: Literal["sigmoid", "silu"] | None = None
    qk_norm: bool = False
    qkv_bias: bool = False
    tied: bool = True
    resized: dict[int, Sizes] = {}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if "sw" in self.kinds and self.window is None:
            raise ValueError("there are sliding layers but no window")
        for kind, sizes in {(kind, self.sizes(layer)) for layer, kind in enumerate(self.kinds)}:
            if sizes.heads % sizes.kv_heads:
                raise ValueError(f"{sizes.heads} query heads cannot share {sizes.kv_heads} KV heads evenly")
            if kind not in self.rope:
                raise ValueError(f"the {kind} layers have no rotary parameters")
            dims = self.rope[kind].dims
            if dims % 2 or dims > sizes.head_dim:
                raise ValueError(f"cannot rotate {dims} dimensions of a head of {sizes.head_dim}")
        return self

    @property
    def layers(self) -> int:
        return len(self.kinds)

    def sizes(self, layer: int) -> Sizes:
        return self.resized.get(layer) or Sizes(
            mlp=self.mlp, heads=self.heads, kv_heads=self.kv_heads, head_dim=self.head_dim
        )

    def parse_layers(self, text: str, flag: str = "--layers") -> range:
        """`all`, `A:B`, or `sliding` or `full` for the first layer of that type."""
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
        """What a source's hash covers. A field counts only where it is set, so that adding one changes no hash."""
        fields = _FIRST_DEFAULTS | self.model_dump(mode="json", exclude_defaults=True)
        fields["rope"] = {kind: {"scaling": None, **rope} for kind, rope in fields["rope"].items()}
        return json.dumps(fields, sort_keys=True)

    def layer_shapes(self, layer: int) -> dict[str, tuple[int, ...]]:
        """A layer's tensors under their common names. Matrices are [out, in]."""
        sizes = self.sizes(layer)
        q, kv = sizes.heads * sizes.head_dim, sizes.kv_heads * sizes.head_dim
        shapes: dict[str, tuple[int, ...]] = {
            "attn_norm.weight": (self.hidden,),
            "q_proj.weight": (q, self.hidden),
            "k_proj.weight": (kv, self.hidden),
            "v_proj.weight": (kv, self.hidden),
            "o_proj.weight": (self.hidden, q),
            "mlp_norm.weight": (self.hidden,),
            "gate_proj.weight": (sizes.mlp, self.hidden),
            "up_proj.weight": (sizes.mlp, self.hidden),
            "down_proj.weight": (self.hidden, sizes.mlp),
        }
        if self.attn_gate:
            shapes["g_proj.weight"] = (sizes.heads, self.hidden)
        if self.qk_norm:
            shapes |= {"q_norm.weight": (sizes.head_dim,), "k_norm.weight": (sizes.head_dim,)}
        if self.qkv_bias:
            shapes |= {"q_proj.bias": (q,), "k_proj.bias": (kv,), "v_proj.bias": (kv,)}
        return {f"layer{layer}.{name}": shape for name, shape in shapes.items()}

    def head_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"final_norm.weight": (self.hidden,), "head.weight": (self.vocab, self.hidden)}
