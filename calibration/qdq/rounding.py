"""Choose the weights' scales and round them: to the nearest code, by GPTQ, or by YAQA."""

from collections.abc import Callable
from dataclasses import dataclass
from math import gcd, prod
from typing import Any, Literal

import numpy as np
from scipy.linalg import cholesky, solve_triangular

from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.bundle.manifest import WeightFormat

BLOCK = 32
_CRASHING_INPUTS = (448, 512, 576, 832, 896, 1216)
"""With so many inputs in blocks of 64, a context binary of QNN 2.51 crashes the emulator."""
_BLOCK_STEPS = 16
_CANDIDATE_STEPS = 4
_COLUMN_GROUPS = 12
_PANEL = 256
"""The errors of later rows reach so many rows in one product, which runs twice as fast as one for each block."""
_TINY = np.float32(1e-20)


@dataclass(frozen=True)
class Rounded:
    """A rounded matrix: weight[i, o] = codes[i, o] * scale[o], times blocks[i // block, o] at 4 bits (LPBQ)."""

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
        if self.blocks is None:
            return weight_format(self.codes.shape, 8)
        return weight_format(self.codes.shape, 4, len(self.codes) // len(self.blocks))


def weight_format(shape: tuple[int, ...], bits: Literal[4, 8], block: int = BLOCK) -> WeightFormat:
    """Return how an [in, out] matrix is stored. One whose inputs do not fill whole blocks keeps 8 bits."""
    elements, scales = prod(shape), 4 * shape[1]
    if bits == 8 or shape[0] % BLOCK:
        return WeightFormat(bits=8, elements=elements, bytes=elements + scales)
    block = BLOCK if shape[0] in _CRASHING_INPUTS else gcd(block, shape[0])
    return WeightFormat(bits=4, block=block, elements=elements, bytes=elements // 2 + elements // block + scales)


def round_matrix(weight: Array, bits: Literal[4, 8], factor: Array | None = None, block: int = BLOCK) -> Rounded:
    """Round an [in, out] matrix.

    `factor` is the lower Cholesky factor of the inputs' Hessian. With it, rows are rounded from the last to the
    first, each making up for the errors of those before it. That is GPTQ, in a form that needs no inverse.
    """
    (rows, columns), form = weight.shape, weight_format(weight.shape, bits, block)
    block, (low, high) = form.block or BLOCK, (-8, 7) if form.block else (-127, 127)
    reach = np.maximum(np.maximum(weight.max(0) / high, weight.min(0) / low), _TINY)
    scale = reach * np.float32(0.95 / _BLOCK_STEPS) if form.block else reach
    codes, blocks = np.empty(weight.shape, np.int8), np.empty((-(-rows // block), columns), np.uint8)
    errors, each = np.empty_like(weight), np.arange(columns)
    for start in reversed(range(0, rows, block)):
        stop = min(start + block, rows)
        target, within = weight[start:stop], None
        if factor is not None:
            first = start - start % _PANEL
            last = min(first + _PANEL, rows)
            if stop == last:
                beyond = factor[last:, first:last].T @ errors[last:]
            earlier_errors = beyond[start - first : stop - first]
            earlier_errors += factor[stop:last, start:stop].T @ errors[stop:last]
            within = factor[start:stop, start:stop]
            target = target + np.linalg.inv(within.T) @ earlier_errors
        steps = _candidate_steps(target / scale) if form.block else np.ones((1, columns), np.float32)
        tried, losses = _round_block(np.tile(target, len(steps)), (steps * scale).ravel(), within, low, high)
        best = losses.reshape(steps.shape).argmin(0) * columns + each
        codes[start:stop], blocks[start // block] = tried[:, best], steps.ravel()[best]
        if factor is not None:
            errors[start:stop] = weight[start:stop] - codes[start:stop] * (blocks[start // block] * scale)
    return Rounded(codes, scale, blocks if form.block else None)


def round_in_order(weight: Array, round_rows: Callable[[Array], Rounded], order: Array) -> Rounded:
    """Round a matrix with its rows in another `order`, which keeps each block whole, and put them back."""
    rounded = round_rows(weight[order])
    blocks = None if rounded.blocks is None else rounded.blocks[np.argsort(order[:: rounded.format.block])]
    return Rounded(rounded.codes[np.argsort(order)], rounded.scale, blocks)


def round_both_ways(weight: Array, round_columns: Callable[[Array], Rounded], hessian: Array) -> Rounded:
    """Round by YAQA: each group of columns also makes up for the earlier ones' errors, by the outputs' `hessian`.

    The columns whose errors count most go first. Each group has an equal share of the loss, so the first are small.
    """
    losses = np.diag(hessian) * np.einsum("ij,ij->j", weight, weight, dtype=np.float64)
    order, stop = np.argsort(losses), len(hessian)
    cuts = np.searchsorted(np.cumsum(losses[order]), np.linspace(0, losses.sum(), _COLUMN_GROUPS, endpoint=False))
    groups = np.split(order, np.unique(cuts)[1:])
    factor, errors = cholesky(hessian[np.ix_(order, order)], lower=True, check_finite=False), weight[:, order]
    parts: list[Rounded] = []
    for group in reversed(groups):
        start = stop - len(group)
        earlier_errors = errors[:, stop:] @ factor[stop:, start:stop]
        within = factor[start:stop, start:stop]
        pull = solve_triangular(within, earlier_errors.T, trans="T", lower=True, check_finite=False)
        parts.insert(0, round_columns(np.ascontiguousarray(errors[:, start:stop] + pull.T)))
        errors[:, start:stop] -= parts[0].values()
        stop = start

    def joined(pieces: list[Any]) -> Array:
        return np.concatenate(pieces, axis=-1).take(np.argsort(order), axis=-1)

    blocks = None if parts[0].blocks is None else joined([part.blocks for part in parts])
    return Rounded(joined([part.codes for part in parts]), joined([part.scale for part in parts]), blocks)


def _candidate_steps(units: Array) -> Array:
    """Return multiples of each column's scale: the one that covers the block, and some that clip a little."""
    covering = np.ceil(np.maximum(units.max(0) / 7, units.min(0) / -8))
    return (np.minimum(covering, _BLOCK_STEPS) - np.arange(_CANDIDATE_STEPS, dtype=np.float32)[:, None]).clip(1)


def _round_block(target: Array, step: Array, factor: Array | None, low: int, high: int) -> tuple[Array, Array]:
    """Return a block's codes, and each column's share of the loss once the rows have made up for each other."""
    errors = target / step
    if factor is None:
        codes = np.rint(errors).clip(low, high)
        errors -= codes
    else:
        # A row of `errors` holds its unrounded value until its turn, so one product gives what it should become.
        codes, feedback = np.empty_like(errors), np.ascontiguousarray((factor / np.diag(factor)).T)
        least, most = np.full_like(step, low), np.full_like(step, high)
        for row in reversed(range(len(errors))):
            code, rest = codes[row], errors[row:]
            np.rint(np.dot(feedback[row, row:], rest), out=code)
            np.minimum(np.maximum(code, least, out=code), most, out=code)
            rest[0] -= code
        errors = factor.T @ errors
    return codes, np.einsum("ij,ij->j", errors, errors) * step**2
