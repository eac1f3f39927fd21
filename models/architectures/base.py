"""What the families share: the common config keys, and how a config becomes a spec."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, PositiveFloat

from sparkport.models.architectures.inert_keys import INERT_KEYS, SHARED_KEYS, STORAGE_KEYS
from sparkport.models.architectures.places import MODULES, Names, Place
from sparkport.runtime.bundle.spec import MAX_LAYERS, MAX_VOCAB, Kind, Spec, Width
from sparkport.runtime.errors import SparkportError
from sparkport.runtime.progress import note
from sparkport.runtime.schema import Record

FIX = "sparkport runs only what it implements: check the config against the model's published one."

LayerType = Literal["sliding_attention", "full_attention"]
KINDS: dict[LayerType, Kind] = {"sliding_attention": "sw", "full_attention": "full"}
_RECURRENT: dict[str, Kind] = {"linear_attention": "delta", "conv": "conv"}

Layers = Annotated[int, Field(gt=0, le=MAX_LAYERS)]
Length = Annotated[int, Field(gt=1, le=1 << 40)]
Vocab = Annotated[int, Field(gt=0, le=MAX_VOCAB)]


class Keys(Record):
    """A part of a config, under its Hugging Face names."""

    model_config = ConfigDict(strict=True)


class Architecture(Keys):
    """A family's fields are the config keys that it implements, with transformers' defaults."""

    model_type: ClassVar[str]
    modules: ClassVar[dict[str, str]] = MODULES
    renamed: ClassVar[dict[str, str]] = {}
    stacked: ClassVar[str] = ""
    """This, `modules` and `renamed` make up the family's `Names`."""
    in_transformers: ClassVar[bool] = True

    hidden_size: Width
    intermediate_size: Width
    num_hidden_layers: Layers
    num_attention_heads: Width
    vocab_size: Vocab
    rms_norm_eps: PositiveFloat
    max_position_embeddings: Length | None = None
    attention_bias: bool = False
    mlp_bias: Literal[False] = False

    @classmethod
    def from_config(cls, config: dict[str, Any], what: str) -> Self:
        skipped = INERT_KEYS | STORAGE_KEYS | cls.model_fields.keys()
        unknown = [key for key in config if key not in skipped and config[key] is not None]
        any_may_be_read = not cls.in_transformers or has_own_code(config)
        if read := [key for key in unknown if any_may_be_read or key in SHARED_KEYS]:
            raise SparkportError(
                f"{what} sets {', '.join(read)}, which sparkport does not implement and which may change the "
                "maths. If you know that it does not, pass a copy without it: --config FILE --weights DIR."
            )
        if unknown:
            note(f"{what} sets {', '.join(unknown)}, which transformers never reads, so sparkport does not either.")
        return cls.parse({key: config[key] for key in config if key in cls.model_fields}, what, FIX)

    def spec_fields(self) -> dict[str, Any]:
        """Return the spec's fields that are particular to the family. A ValueError names keys that do not agree."""
        raise NotImplementedError

    def spec(self, what: str) -> Spec:
        common = {
            "architecture": self.model_type,
            "hidden": self.hidden_size,
            "mlp": self.intermediate_size,
            "heads": self.num_attention_heads,
            "vocab": self.vocab_size,
            "eps": self.rms_norm_eps,
        }
        try:
            fields = common | self.spec_fields()
            if self.attention_bias and not fields.get("qkv_bias"):  # Qwen2 has its biases whatever this key says
                raise ValueError(f"attention_bias is not implemented for {self.model_type}")
            return Spec.parse(fields, what, FIX)
        except (ValueError, OverflowError) as error:
            raise SparkportError(f"{what}: {error}. {FIX}") from None

    def max_context(self) -> int | None:
        """Return the longest sequence that the model was made for, if its config says."""
        return self.max_position_embeddings

    def places(self, spec: Spec) -> dict[str, Place]:
        return Names(self.modules, self.renamed, self.stacked).places(spec)

    def sizes(self, fields: dict[str, Any], **changes: Any) -> dict[str, Any]:
        """Return an entry of the spec's `resized`: a dense layer with the heads in `fields`, but for `changes`."""
        heads = {"heads": self.num_attention_heads, "kv_heads": fields["kv_heads"], "head_dim": fields["head_dim"]}
        return {"mlp": self.intermediate_size, **heads, **changes}

    def kinds(self, layer_types: list[Any]) -> list[Kind]:
        if len(layer_types) != self.num_hidden_layers:
            raise ValueError(
                f"layer_types lists {len(layer_types)} layers, but num_hidden_layers is {self.num_hidden_layers}"
            )
        return [_RECURRENT.get(layer_type) or KINDS[layer_type] for layer_type in layer_types]


def has_own_code(config: dict[str, Any]) -> bool:
    """Return whether the config names custom code for itself or the model. A custom tokenizer does not count."""
    classes = config.get("auto_map")
    return isinstance(classes, dict) and any(name.startswith(("AutoConfig", "AutoModel")) for name in classes)
