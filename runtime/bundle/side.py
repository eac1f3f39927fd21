"""The input that each layer of some Gemma models takes from the token itself. Its table stays on the host."""

from collections.abc import Mapping

import numpy as np

from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.bundle.spec import Spec

SIDE_WEIGHTS = ("side_proj.weight", "side_proj_norm.weight")


def side_inputs(spec: Spec, rows: Array, embedded: Array, weights: Mapping[str, Array]) -> Array:
    """Return [tokens, layers, side] from the table's rows and the scaled embeddings. The matrix is [in, out]."""
    matrix, gain = (weights[name] for name in SIDE_WEIGHTS)
    shape = len(rows), spec.layers, len(gain)
    projected = (embedded @ matrix).reshape(shape) * spec.hidden**-0.5
    normed = projected / spec.rms(projected) * gain
    return np.asarray((rows.reshape(shape) * len(gain) ** 0.5 + normed) * 0.5**0.5, np.float32)
