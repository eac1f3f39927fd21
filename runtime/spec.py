"""What the exporter and the host need to know of a model, whatever its family or file format."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from runtime.schema import Record

MAX_LAYERS = 512
MAX_WIDTH = 1 << 18
MAX_VOCAB = 1 << 21
MAX_CONTEXT = 1 << 18

Kind = Literal["sw", "full"]
"""A layer's attention, sliding-window or full, spelled as in the graphs' input names."""

Width = Annotated[int, Field(gt=0, le=MAX_WIDTH)]


class Llama3Scaling(Record):
    factor: PositiveFloat
    low_freq_factor: PositiveFloat
    high_freq_factor: PositiveFloat
    original_context: Annotated[int, Field(gt=0)]


class Rope(Record):
    dims: Width
    theta: PositiveFloat
    scaling: Llama3Scaling | None = None


class Spec(Record):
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

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} query heads cannot share {self.kv_heads} KV heads evenly")
        if "sw" in self.kinds and self.window is None:
            raise ValueError("there are sliding layers but no window")
        for kind in set(self.kinds):
            if kind not in self.rope:
                raise ValueError(f"the {kind} layers have no rotary parameters")
            dims = self.rope[kind].dims
            if dims % 2 or dims > self.head_dim:
                raise ValueError(f"cannot rotate {dims} dimensions of a head of {self.head_dim}")
        return self

    @property
    def layers(self) -> int:
        return len(self.kinds)

    @property
    def group(self) -> int:
        """The query heads that read one KV head."""
        return self.heads // self.kv_heads

    def layer_shapes(self, layer: int) -> dict[str, tuple[int, ...]]:
        """A layer's tensors under their common names. Matrices are [out, in]."""
        q, kv = self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes: dict[str, tuple[int, ...]] = {
            "attn_norm.weight": (self.hidden,),
            "q_proj.weight": (q, self.hidden),
            "k_proj.weight": (kv, self.hidden),
            "v_proj.weight": (kv, self.hidden),
            "o_proj.weight": (self.hidden, q),
            "mlp_norm.weight": (self.hidden,),
            "gate_proj.weight": (self.mlp, self.hidden),
            "up_proj.weight": (self.mlp, self.hidden),
            "down_proj.weight": (self.hidden, self.mlp),
        }
        if self.attn_gate:
            shapes["g_proj.weight"] = (self.heads, self.hidden)
        if self.qk_norm:
            shapes |= {"q_norm.weight": (self.head_dim,), "k_norm.weight": (self.head_dim,)}
        if self.qkv_bias:
            shapes |= {"q_proj.bias": (q,), "k_proj.bias": (kv,), "v_proj.bias": (kv,)}
        return {f"layer{layer}.{name}": shape for name, shape in shapes.items()}

    def head_shapes(self) -> dict[str, tuple[int, ...]]:
        return {"final_norm.weight": (self.hidden,), "head.weight": (self.vocab, self.hidden)}
