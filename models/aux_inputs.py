"""What a layer may need of a sequence besides the residual stream."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np


@dataclass
class AuxInputs:
    """A sequence's tokens, side inputs and shared K and V. Pass it to each layer, and the reference fills it in."""

    ids: Sequence[int]
    side: np.ndarray | None = None
    """The side inputs, [T, layers, side]."""
    shared: dict[int, tuple[np.ndarray, np.ndarray]] = field(default_factory=dict)
    """K and V, each [K, T, D], of the layers that others read, from the last time that each ran."""
