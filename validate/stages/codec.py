"""Between a trace and the tensors that a graph takes and gives in one step."""

from dataclasses import dataclass

import numpy as np

from runtime.bundle import Bundle
from runtime.cache import slot_positions
from runtime.encoding import Array
from runtime.manifest import Slice
from runtime.state import Step
from validate.stages.trace import BY_KEY, Trace, kind_of, layout, seen_scores


@dataclass(frozen=True)
class Codec:
    """For a slice of one layer, on a sequence of `length` tokens."""

    bundle: Bundle
    part: Slice
    length: int

    def rows(self, values: Array, step: Step) -> Array:
        return values[..., step.start - self.length :, :][..., : step.count, :]

    def encode(self, stage: str, trace: Trace, step: Step, shape: tuple[int, ...]) -> Array:
        values = self.rows(self.unshifted(stage, trace), step)
        if kind_of(stage) in BY_KEY:
            keys, real = self._keys(step)
            values = np.where(real, values[..., keys * real], np.float32(0))
        padded = values[..., np.arange(step.width).clip(max=step.count - 1), :]
        codes = self.bundle.to_graph(self.part, stage, padded)
        if kind_of(stage) in BY_KEY:
            codes = codes.reshape(1, shape[1], -1, shape[3])
            codes = np.pad(codes, ((0, 0), (0, 0), (0, shape[2] - codes.shape[2]), (0, 0)), "edge")
        return np.ascontiguousarray(codes.reshape(shape))

    def decode(self, stage: str, step: Step, codes: Array, trace: Trace) -> Array:
        """The step's rows. `trace` holds the queries that the graph multiplied."""
        if kind_of(stage) in BY_KEY:  # without the rows that pad_rows adds
            codes = codes[:, :, : self.bundle.spec.heads // codes.shape[1] * step.width]
        shaped = codes.reshape(layout(self.bundle.spec, stage, step.width))
        values = self.bundle.to_checkpoint(self.part, stage, shaped)[..., : step.count, :]
        if kind_of(stage) not in BY_KEY:
            return values
        keys, real = self._keys(step)
        placed = np.zeros((*values.shape[:2], self.length), np.float32)
        placed[..., keys[real]] = values[..., real]
        if kind_of(stage) != "scores":
            return placed
        return seen_scores(self.bundle.spec, self._layer, placed + self.rows(self._shift(trace), step), step.start)

    def unshifted(self, stage: str, trace: Trace) -> Array:
        values = trace[stage]
        if kind_of(stage) != "scores":
            return values
        return seen_scores(self.bundle.spec, self._layer, values - self._shift(trace), self.length - values.shape[1])

    @property
    def _layer(self) -> int:
        return self.part.layers[0]

    def _shift(self, trace: Trace) -> Array:
        """A graph that centres its keys has each row of scores less the query times the keys' mean."""
        spec, queries = self.bundle.spec, trace[f"layer{self._layer}.q_rope"]
        mean = self.bundle.basis(self.part, f"layer{self._layer}.k_cache").offset
        if mean is None:
            return np.zeros_like(queries[..., :1])
        return (queries * np.repeat(mean, spec.group, axis=0)).sum(-1, keepdims=True) * np.float32(spec.head_dim**-0.5)

    def _keys(self, step: Step) -> tuple[Array, Array]:
        """The position of each of the graph's keys, and whether it holds a token."""
        geometry, kind = self.bundle.geometry, self.bundle.spec.kinds[self._layer]
        past = slot_positions(geometry, kind, step.start)[int(geometry.drops_oldest(kind, step.width)) :]
        keys = np.concatenate([past, np.arange(step.start, step.start + step.width)])
        return keys, (keys >= 0) & (keys < step.start + step.count)
