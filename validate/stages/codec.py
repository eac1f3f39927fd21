"""Convert between a trace and the tensors that a graph takes and gives in one step."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sparkport.export.description import Description
from sparkport.export.weights import query_scale
from sparkport.runtime.bundle.bundle import Bundle
from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.bundle.manifest import Slice
from sparkport.runtime.engine.steps import Step
from sparkport.validate.stages.trace import Trace, seen_scores, stage_shape


@dataclass(frozen=True)
class Codec:
    """The conversions for a slice of one layer, on a sequence of `length` tokens."""

    bundle: Bundle
    part: Slice
    stages: Description
    length: int

    def rows(self, values: Array, step: Step) -> Array:
        return values[..., step.start - self.length :, :][..., : step.count, :]

    def encode(self, stage: str, trace: Trace, step: Step, shapes: Sequence[tuple[int, ...]]) -> list[Array]:
        """Return the codes of each piece in which the graph holds the stage."""
        axis, shape = self._axis(stage), list(shapes[0])
        edges = np.cumsum([piece[axis] for piece in shapes])
        shape[axis] = int(edges[-1])
        values = self.rows(self.unshifted(stage, trace), step)
        if self.stages[stage].by_key:
            keys, real = self._keys(step)
            values = np.where(real, values[..., keys * real], np.float32(0))
        padded = values[..., np.arange(step.width).clip(max=step.count - 1), :]
        codes = self.bundle.to_graph(self.part, stage, padded)
        if self.stages[stage].by_key:
            codes = codes.reshape(1, shape[1], -1, shape[3])
            codes = np.pad(codes, ((0, 0), (0, 0), (0, shape[2] - codes.shape[2]), (0, 0)), "edge")
        return [np.ascontiguousarray(piece) for piece in np.split(codes.reshape(shape), edges[:-1], axis)]

    def decode(self, stage: str, step: Step, pieces: Sequence[Array], trace: Trace) -> Array:
        """Return the stage's values in the step's rows. `trace` holds the queries that the graph multiplied."""
        codes = np.concatenate(pieces, self._axis(stage))
        if self.stages[stage].by_key:  # without the rows that pad_rows adds
            codes = codes[:, :, : self.bundle.spec.sizes(self._layer).heads // codes.shape[1] * step.width]
        shaped = codes.reshape(stage_shape(self.stages[stage], step.width))
        values = self.bundle.to_checkpoint(self.part, stage, shaped)[..., : step.count, :]
        if not self.stages[stage].by_key:
            return values
        keys, real = self._keys(step)
        placed = np.zeros((*values.shape[:2], self.length), np.float32)
        placed[..., keys[real]] = values[..., real]
        if self.stages[stage].range != "scores":
            return placed
        return seen_scores(self.bundle.spec, self._layer, placed + self.rows(self._shift(trace), step), step.start)

    def unshifted(self, stage: str, trace: Trace) -> Array:
        values = trace[stage]
        if self.stages[stage].range != "scores":
            return values
        return seen_scores(self.bundle.spec, self._layer, values - self._shift(trace), self.length - values.shape[1])

    @property
    def _layer(self) -> int:
        return self.part.layers[0]

    def _axis(self, stage: str) -> int:
        return 1 if self.stages[stage].heads else -1

    def _shift(self, trace: Trace) -> Array:
        """Return what centring the keys takes from each row of scores: the query times the keys' mean."""
        spec, queries = self.bundle.spec, trace[self.stages.original("queries").name]
        keys = self.stages.space("keys")
        mean = self.bundle.basis(self.part, keys[-1].name).offset if keys else None
        if mean is None:
            return np.zeros_like(queries[..., :1])
        shift = (queries * np.repeat(mean, len(queries) // len(mean), axis=0)).sum(-1, keepdims=True)
        return shift * query_scale(spec, self._layer)

    def _keys(self, step: Step) -> tuple[Array, Array]:
        """Return the position of each of the graph's keys, and whether it holds a token."""
        geometry, kind = step.geometry, self.bundle.spec.kinds[self._layer]
        past = geometry.positions(kind, step.start)[int(geometry.drops_oldest(kind, step.width)) :]
        keys = np.concatenate([past, np.arange(step.start, step.start + step.width)])
        return keys, (keys >= 0) & (keys < step.start + step.count)
