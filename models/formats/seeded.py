"""Seeded random weights, to size and time a model that one does not have."""

import math
import zlib
from functools import cache
from statistics import NormalDist

import ml_dtypes
import numpy as np

from sparkport.models.formats.reader import Shape, Tensor, flat_shape, stacked

_QUANTILES = 1 << 12


class SeededReader:
    quantised: str | None = None

    def names(self) -> list[str]:
        return []

    def __contains__(self, name: str) -> bool:
        return True

    def tensor(self, name: str, shape: Shape) -> Tensor:
        if len(shape) > 2:
            return stacked(shape, self.tensor(name, flat_shape(shape)))
        if len(shape) == 2:
            values = _normal(0.0, shape[1] ** -0.5)  # a product keeps its input's variance
        else:
            values = _normal(0.0 if name.endswith(".bias") else 1.0, 0.1)
        width = math.prod(shape[1:])
        draws = -(-width // 4)  # one 64-bit draw picks four values

        def read(rows: range) -> np.ndarray:
            # Each row has a fixed place in the tensor's stream, so it can be made without those before it.
            stream = np.random.PCG64(zlib.crc32(name.encode())).advance(rows.start * draws)
            picks = stream.random_raw((len(rows), draws)).view(np.uint16)[:, :width]
            return values.take(picks).view(ml_dtypes.bfloat16).reshape(len(rows), *shape[1:])

        return Tensor(shape, np.dtype(ml_dtypes.bfloat16), read)


@cache
def _normal(mean: float, deviation: float) -> np.ndarray:
    """Return a table from every 16-bit number to the bits of a normally distributed bf16 value."""
    distribution = NormalDist(mean, deviation)
    quantiles = np.array([distribution.inv_cdf((i + 0.5) / _QUANTILES) for i in range(_QUANTILES)])
    return quantiles.astype(ml_dtypes.bfloat16).view(np.uint16).repeat((1 << 16) // _QUANTILES)
