"""The large matrix products that take most of calibration's time.

Where the CPU has the instructions, they run in bfloat16 or int8, two to four times as fast as in float32. Small
products, and all on other CPUs, use float32.
"""

from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from math import prod
from typing import TYPE_CHECKING

import numpy as np
from scipy.linalg import blas

from sparkport.runtime.bundle.encoding import Array

if TYPE_CHECKING:
    import torch

_FEWEST_ELEMENTS = 1 << 16
_FEWEST_CHANNELS = 384
_PANEL = 512


@cache
def has_fast_types() -> bool:
    """Return whether this CPU multiplies in bfloat16 and int8, and torch is there to ask it to."""
    if not find_spec("torch"):
        return False
    import torch

    return bool(torch.backends.mkldnn.is_available() and getattr(torch.cpu, "_is_avx512_bf16_supported", bool)())


def is_large(shape: Sequence[int]) -> bool:
    """Return whether a matrix of this shape is worth converting to a faster type."""
    return len(shape) == 2 and prod(shape) >= _FEWEST_ELEMENTS


def multiplier(matrix: Array) -> Callable[[Array], Array]:
    """Return a function that computes `rows @ matrix`, to within about 0.3%."""
    if not (is_large(matrix.shape) and has_fast_types()):
        return lambda rows: rows @ matrix
    narrow = tensor(matrix).bfloat16()
    return lambda rows: (tensor(rows).bfloat16() @ narrow).float().numpy()


def add_product(total: Array | None, left: Array, right: Array | None = None) -> Array:
    """Add `left.T @ right` to `total`, in place. Without `right`, add the lower triangle of `left.T @ left`.

    Products of int8 codes are exact, so a Hessian stays positive definite, which it might not in bfloat16.
    """
    if total is None:
        total = np.zeros((left.shape[1], (left if right is None else right).shape[1]), np.float32, order="F")
    if min(left.shape) >= _FEWEST_CHANNELS and has_fast_types():
        _add_in_int8(tensor(total.T), left, right)
        return total
    if right is None:
        return blas.ssyrk(1.0, left.T, 1.0, total, lower=True, overwrite_c=True)
    return blas.sgemm(1.0, left.T, right.T, 1.0, total, trans_b=True, overwrite_c=True)


def tensor(array: Array) -> "torch.Tensor":
    import torch

    return torch.from_numpy(np.require(array, requirements="W"))


def _add_in_int8(transposed: "torch.Tensor", left: Array, right: Array | None) -> None:
    import torch

    codes, scale = _in_int8(left)
    others, other_scale = (codes, scale) if right is None else _in_int8(right)
    for start in range(0, len(other_scale), _PANEL):
        rows, columns = slice(start, start + _PANEL), slice(start if right is None else 0, None)
        sums = torch._int_mm(others[:, rows].T, codes[:, columns])
        transposed[rows, columns].addcmul_(sums.float().mul_(scale[columns]), other_scale[rows, None])


def _in_int8(rows: Array) -> tuple["torch.Tensor", "torch.Tensor"]:
    """Return the int8 codes of [tokens, channels] values, and each channel's scale."""
    scale = tensor(np.maximum(rows.max(0), -rows.min(0)) / 127 + np.float32(1e-30))
    return (tensor(rows) / scale).round_().char(), scale
