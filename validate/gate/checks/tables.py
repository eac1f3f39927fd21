"""The arrays by which the host changes basis are those that the graphs were built with."""

from hashlib import sha256

from safetensors import SafetensorError

from sparkport.runtime.errors import DamagedBundle
from sparkport.validate.gate.record import Check, Findings
from sparkport.validate.gate.subjects import BundleSubject
from sparkport.validate.result import counted


def check(subject: BundleSubject) -> Findings:
    """Check each array against its name, which is the hash that it had when the weights were moved into its basis."""
    names, problems = set[str](), []
    try:
        for part in subject.bundle.manifest.slices:
            stages = {name: stage for stage, basis in reversed(part.bases.items()) for name in basis.values()}
            names |= stages.keys()
            for name, stage in sorted(stages.items()):
                array = subject.bundle.table(part, name)
                if name != "basis." + sha256(repr(array.shape).encode() + array.tobytes()).hexdigest()[:12]:
                    problems.append(
                        f"{part.tables}: an array that rotates or scales {stage} has changed since the build."
                    )
    except (DamagedBundle, SafetensorError) as error:
        problems = [str(error)]
    detail = (
        (
            "The rotations and scales that the host applies are unchanged since the build "
            f"({counted(len(names), 'array')})."
        )
        if names
        else "The host applies no rotations or scales, so there are none to check."
    )
    yield Check.of("tables", problems, detail)
