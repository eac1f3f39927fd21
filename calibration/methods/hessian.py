"""`gptq` and `fit_outputs`: the Hessian of a matrix's inputs, and the least-squares fit that it allows."""

from functools import cached_property

import numpy as np
from scipy.linalg import blas, cho_solve, cholesky

from sparkport.runtime.bundle.encoding import Array

_LEAST_DAMPING = 0.01
# The fewer tokens there are for each input channel, the less their correlations are believed.
_DAMPING, _GRADIENT_DAMPING = 0.6, 5.0
# A whole step towards the aim would also fit the accidents of the text. That goes most for a wanted output, which
# holds errors of the residual stream that the inputs say little about.
_STEP_TO_INPUTS, _STEP_TO_OUTPUTS = 0.8, 0.4


class Hessian:
    def __init__(self) -> None:
        self._gram: Array | None = None
        self._drift: Array | None = None
        self._shortfall: Array | None = None
        self._tokens = 0

    def add(self, inputs: Array) -> None:
        """`inputs` [tokens, in] come from the layers as rounded so far."""
        size = inputs.shape[1]
        gram = np.zeros((size, size), np.float32, order="F") if self._gram is None else self._gram
        self._gram = blas.ssyrk(1.0, inputs.T, 1.0, gram, lower=True, overwrite_c=True)
        self._tokens += len(inputs)

    def add_exact_inputs(self, inputs: Array, exact: Array) -> None:
        """Aim at what the matrix gives for the float model's inputs."""
        self._drift = _accumulate(self._drift, inputs, exact - inputs)

    def add_wanted_outputs(self, inputs: Array, wanted: Array) -> None:
        self._shortfall = _accumulate(self._shortfall, inputs, wanted)

    def fitted(self, weight: Array) -> Array:
        """The [in, out] matrix, moved part of the way to the one that best reaches the aim, if there is one."""
        if self._drift is not None:
            return weight + self._input_step @ weight
        if self._shortfall is None:
            return weight
        pull = _STEP_TO_OUTPUTS * (self._shortfall - blas.ssymm(1.0, self._gram, weight, lower=True))
        return np.ascontiguousarray(weight + cho_solve((self.factor, True), pull, check_finite=False))

    @cached_property
    def _input_step(self) -> Array:
        return _STEP_TO_INPUTS * cho_solve((self.factor, True), self._drift, check_finite=False)

    @cached_property
    def factor(self) -> Array:
        assert self._gram is not None
        damped, size = self._gram.copy(order="F"), len(self._gram)
        damping = max(_LEAST_DAMPING, _DAMPING * size / self._tokens)
        damped[np.diag_indices(size)] += damping * np.diag(damped).mean() + 1e-20
        return cholesky(damped, lower=True, overwrite_a=True, check_finite=False)

    @property
    def shrunk(self) -> Array:
        """The whole matrix, with its correlations believed less, as suits gradients: they are far noisier."""
        assert self._gram is not None
        diagonal = np.diag(self._gram)
        damping = max(_LEAST_DAMPING, _GRADIENT_DAMPING * len(diagonal) / self._tokens)
        added = damping * (diagonal + _LEAST_DAMPING * diagonal.mean()) + 1e-20
        return self._gram + np.tril(self._gram, -1).T + np.diag(added)

    @cached_property
    def flatness(self) -> float:
        """The eigenvalues' geometric mean over their mean: about the share of the loss that feedback leaves."""
        return float(np.exp(2 * np.log(np.diag(self.factor)).mean()) / np.mean(np.sum(self.factor**2, 1)))


def _accumulate(total: Array | None, left: Array, right: Array) -> Array:
    if total is None:
        total = np.zeros((left.shape[1], right.shape[1]), np.float32, order="F")
    return blas.sgemm(1.0, left.T, right.T, 1.0, total, trans_b=True, overwrite_c=True)
