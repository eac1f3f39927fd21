"""How a model turns positions into angles. `engine/rotary.py` makes the tables."""

from typing import Literal, Self

from pydantic import PositiveFloat, PositiveInt, model_validator

from sparkport.runtime.schema import Record


class Llama3Scaling(Record):
    factor: PositiveFloat
    low_freq_factor: PositiveFloat
    high_freq_factor: PositiveFloat
    original_context: PositiveInt


class LinearScaling(Record):
    type: Literal["linear"]
    factor: PositiveFloat


class YarnScaling(Record):
    """YaRN scaling, which goes from no change at pair `ramp[0]` to slowing by `factor` at pair `ramp[1]`."""

    type: Literal["yarn"]
    factor: PositiveFloat
    ramp: tuple[float, float]


class LongScaling(Record):
    """LongRoPE's short factors, one for each pair. They hold for sequences of up to `original_context` tokens."""

    type: Literal["longrope"]
    factors: tuple[PositiveFloat, ...]
    original_context: PositiveInt


class Rope(Record):
    """A rotary embedding.

    Pair i is dimensions i and i + dims/2, and rotates by theta^(-2i/dims) a position, unscaled.
    """

    dims: PositiveInt
    theta: PositiveFloat
    scaling: Llama3Scaling | LinearScaling | YarnScaling | LongScaling | None = None
    turning: PositiveInt | None = None
    """How many pairs rotate, if not all do. The tables give the others cos 1 and sin 0."""
    amplitude: PositiveFloat = 1.0
    """A scaling's attention factor, by which both tables are multiplied."""

    @model_validator(mode="after")
    def _a_factor_for_each_pair(self) -> Self:
        if isinstance(self.scaling, LongScaling) and len(self.scaling.factors) != self.dims // 2:
            raise ValueError(f"LongRoPE has {len(self.scaling.factors)} factors for {self.dims // 2} pairs")
        return self
