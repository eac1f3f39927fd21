"""The rotary tables that the host hands to a graph."""

from functools import cache

import numpy as np

from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.bundle.rope import LinearScaling, Llama3Scaling, LongScaling, Rope, YarnScaling


def rotary_tables(rope: Rope, positions: Array) -> tuple[Array, Array]:
    """Return cos and sin, each [1, 1, tokens, dims], with the dims/2 angles repeated twice."""
    # The angles are float32 products, as in training; exact ones drift from those with the position.
    angles = (positions.astype(np.float32)[:, None] * _frequencies(rope))[None, None]
    return np.cos(angles) * rope.amplitude, np.sin(angles) * rope.amplitude


@cache
def _frequencies(rope: Rope) -> Array:
    exponents = np.arange(0, rope.dims, 2, dtype=np.float32) / np.float32(rope.dims)
    periods = (rope.theta ** exponents.astype(np.float64)).astype(np.float32)
    frequencies = 1 / periods
    match rope.scaling:
        case Llama3Scaling(factor=factor, low_freq_factor=low, high_freq_factor=high, original_context=context):
            rotations = context * frequencies / (2 * np.pi)
            kept = ((rotations - low) / (high - low)).clip(0, 1)
            frequencies = frequencies * kept + frequencies / factor * (1 - kept)
        case LinearScaling(factor=factor):
            frequencies = frequencies / factor
        case YarnScaling(factor=factor, ramp=(first, last)):
            kept = 1 - ((np.arange(len(periods), dtype=np.float32) - first) / (last - first)).clip(0, 1)
            frequencies = frequencies * kept + 1 / (factor * periods) * (1 - kept)
        case LongScaling(factors=factors):
            frequencies = 1 / (np.array(factors, np.float32) * periods)
    if rope.turning:
        frequencies[rope.turning :] = 0
    return np.tile(frequencies.astype(np.float32), 2)


def turned(keys: Array, cos: Array, sin: Array) -> Array:
    """Return the keys rotated further by the angles of these tables."""
    low, high, kept = np.split(keys, [cos.shape[-1] // 2, cos.shape[-1]], axis=-1)
    moved = np.concatenate([low, high], -1) * cos + np.concatenate([-high, low], -1) * sin
    return np.concatenate([moved, np.broadcast_to(kept, (*moved.shape[:-1], kept.shape[-1]))], -1)
