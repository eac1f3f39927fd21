"""`smooth` (SmoothQuant): scales that even out a tensor's channels against the rows of the matrix that reads it."""

import numpy as np

from sparkport.calibration.methods.statistics import floored, rms
from sparkport.runtime.bundle.encoding import Array


def value_scale(value_rms: Array, reader: Array, *, by_head: bool) -> Array:
    """Return a scale of [kv_heads, 1, size]. With `by_head`, the heads come out equally large, to share a range."""
    seen, use = floored(value_rms), _row_norms(reader).reshape(len(value_rms), -1, value_rms.shape[-1])
    scale = np.sqrt(floored(rms(use, 1)) / seen)
    return scale / rms(seen * scale, 2) if by_head else scale


def channel_scale(channel_rms: Array, reader: Array) -> Array:
    even = floored(_row_norms(reader)) ** 0.75 / floored(channel_rms) ** 0.25
    return even / even.mean()


def _row_norms(matrix: Array) -> Array:
    return np.sqrt(np.einsum("ij,ij->i", matrix, matrix))
