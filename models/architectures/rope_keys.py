"""A config's `rope_parameters` or `rope_scaling`, read as transformers reads them."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, Field, model_validator

from sparkport.models.architectures.base import Keys, Length

Fraction = Annotated[float, Field(gt=0, le=1)]
Theta = Annotated[float, Field(gt=1)]
Factor = Annotated[float, Field(ge=1e-6, le=1e6)]
RopeType = Literal["default", "linear", "proportional", "llama3", "yarn", "longrope", "su"]


class RopeKeys(Keys):
    rope_type: RopeType = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    type: RopeType | None = None
    rope_theta: Theta | None = None
    partial_rotary_factor: Fraction | None = None
    factor: Factor | None = None
    original_max_position_embeddings: Length | None = None
    attention_factor: Factor | None = None
    low_freq_factor: Factor | None = None
    high_freq_factor: Factor | None = None
    beta_fast: Factor | None = None
    beta_slow: Factor | None = None
    mscale: Annotated[float, Field(ge=0)] | None = None
    mscale_all_dim: Annotated[float, Field(ge=0)] | None = None
    truncate: bool = True
    short_factor: list[Factor] | None = None
    long_factor: list[Factor] | None = None

    @model_validator(mode="after")
    def _used(self) -> Self:
        if self.rope_type == "default" and self.factor not in (None, 1):
            raise ValueError("there is a factor but no rope_type that uses it")
        return self

    def rope(self, dims: int, theta: float, longest: int | None) -> dict[str, Any]:
        """Return the fields of a `Rope`. `theta` and `longest` are the config's own, for where these keys lack them."""
        theta = self.rope_theta or theta
        fields: dict[str, Any] = {"dims": dims, "theta": theta}
        match self.rope_type:
            case "linear" | "proportional" if self.factor:
                return fields | {"scaling": {"type": "linear", "factor": self.factor}}
            case "default" | "proportional":
                return fields
            case "llama3":
                return fields | self._llama3()
            case "yarn":
                return fields | self._yarn(dims, theta, *self._stretch(longest))
            case "longrope":
                return fields | self._longrope(*self._stretch(longest))
        raise ValueError(f"{self.rope_type} scaling is unknown to this family, or lacks its factor")

    def _stretch(self, longest: int | None) -> tuple[int, float]:
        """Return the length that the model was first trained at, and how many times longer it has been made."""
        original = self.original_max_position_embeddings or longest
        if not original or not (self.factor or longest):
            raise ValueError(f"{self.rope_type} scaling needs max_position_embeddings")
        return original, self.factor or (longest or original) / original

    def _llama3(self) -> dict[str, Any]:
        scaling = self.model_dump(include={"factor", "low_freq_factor", "high_freq_factor"})
        scaling["original_context"] = self.original_max_position_embeddings
        if None in scaling.values():
            raise ValueError("llama3 scaling lacks one of its three factors or the original length")
        if scaling["high_freq_factor"] <= scaling["low_freq_factor"]:
            raise ValueError("high_freq_factor must be above low_freq_factor")
        return {"scaling": scaling}

    def _yarn(self, dims: int, theta: float, original: int, factor: float) -> dict[str, Any]:
        def pair_that_makes(rotations: float) -> float:
            return dims * math.log(original / (rotations * 2 * math.pi)) / (2 * math.log(theta))

        def gain(mscale: float) -> float:
            return 1 + 0.1 * mscale * math.log(max(factor, 1))

        first, last = pair_that_makes(self.beta_fast or 32), pair_that_makes(self.beta_slow or 1)
        if self.truncate:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, dims - 1)
        usual = gain(self.mscale) / gain(self.mscale_all_dim) if self.mscale and self.mscale_all_dim else gain(1)
        scaling = {"type": "yarn", "factor": factor, "ramp": (first, last + 0.001 if last == first else last)}
        return {"scaling": scaling, "amplitude": self.attention_factor or usual}

    def _longrope(self, original: int, factor: float) -> dict[str, Any]:
        if not self.short_factor:
            raise ValueError("longrope scaling lacks its short_factor")
        usual = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
        scaling = {"type": "longrope", "factors": self.short_factor, "original_context": original}
        return {"scaling": scaling, "amplitude": self.attention_factor or usual}
