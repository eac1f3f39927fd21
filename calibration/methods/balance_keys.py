"""`balance_keys`: centre the keys, even out their channels and heads, and rotate them and the queries alike."""

from dataclasses import replace

import numpy as np

from sparkport.calibration.methods.rotate import rotation, signs
from sparkport.calibration.methods.statistics import Statistics, floored, rms
from sparkport.runtime.bundle.basis import Basis


def query_and_key_bases(statistics: Statistics) -> tuple[Basis, Basis]:
    """Return the bases of the queries and the keys. A key's channel gets finer steps the more the queries use it."""
    mean = statistics["keys"].mean
    heads, _, size = mean.shape
    spread = floored(np.sqrt(np.maximum(statistics["keys"].rms ** 2 - mean**2, 0)))
    use = floored(rms(statistics["queries"].rms.reshape(heads, -1, size), 1))
    scale = np.sqrt(use / spread) * signs(size)
    scale /= rms(spread * scale, 2)
    inverse, mixing = 1 / np.repeat(scale, len(statistics["queries"].rms) // heads, axis=0), rotation(size & -size)
    return replace(mixing, scale=inverse), replace(mixing, offset=mean, scale=scale)
