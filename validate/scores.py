"""Sum up a run's logits against the reference's, a block at a time."""

from collections.abc import Iterable, Mapping
from hashlib import sha256
from typing import Any

import numpy as np

from sparkport.runtime.bundle.encoding import Array
from sparkport.validate.metrics import decibels, score_tokens
from sparkport.validate.result import Figure, Measured, Result
from sparkport.validate.saved_reference import SavedReference

_BANDS = 8


class Band(Measured):
    """The scored tokens from position `first` to position `last`."""

    first: int
    last: int
    tokens: int
    kl: Figure

    @classmethod
    def of(cls, positions: Array, kl: Array) -> "Band":
        return cls(first=int(positions.min()), last=int(positions.max()), tokens=len(kl), kl=float(kl.mean()))

    def place(self) -> str:
        return f"position {self.first}" if self.first == self.last else f"positions {self.first} to {self.last}"


class Evaluation(Result):
    text: str
    calibration_text: bool
    windows: int
    window_tokens: int
    position: int = 0
    graph: str | None = None
    tokens: int
    tokens_sha256: str | None = None
    """The hash of the windows and the scored positions. Where it is equal, `window_kl` can be compared pair by pair."""
    kl: Figure
    kl_stderr: float | None
    """The standard error over windows, since the tokens of one are alike. It is null for a single window."""
    kl_p99: Figure
    window_kl: tuple[Figure, ...] = ()
    by_position: tuple[Band, ...] = ()
    top1: float
    ppl: Figure
    reference_ppl: Figure
    ppl_ratio: Figure
    snr_db: Figure
    clipped: int | None = None
    clipped_of: int | None = None
    clipped_in: str | None = None
    clipped_stages: dict[str, int] = {}
    failure: str | None = None
    """The limit that was missed, if any."""


def by_position(positions: Array, kl: Array, count: int = _BANDS) -> tuple[Band, ...]:
    """Return the mean KL in up to `count` equal bands of the positions."""
    first, last = positions.min(), positions.max()
    part = (positions - first) * count // (last + 1 - first)
    return tuple(Band.of(positions[part == number], kl[part == number]) for number in np.unique(part))


def score_blocks(
    saved: SavedReference, blocks: Iterable[tuple[int, int, Array]], origin: Mapping[str, Any]
) -> Evaluation:
    """Score blocks, each a window's number, a first position and the logits from there.

    `origin` has a Result's fields.
    """
    tokens, header = saved.windows, saved.header
    scored, agree, all_kl = np.zeros(tokens.shape, bool), np.zeros(tokens.shape, bool), np.zeros(tokens.shape)
    signal = noise = loss = reference_loss = predicted = 0.0
    for window, first, logits in blocks:
        start, stop = max(first, header.unscored), first + len(logits)
        if start >= stop:
            continue
        following, rows = tokens[window, start + 1 : stop + 1], (window, slice(start, stop))
        scores = score_tokens(saved.logits(window, start, stop), logits[start - first :], following)
        scored[rows], agree[rows], all_kl[rows] = True, scores.agree, scores.kl
        signal, noise, predicted = signal + scores.signal, noise + scores.noise, predicted + len(following)
        loss, reference_loss = loss + scores.loss.sum(), reference_loss + scores.reference_loss.sum()
    (windows, positions), kl = scored.nonzero(), all_kl[scored]
    used = np.unique(windows)
    means = np.array([all_kl[window, scored[window]].mean() for window in used])
    with np.errstate(all="ignore"):  # logits that are not finite give figures that are not
        return Evaluation(
            **origin,
            text=header.text,
            calibration_text=False,
            windows=len(used),
            window_tokens=tokens.shape[1] - header.position,
            position=header.position,
            tokens=len(kl),
            tokens_sha256=sha256(np.where(scored, tokens, ~tokens)[used].astype("<i8").tobytes()).hexdigest(),
            kl=float(kl.mean()),
            kl_stderr=float(means.std(ddof=1) / np.sqrt(len(means))) if len(means) > 1 else None,
            kl_p99=float(np.percentile(kl, 99)),
            window_kl=tuple(means.tolist()),
            by_position=by_position(positions, kl),
            top1=float(agree[scored].mean()),
            ppl=float(np.exp(np.divide(loss, predicted))),
            reference_ppl=float(np.exp(np.divide(reference_loss, predicted))),
            ppl_ratio=float(np.exp(np.divide(loss - reference_loss, predicted))),
            snr_db=decibels(signal, noise),
        )
