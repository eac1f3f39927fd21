"""Llama, and the models that use its class, such as SmolLM2. Defaults are those of transformers."""

from typing import Any, ClassVar, Literal, Self

from pydantic import AliasChoices, Field, PositiveFloat, PositiveInt, model_validator

from sparkport.models.architectures.base import Architecture, Keys
from sparkport.runtime.bundle.spec import Width


class LlamaRope(Keys):
    rope_type: Literal["default", "llama3"] = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    type: Literal["default", "llama3"] | None = None
    rope_theta: PositiveFloat | None = None
    partial_rotary_factor: float = Field(1, ge=1, le=1)
    factor: PositiveFloat | None = None
    low_freq_factor: PositiveFloat | None = None
    high_freq_factor: PositiveFloat | None = None
    original_max_position_embeddings: PositiveInt | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        scaling = self.scaling()
        if scaling is None and self.factor not in (None, 1):
            raise ValueError("there is a factor but no rope_type that uses it")
        if scaling and None in scaling.values():
            raise ValueError("llama3 scaling lacks one of its three factors or the original length")
        if scaling and scaling["high_freq_factor"] <= scaling["low_freq_factor"]:
            raise ValueError("high_freq_factor must be above low_freq_factor")
        return self

    def scaling(self) -> dict[str, Any] | None:
        if self.rope_type == "default":
            return None
        factors = self.model_dump(include={"factor", "low_freq_factor", "high_freq_factor"})
        return factors | {"original_context": self.original_max_position_embeddings}


class Llama(Architecture):
    model_type: ClassVar[str] = "llama"

    num_key_value_heads: Width | None = None
    head_dim: Width | None = None
    hidden_act: Literal["silu"] = "silu"
    tie_word_embeddings: bool = False
    rope_theta: PositiveFloat = 10000.0
    rope_scaling: LlamaRope | None = None
    rope_parameters: LlamaRope | None = None
    rope_interleaved: Literal[False] = False

    def spec_fields(self) -> dict[str, Any]:
        head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        rope = self.rope_scaling or self.rope_parameters or LlamaRope.model_validate({})
        theta = rope.rope_theta or self.rope_theta
        return {
            "kv_heads": self.num_key_value_heads or self.num_attention_heads,
            "head_dim": head_dim,
            "kinds": ["full"] * self.num_hidden_layers,
            "rope": {"full": {"dims": head_dim, "theta": theta, "scaling": rope.scaling()}},
            "activation": self.hidden_act,
            "tied": self.tie_word_embeddings,
        }
