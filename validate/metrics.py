"""The metrics by which two runs are compared."""

from dataclasses import dataclass

import numpy as np

from sparkport.runtime.bundle.encoding import Array

SNR_CEILING_DB = 200.0
"""The SNR of equal tensors, since JSON has no infinity."""


def decibels(signal: float, noise: float) -> float:
    """Return the ratio of two sums of squares in dB, or NaN if either is not finite."""
    if not np.isfinite([signal, noise]).all():
        return float("nan")
    if noise == 0:
        return SNR_CEILING_DB
    return float(np.clip(10 * np.log10(max(signal / noise, 1e-300)), -SNR_CEILING_DB, SNR_CEILING_DB))


def snr_db(reference: Array, other: Array) -> float:
    """Return 20·log10 of the reference's norm over the error's."""
    return decibels(_energy(reference), _energy(other - reference))


def top_tokens(logits: Array, count: int) -> list[int]:
    return np.argsort(-logits, kind="stable")[:count].tolist()


@dataclass(frozen=True)
class TokenScores:
    """The scores of each position: KL in nats, whether the best tokens agree, and the next token's loss."""

    kl: Array
    agree: Array
    reference_loss: Array
    loss: Array
    signal: float
    noise: float


def score_tokens(reference: Array, logits: Array, following: Array) -> TokenScores:
    """Score each position. `following` holds the true next token of each position that has one."""
    kl, losses = np.empty(len(logits)), np.empty((2, len(following)))
    for row, pair in enumerate(zip(reference, logits, strict=True)):
        exact, other = map(_Softmax, pair)
        kl[row] = exact.divergence(other)
        if row < len(following):
            losses[:, row] = exact.loss(following[row]), other.loss(following[row])
    agree = reference.argmax(-1) == logits.argmax(-1)
    return TokenScores(kl, agree, losses[0], losses[1], _energy(reference), _energy(logits - reference))


def divergence(reference: Array, logits: Array) -> float:
    """Return one token's KL from the reference, in nats."""
    return _Softmax(reference).divergence(_Softmax(logits))


class _Softmax:
    """A softmax in float64, since a healthy float bundle's KL is far below what float32 resolves."""

    def __init__(self, logits: Array) -> None:
        self._shifted = np.subtract(logits, logits.max(), dtype=np.float64)
        self._weights = np.exp(self._shifted)
        self._total = self._weights.sum()

    def loss(self, token: int) -> float:
        return float(np.log(self._total) - self._shifted[token])

    def divergence(self, other: "_Softmax") -> float:
        return float(
            self._weights @ (self._shifted - other._shifted) / self._total + np.log(other._total / self._total)
        )


def _energy(values: Array) -> float:
    return float(np.einsum("i,i->", values.ravel(), values.ravel(), dtype=np.float64))
