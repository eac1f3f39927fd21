"""A packed checkpoint is stored as its config declares, and all that is not packed is the source's."""

from sparkport.validate.gate.packed.runners import differing_settings
from sparkport.validate.gate.record import Check, Findings, NotChecked
from sparkport.validate.gate.subjects import CheckpointSubject


def check(subject: CheckpointSubject) -> Findings:
    yield NotChecked("The kernels that will serve the weights: they were decoded here, and run in fp32 transformers.")
    modules, others = subject.packing.check_packed_modules(), subject.packing.check_other_tensors()
    differing = differing_settings(subject.runners)
    problems = [f"The config differs from the source's in {', '.join(differing)}."] if differing else [*others.problems]
    if modules.passed and not problems:
        problems = subject.decoded[1]
    yield Check.of(
        "packed_modules", modules.problems, f"{modules.checked} packed modules are stored as the config declares."
    )
    yield Check.of("source_tensors", problems, f"The other {others.checked} tensors are bit-exact against the source.")
