"""The invertible map between a tensor of the checkpoint and the same tensor inside a graph."""

from dataclasses import dataclass

import numpy as np

from sparkport.runtime.bundle.encoding import Array


@dataclass(frozen=True, eq=False)
class Basis:
    """The map graph = rotate(((checkpoint - offset) * scale)[..., order]), in which a part that is None is left out.

    The rotation cuts the last axis into blocks, reads each as a matrix X of len(outer) rows and len(inner) columns, and
    gives outerᵀ · X · inner. That is the orthogonal matrix kron(outer, inner) at a fraction of its cost.
    """

    offset: Array | None = None
    scale: Array | None = None
    outer: Array | None = None
    inner: Array | None = None
    order: Array | None = None
    """The channels' order: whole numbers, stored in float32 as every table is."""

    def to_graph(self, values: Array) -> Array:
        if self.offset is not None:
            values = values - self.offset
        if self.scale is not None:
            values = values * self.scale
        if self.order is not None:
            values = values.take(self.order.astype(int), axis=-1)
        return self._rotate(values, inverse=False)

    def to_checkpoint(self, values: Array) -> Array:
        values = self._rotate(values, inverse=True)
        if self.order is not None:
            values = values.take(np.argsort(self.order), axis=-1)
        if self.scale is not None:
            values = values / self.scale
        return values if self.offset is None else values + self.offset

    def _rotate(self, values: Array, *, inverse: bool) -> Array:
        if self.inner is None or self.outer is None:
            return values
        outer, inner = (self.outer, self.inner.T) if inverse else (self.outer.T, self.inner)
        blocks = (values.reshape(-1, len(inner)) @ inner).reshape(-1, len(outer), len(inner))
        return np.matmul(outer, blocks).reshape(values.shape)
