"""KL and top-1 agreement with the fp32 model, on held-out text."""

from sparkport.runtime.progress import note
from sparkport.validate.evaluate import score_windows
from sparkport.validate.gate.record import Check, Findings
from sparkport.validate.gate.subjects import BundleSubject
from sparkport.validate.result import counted


def check(subject: BundleSubject) -> Findings:
    note("Scoring held-out text")
    yield (result := score_windows(subject.bundle, subject.backend, subject.reference, subject.windows))
    limits = subject.limits
    figures = (
        f"KL {result.kl:.5f} (at most {limits.max_kl:g}) and top-1 {result.top1:.1%} "
        f"(at least {100 * limits.min_top1:g}%) on {counted(result.tokens, 'token')}."
    )
    if result.calibration_text:
        figures += " But that is the calibration text: pass another --text."
    within = result.kl <= limits.max_kl and result.top1 >= limits.min_top1
    yield Check(name="accuracy", passed=within and not result.calibration_text, detail=figures)
