"""What the families share: the common config keys, and where a checkpoint keeps each tensor."""

from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, PositiveFloat

from sparkport.models.architectures.inert_keys import INERT_KEYS, STORAGE_KEYS
from sparkport.runtime.bundle.spec import MAX_LAYERS, MAX_VOCAB, Kind, Spec, Width
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.schema import Record

EMBEDDING = "embedding.weight"
FIX = "sparkport runs only what it implements: check the config against the model's published one."

LayerType = Literal["sliding_attention", "full_attention"]
KINDS: dict[LayerType, Kind] = {"sliding_attention": "sw", "full_attention": "full"}

MODULES = {
    "embedding": "model.embed_tokens",
    "final_norm": "model.norm",
    "head": "lm_head",
    "attn_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{name: f"self_attn.{name}" for name in ("q_proj", "k_proj", "v_proj", "g_proj", "o_proj", "q_norm", "k_norm")},
    **{name: f"mlp.{name}" for name in ("gate_proj", "up_proj", "down_proj")},
}
"""The usual transformers module for each common name."""


@dataclass(frozen=True)
class Place:
    """`rows` of the stored tensor that has this shape and one of these names."""

    names: tuple[str, ...]
    shape: tuple[int, ...]
    rows: range


class Keys(Record):
    """A part of a config, under its Hugging Face names."""

    model_config = ConfigDict(strict=True)


class Architecture(Keys):
    model_type: ClassVar[str]
    modules: ClassVar[dict[str, str]] = MODULES

    hidden_size: Width
    intermediate_size: Width
    num_hidden_layers: Annotated[int, Field(gt=0, le=MAX_LAYERS)]
    num_attention_heads: Width
    vocab_size: Annotated[int, Field(gt=0, le=MAX_VOCAB)]
    rms_norm_eps: PositiveFloat
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False

    @classmethod
    def from_config(cls, config: dict[str, Any], what: str) -> Self:
        skipped = INERT_KEYS | STORAGE_KEYS
        unknown = [key for key in config if key not in cls.model_fields and key not in skipped]
        if unknown := [key for key in unknown if config[key] is not None]:
            raise SparkportError(
                f"{what} sets {', '.join(unknown)}, which sparkport does not implement and which may change the "
                "maths. If you know that it does not, pass a copy without it: --config FILE --weights DIR."
            )
        return cls.parse({key: config[key] for key in config if key in cls.model_fields}, what, FIX)

    def spec_fields(self) -> dict[str, Any]:
        """The fields of the spec that are particular to the family."""
        raise NotImplementedError

    def spec(self, what: str) -> Spec:
        fields: dict[str, Any] = {
            "architecture": self.model_type,
            "hidden": self.hidden_size,
            "mlp": self.intermediate_size,
            "heads": self.num_attention_heads,
            "vocab": self.vocab_size,
            "eps": self.rms_norm_eps,
        } | self.spec_fields()
        if len(fields["kinds"]) != self.num_hidden_layers:
            raise SparkportError(
                f"{what}: layer_types lists {len(fields['kinds'])} layers, but num_hidden_layers is "
                f"{self.num_hidden_layers}. Make them agree."
            )
        return Spec.parse(fields, what, FIX)

    def places(self, spec: Spec) -> dict[str, Place]:
        """Where each common name is stored. Neighbours with the same module are fused along their rows."""
        shapes = {EMBEDDING: (spec.vocab, spec.hidden), **spec.head_shapes()}
        for layer in range(spec.layers):
            shapes |= spec.layer_shapes(layer)
        if spec.tied:
            del shapes["head.weight"]
        parts: dict[str, list[str]] = {}
        for name in shapes:
            parts.setdefault(parameter_name(name, self.modules), []).append(name)
        places = {}
        for stored, names in parts.items():
            aliases = (stored, parameter_name(EMBEDDING, MODULES)) if names == [EMBEDDING] else (stored,)
            shape = (sum(shapes[name][0] for name in names), *shapes[names[0]][1:])
            start = 0
            for name in names:
                places[name] = Place(aliases, shape, range(start, start + shapes[name][0]))
                start += shapes[name][0]
        places.setdefault("head.weight", places[EMBEDDING])
        return places


def parameter_name(name: str, modules: dict[str, str]) -> str:
    """A common name such as `layer3.q_proj.weight`, as transformers spells it."""
    *layer, module, parameter = name.split(".")
    prefix = f"model.layers.{layer[0].removeprefix('layer')}." if layer else ""
    return f"{prefix}{modules[module]}.{parameter}"
