"""A package is compared with its bundle, so its verdict needs the bundle's, which rests on the fp32 model."""

from sparkport.runtime.errors import SparkportError
from sparkport.validate.gate.record import Check, Findings, NotChecked
from sparkport.validate.gate.subjects import PackageSubject
from sparkport.validate.gate.verdict import current_validation, verdict_of

_AGAIN = "Gate the bundle until it passes."


def check(subject: PackageSubject) -> Findings:
    bundle, recorded = subject.bundle, subject.record.bundle_verdict
    validation = current_validation(bundle.folder, bundle.sha256) if bundle else None
    unchanged = bundle and bundle.sha256 == subject.record.bundle_sha256
    if validation is None and recorded and recorded.failed:
        yield Check(name="bundle", passed=False, detail=f"When it was packaged: {recorded.summary} {_AGAIN}")
    elif validation is None and unchanged and recorded and recorded.passed:
        yield Check(name="bundle", passed=True, detail=f"When it was packaged: {recorded.summary}")
        yield from (NotChecked(f"In the bundle's gate: {line}") for line in recorded.not_checked)
    elif validation or (bundle and not subject.saved):  # a saved reference is the fp32 model's own word
        try:
            verdict = verdict_of(validation or subject.gate_bundle())
        except SparkportError as error:
            yield Check(
                name="bundle", passed=False, detail=f"The bundle has not been gated, and cannot be gated here. {error}"
            )
            return
        yield Check.of("bundle", [f"{verdict.reason} {_AGAIN}"] * (verdict.status == "failed"), verdict.reason)
        yield from (NotChecked(f"In the bundle's gate: {line}") for line in verdict.not_checked)
