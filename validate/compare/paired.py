"""The difference between two runs on the same tokens.

Hard windows are hard for every bundle, so a difference taken window by window has a far smaller error than either
mean. Tokens of one window are alike, which is why the window is the unit.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import stdtrit

from sparkport.runtime.schema import Record

CONFIDENCE = 0.95


class Difference(Record):
    """A difference in KL. `margin` is half the width of its confidence interval, by Student's t."""

    kl: float
    stderr: float
    margin: float
    beyond_error: bool

    @property
    def worse(self) -> bool:
        return self.beyond_error and self.kl > 0

    @property
    def better(self) -> bool:
        return self.beyond_error and self.kl < 0


def paired(windows: Sequence[float], baseline: Sequence[float]) -> Difference:
    """Return the mean difference of each window's KL from the baseline's. It takes at least two windows."""
    differences = np.subtract(windows, baseline)
    mean, stderr = differences.mean(), differences.std(ddof=1) / np.sqrt(len(differences))
    margin = stderr * stdtrit(len(differences) - 1, (1 + CONFIDENCE) / 2)
    return Difference(kl=mean, stderr=stderr, margin=margin, beyond_error=bool(abs(mean) > margin))
