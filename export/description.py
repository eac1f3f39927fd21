"""What a graph says of its own stages and weights. Calibration, estimates and bisection read this, and not names."""

from dataclasses import dataclass, field
from typing import Literal

import onnx_ir as ir

from sparkport.runtime.bundle.signature import Signature

Range = Literal["observed", "unit", "rotary", "mask", "scores", "masked_scores", "logarithm", "cache", "float"]
"""The rule for a stage's range: from data, [0, 1], [-1, 1], one of attention's, or none since it is not quantised."""
WeightRole = Literal["matrix", "mix", "vector", "float"]
Space = Literal["stream", "queries", "keys", "values", "product", "experts"]
"""The stages of one space can share a change of basis."""


@dataclass
class Weight:
    """A `matrix` is the model's own, [in, out]; a `mix` is a rotation at run time; a `vector` works elementwise.

    A `float` is a vector that is not quantised.
    """

    name: str
    shape: tuple[int, ...]
    role: WeightRole


@dataclass
class Stage:
    name: str
    tensor: ir.Value
    reads: list[str] = field(default_factory=list)
    weights: list[Weight] = field(default_factory=list)
    heads: int | None = None
    """The number of heads of a stage shaped [heads, positions, size]. With None, it is [positions, width]."""
    by_key: bool = False
    """Whether its last axis has an entry for each key."""
    queries: int = 1
    """How many rows each head then has. Heads that share their keys lie one after another, before any padding."""
    range: Range = "observed"
    space: Space | None = None
    copy_of: str | None = None
    """The stage whose values it has, in another basis or encoding."""
    applies: Literal["offset", "scale", "rotation"] | None = None
    """The part of its space's basis that it applies at run time."""
    added_to: tuple[str, str] | None = None
    """The residual stream before and after this stage is added to it."""
    peak: float = 1.0
    """The largest magnitude in a rotary table."""
    chooses: int | None = None
    """The number of experts that it weighs: those with the highest values in the stage `chosen_by`."""
    chosen_by: str | None = None
    biased: bool = False
    """Whether large constants may make up most of its values."""
    summed_in_parts: bool = False
    heavy_tailed: bool = False
    approximate: bool = False

    @property
    def matrix(self) -> bool:
        return any(weight.role == "matrix" for weight in self.weights)


class Description(dict[str, Stage]):
    """The stages by name, in the order in which they are computed."""

    @property
    def weights(self) -> dict[str, Weight]:
        return {weight.name: weight for stage in self.values() for weight in stage.weights}

    def space(self, space: Space) -> list[Stage]:
        return [stage for stage in self.values() if stage.space == space]

    def original(self, space: Space) -> Stage:
        """Return the last stage of the space that the model itself has, and that is not a copy."""
        return [stage for stage in self.space(space) if not stage.copy_of][-1]

    @property
    def stream_folds(self) -> bool:
        """Whether all that is added to the stream comes from matrices, into which a rotation can be folded."""
        return all(stage.matrix for stage in self.values() if stage.added_to)

    @property
    def stream_norms(self) -> list[Stage]:
        """The norms through which the matrices read the stream."""
        readers = (reader for stream in self.space("stream") for reader in self.readers(stream.name))
        return [reader for reader in readers if reader.space != "stream" and not reader.matrix]

    def readers(self, name: str) -> list[Stage]:
        return [stage for stage in self.values() if name in stage.reads]


class DescribedGraph(ir.Graph):
    stages: Description
    signature: Signature
