"""What a package cannot do must be an error in the app, and never a wrong answer."""

from sparkport.validate.gate.record import Findings
from sparkport.validate.gate.subjects import PackageSubject


def check(subject: PackageSubject) -> Findings:
    """Check that a full context is refused. This must run first on `full`, whose generator ends when another starts."""
    what = f"a token beyond the full context of {subject.record.context}"
    yield subject.full.check_refuses(what, subject.full.tokens[-1:], "context")
