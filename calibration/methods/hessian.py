"""`gptq` and `fit_outputs`: the Hessian of a matrix's inputs, and the least-squares fit that it allows."""

from collections.abc import Callable, Collection
from functools import cached_property

import numpy as np
from scipy.linalg import cho_solve, cholesky

from sparkport.calibration.products import add_product, multiplier
from sparkport.runtime.bundle.encoding import Array

_LEAST_DAMPING = 0.01
# The fewer tokens there are for each input channel, the less their correlations are believed.
_DAMPING, _ROUNDING_DAMPING, _GRADIENT_DAMPING = 3.0, 1.5, 6.0
# A whole step towards the aim would also fit the accidents of the text. That goes most for a wanted output, which
# holds errors of the residual stream that the inputs say little about.
_STEP_TO_INPUTS, _STEP_TO_OUTPUTS = 0.8, 0.5
_BATCH_ROWS = 1536
_RUN, _UNEVEN = 64, 2.0
"""A run of channels holds whole blocks of a 4-bit matrix, of either size."""


class Hessian:
    """The sum of the outer products of a matrix's inputs. Add all rows by one method, before reading any result."""

    def __init__(self, damping: float = _DAMPING) -> None:
        self._strength = damping
        self._sum: Array | None = None
        self._cross: Array | None = None
        self._inputs: list[Array] = []
        self._targets: list[Array] = []
        self._tokens, self._targets_are_outputs = 0, False

    def add(self, inputs: Array) -> None:
        """Add `inputs` [tokens, in], which come from the layers as rounded so far."""
        self._inputs.append(inputs)
        self._tokens += len(inputs)
        if len(self._inputs) * len(inputs) >= min(2 * inputs.shape[1], _BATCH_ROWS):
            self._flush()

    def add_with_exact(self, inputs: Array, exact: Array) -> None:
        """Add `inputs`, and aim at what the matrix gives for the float model's `exact` ones."""
        self._targets.append(exact - inputs)
        self.add(inputs)

    def add_with_outputs(self, inputs: Array, outputs: Array) -> None:
        """Add `inputs`, and aim at these `outputs` for them."""
        self._targets.append(outputs)
        self._targets_are_outputs = True
        self.add(inputs)

    def fitted(self, weight: Array) -> Array:
        """Return the [in, out] matrix, moved part of the way to the one that best reaches the aim, if there is one."""
        self._flush()
        if self._cross is None:
            return weight
        if not self._targets_are_outputs:
            return weight + self._input_step(weight)
        best = self._solve(self._cross + self._damping * weight)
        return np.ascontiguousarray(weight + _STEP_TO_OUTPUTS * (best - weight))

    def _flush(self) -> None:
        if self._inputs:
            inputs = np.concatenate(self._inputs)
            self._sum = add_product(self._sum, inputs)
            if self._targets:
                self._cross = add_product(self._cross, inputs, np.concatenate(self._targets))
            self._inputs, self._targets = [], []

    @property
    def _gram(self) -> Array:
        """The undamped sum, of which only the lower triangle is valid."""
        self._flush()
        assert self._sum is not None
        return self._sum

    @cached_property
    def _input_step(self) -> Callable[[Array], Array]:
        assert self._cross is not None
        multiply = multiplier(_STEP_TO_INPUTS * self._solve(self._cross).T)
        return lambda weight: multiply(weight.T).T

    def _solve(self, right: Array) -> Array:
        if self.order is None:
            return cho_solve((self.factor, True), right, check_finite=False)
        return cho_solve((self.factor, True), right[self.order], check_finite=False)[np.argsort(self.order)]

    @property
    def _damping(self) -> float:
        share = max(_LEAST_DAMPING, self._strength * len(self._gram) / self._tokens)
        return share * float(np.diag(self._gram).mean()) + 1e-20

    @cached_property
    def factor(self) -> Array:
        """The lower Cholesky factor of the damped Hessian, with its channels in `order`."""
        damped = self._gram.copy(order="F") if self.order is None else self._whole[np.ix_(self.order, self.order)].T
        damped[np.diag_indices(len(damped))] += self._damping
        return cholesky(damped, lower=True, overwrite_a=True, check_finite=False)

    @cached_property
    def order(self) -> Array | None:
        """The channels in runs that rise in size, or None if the runs are alike.

        GPTQ starts from the last row, so the errors that count most get the most rows to make up for them.
        """
        if len(self._gram) % _RUN:
            return None
        sizes = np.diag(self._gram).reshape(-1, _RUN).mean(1)
        uneven = sizes.max() > _UNEVEN * sizes.min()
        return np.arange(len(self._gram)).reshape(-1, _RUN)[np.argsort(sizes)].ravel() if uneven else None

    @property
    def _whole(self) -> Array:
        return np.tril(self._gram) + np.tril(self._gram, -1).T

    @property
    def shrunk(self) -> Array:
        """The whole matrix, with its correlations believed less, as suits gradients: they are far noisier."""
        diagonal = np.diag(self._gram)
        damping = max(_LEAST_DAMPING, _GRADIENT_DAMPING * len(diagonal) / self._tokens)
        added = damping * (diagonal + _LEAST_DAMPING * diagonal.mean()) + 1e-20
        return self._whole + np.diag(added)

    @cached_property
    def flatness(self) -> float:
        """The eigenvalues' geometric mean over their mean: about the share of the loss that feedback leaves."""
        return float(np.exp(2 * np.log(np.diag(self.factor)).mean()) / np.mean(np.sum(self.factor**2, 1)))


def input_hessian(methods: Collection[str]) -> Hessian | None:
    """Return an empty Hessian if these methods need one. A fit needs more damping than rounding alone does."""
    if "fit_outputs" in methods:
        return Hessian()
    return Hessian(_ROUNDING_DAMPING) if "gptq" in methods else None
