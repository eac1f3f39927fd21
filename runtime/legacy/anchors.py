"""Opening tokens whose error through the rounded weights is known, and from which another's is estimated.

Tokens with huge activations all point nearly the same way, in which rounded weights err most. That error is close to
linear in a layer's input, so the mix of anchors that best gives a token's input also gives its error.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import safetensors

from sparkport.runtime.bundle.encoding import Array, Tensors
from sparkport.runtime.errors import DamagedBundle
from sparkport.runtime.schema import check_version

FILE, VERSION = "anchors.safetensors", 1
_RIDGE = 1e-4


@dataclass(frozen=True)
class Anchors:
    """The layer inputs and errors (exact minus rounded) of the anchors, for each cache stage and for "logits"."""

    inputs: Tensors
    errors: Tensors

    def corrected(self, stage: str, x: Array, rounded: Array) -> Array:
        known = _directions(self.inputs[stage])
        shares = np.linalg.solve(known @ known.T + _RIDGE * np.eye(len(known)), known @ _directions(x[None])[0])
        return rounded + np.tensordot(shares.astype(np.float32), self.errors[stage], 1)

    @classmethod
    def read(cls, path: Path, stages: list[str]) -> Self:
        try:
            with safetensors.safe_open(path, "numpy") as file:
                check_version(path, int(file.metadata()["version"]), VERSION)
                return cls(*({s: file.get_tensor(f"{s}.{part}") for s in stages} for part in ("input", "error")))
        except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
            raise DamagedBundle(f"{FILE} cannot be read ({error})") from None


def _directions(rows: Array) -> Array:
    rows = rows.reshape(len(rows), -1).astype(np.float64)
    return rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-30)
