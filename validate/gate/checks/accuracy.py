"""KL and top-1 agreement with the fp32 model, on held-out text."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from sparkport.runtime.bundle.encoding import Array
from sparkport.runtime.progress import note
from sparkport.validate.evaluate import score_windows
from sparkport.validate.gate.checks.routing import routed_run
from sparkport.validate.gate.record import Check, Findings
from sparkport.validate.gate.routing import RoutedRun, RouterTaps
from sparkport.validate.gate.subjects import BundleSubject
from sparkport.validate.metrics import divergence
from sparkport.validate.result import counted
from sparkport.validate.saved_reference import Head, SavedReference
from sparkport.validate.scores import Evaluation


def check(subject: BundleSubject) -> Findings:
    note("Scoring held-out text")
    if routed := routed_run(subject, "held-out text"):
        result, unfollowed_kl = _following(subject, routed)
        yield from routed.findings(unfollowed_kl)
    else:
        result = score_windows(subject.bundle, subject.backend, subject.reference, subject.windows)
    yield result
    limits = subject.limits
    figures = (
        f"KL {result.kl:.5f} (at most {limits.max_kl:g}) and top-1 {result.top1:.1%} "
        f"(at least {100 * limits.min_top1:g}%) on {counted(result.tokens, 'token')}."
    )
    if result.calibration_text:
        figures += " But that is the calibration text: pass another --text."
    within = result.kl <= limits.max_kl and result.top1 >= limits.min_top1
    yield Check(name="accuracy", passed=within and not result.calibration_text, detail=figures)


class _Followed(SavedReference):
    """The same windows, with the logits of the fp32 model that follows the bundle's near ties."""

    def __init__(self, saved: SavedReference, routed: RoutedRun, head: Head) -> None:
        super().__init__(saved.path, saved.header.source_sha256, saved.header.layers)
        self._routed, self._project = routed, head

    def logits(self, window: int, start: int, stop: int) -> Array:
        return self._project(self._routed.hidden[window][start:stop])


def _following(subject: BundleSubject, routed: RoutedRun) -> tuple[Evaluation, float]:
    """Score a mixture against the fp32 model that follows it, and also return its KL from the one that does not."""
    saved, unfollowed = subject.reference, list[float]()

    def run(*arguments: Any) -> Iterator[tuple[int, int, Array]]:
        for window, first, logits in routed.blocks(*arguments):
            if (start := max(first, saved.header.unscored)) < (stop := first + len(logits)):
                unfollowed.extend(map(divergence, saved.logits(window, start, stop), logits[start - first :]))
            yield window, first, logits

    followed = _Followed(saved, routed, subject.expected.source.reference.head)
    with RouterTaps() as cpu:
        return score_windows(subject.bundle, cpu, followed, subject.windows, run=run), float(np.mean(unfollowed))
