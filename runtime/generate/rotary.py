"""The rotary tables that the host hands to a graph."""

from functools import cache

import numpy as np

from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.bundle.spec import Rope


def rotary_tables(rope: Rope, positions: Array) -> tuple[Array, Array]:
    """cos and sin, each [1, 1, tokens, dims]: the dims/2 angles, twice."""
    # The angles are float32 products, as in training; exact ones drift from those with the position.
    angles = positions.astype(np.float32)[:, None] * _frequencies(rope)
    return np.cos(angles)[None, None], np.sin(angles)[None, None]


@cache
def _frequencies(rope: Rope) -> Array:
    exponents = np.arange(0, rope.dims, 2, dtype=np.float32) / np.float32(rope.dims)
    frequencies = 1 / (rope.theta ** exponents.astype(np.float64)).astype(np.float32)
    if scaling := rope.scaling:
        turns = scaling.original_context * frequencies / (2 * np.pi)
        kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
        kept = kept.clip(0, 1)
        frequencies = frequencies * kept + frequencies / scaling.factor * (1 - kept)
    return np.tile(frequencies.astype(np.float32), 2)
