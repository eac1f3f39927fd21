"""Where weight scales are chosen, and weights rounded: to the nearest code, or by GPTQ."""

from dataclasses import dataclass
from math import gcd
from typing import Literal

import numpy as np

from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.bundle.manifest import WeightFormat

BLOCK = 32
_BLOCK_STEPS = 16
_TINY = np.float32(1e-20)


@dataclass(frozen=True)
class Rounded:
    """weight[i, o] = codes[i, o] * scale[o], times blocks[i // block, o] at 4 bits (LPBQ)."""

    codes: Array
    scale: Array
    blocks: Array | None = None

    def values(self) -> Array:
        if self.blocks is None:
            return self.codes * self.scale
        blocked = self.codes.reshape(len(self.blocks), -1, len(self.scale)) * (self.blocks * self.scale)[:, None]
        return blocked.reshape(self.codes.shape)

    @property
    def format(self) -> WeightFormat:
        elements = self.codes.size
        if self.blocks is None:
            return WeightFormat(bits=8, elements=elements, bytes=elements + self.scale.nbytes)
        size = elements // 2 + self.scale.nbytes + self.blocks.nbytes
        return WeightFormat(bits=4, block=len(self.codes) // len(self.blocks), elements=elements, bytes=size)


def round_matrix(weight: Array, bits: Literal[4, 8], feedback: Array | None = None, block: int = BLOCK) -> Rounded:
    """Round an [in, out] matrix. One whose inputs do not fill whole blocks keeps 8 bits.

    `feedback` is the unit lower-triangular factor of the inputs' Hessian. With it, rows are rounded from
    the last to the first, each making up for the errors of those before it. That is GPTQ, in a form that needs
    one Cholesky factorisation and no inverse.
    """
    rows, columns = weight.shape
    blocked, block = bits == 4 and rows % BLOCK == 0, gcd(block, rows) if rows % BLOCK == 0 else BLOCK
    low, high = (-8, 7) if blocked else (-127, 127)
    reach = np.maximum(np.maximum(weight.max(0) / high, weight.min(0) / low), _TINY)
    scale = reach * np.float32(0.95 / _BLOCK_STEPS) if blocked else reach
    codes = np.empty(weight.shape, np.int8)
    blocks = np.empty((rows // block, columns), np.uint8) if blocked else None
    errors = None if feedback is None else np.empty_like(weight)
    for start in reversed(range(0, rows, block)):
        stop = min(start + block, rows)
        target = settled = weight[start:stop]
        if feedback is not None and errors is not None:
            within, carried = feedback[start:stop, start:stop], feedback[stop:, start:stop].T @ errors[stop:]
            target = target + carried
            if blocked:
                settled = settled + np.linalg.inv(within.T) @ carried
        step = scale
        if blocks is not None:
            blocks[start // block] = _block_steps(settled, scale)
            step = blocks[start // block] * scale
        if errors is None:
            codes[start:stop] = np.rint(target / step).clip(low, high)
            continue
        for row in reversed(range(start, stop)):
            wanted = target[row - start] + within[row - start + 1 :, row - start] @ errors[row + 1 : stop]
            code = codes[row] = np.minimum(np.maximum(np.rint(wanted / step), low), high)
            errors[row] = weight[row] - code * step
    return Rounded(codes, scale, blocks)


def _block_steps(block: Array, scale: Array) -> Array:
    """For each column, the multiple of its scale that rounds this block best; clipping a little often wins."""
    units = block / scale
    covering = np.ceil(np.maximum(units.max(0) / 7, units.min(0) / -8))
    candidates = (np.minimum(covering, _BLOCK_STEPS) - np.arange(4, dtype=np.float32)[:, None]).clip(1)
    losses = []
    for steps in candidates:
        error = units / steps
        error -= np.rint(error).clip(-8, 7)
        losses.append(np.einsum("ij,ij->j", error, error) * steps**2)
    return np.take_along_axis(candidates, np.argmin(losses, axis=0)[None], axis=0)[0]
