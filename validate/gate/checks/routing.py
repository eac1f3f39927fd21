"""Whether the fp32 model can follow a mixture's near ties. `accuracy` and `graphs` report on its choices."""

from sparkport.validate.gate.legacy import runs_every_token
from sparkport.validate.gate.record import Findings, NotChecked
from sparkport.validate.gate.routing import RoutedRun, routed_layers
from sparkport.validate.gate.subjects import BundleSubject


def check(subject: BundleSubject) -> Findings:
    if obstacle := _is_mixture(subject) and _obstacle(subject):
        yield NotChecked(f"The choice of experts, since {obstacle}. A near tie can then fail `accuracy` and `graphs`.")


def routed_run(subject: BundleSubject, name: str) -> RoutedRun | None:
    if not _is_mixture(subject) or _obstacle(subject):
        return None
    return RoutedRun(name, subject.expected.source.reference, subject.limits.max_kl)


def _is_mixture(subject: BundleSubject) -> bool:
    return bool(routed_layers(subject.bundle, subject.bundle.settings.layer_range))


def _obstacle(subject: BundleSubject) -> str | None:
    if subject.backend.device.where != "cpu":
        return "only the CPU back end shows which were chosen"
    if not runs_every_token(subject.bundle):
        return "the bundle is of an older format: build it again"
    return None if subject.expected.runs else "the fp32 model is not available"
