"""Run the checks that apply to a bundle, a package or a packed checkpoint, and gather what they find."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar, get_type_hints

from sparkport.runtime.errors import BackendError, DamagedBundle
from sparkport.runtime.npu.inspection import Inspection
from sparkport.validate.gate import legacy
from sparkport.validate.gate.checks import (
    accuracy,
    binaries,
    bundle_verdict,
    chat,
    clients,
    emulator,
    files,
    genai_config,
    genai_logits,
    genai_tokenizer,
    graphs,
    packed,
    probe,
    refusals,
    routing,
    source_tensors,
    tables,
    template,
    tokenizer,
    trees,
    weights,
)
from sparkport.validate.gate.record import (
    CaseRow,
    Check,
    EmulatorRow,
    Findings,
    GraphRow,
    NotChecked,
    RoutingRow,
    Validation,
)
from sparkport.validate.gate.subjects import Subject
from sparkport.validate.scores import Evaluation

T = TypeVar("T")

CHECKS: list[Callable[[Any], Findings]] = [
    files.check,
    tokenizer.check_bundle,
    tokenizer.check_package,
    weights.check_real,
    weights.check_quantised,
    source_tensors.check,
    packed.check,
    tables.check,
    legacy.check_first_token,
    genai_config.check,
    binaries.check_bundle,
    binaries.check_package,
    bundle_verdict.check,
    emulator.check_package,
    refusals.check,
    legacy.check_refusals,
    genai_tokenizer.check,
    template.check,
    genai_logits.check,
    clients.check,
    clients.check_cases,
    probe.check_bundle,
    probe.check_checkpoint,
    chat.ask,
    emulator.check_bundle,
    routing.check,
    accuracy.check,
    graphs.check,
    trees.check,
    chat.check,
]
"""The checks, in the order in which they run. Each applies to the kinds that the type of its `subject` names."""


def run_gate(subject: Subject) -> Validation:
    with subject.resources:
        started = list(_findings(subject))
        found = [x for item in started for x in (item.result() if isinstance(item, Future) else [item])]

    def of(kind: type[T]) -> list[T]:
        return [finding for finding in found if isinstance(finding, kind)]

    checks = Check.merged(of(Check))
    rows = binaries.binary_rows(subject, of(Inspection), checks)
    return Validation(
        **subject.header(),
        complete=all(check.passed for check in checks),
        checks=checks,
        not_checked=[*binaries.unchecked_binaries(rows), *of(NotChecked)],
        binaries=binaries.weakest(subject, rows),
        binary_files=rows,
        evaluation=next(iter(of(Evaluation)), None),
        graphs=of(GraphRow),
        routing=of(RoutingRow),
        emulator=of(EmulatorRow),
        cases=of(CaseRow),
    )


def _findings(subject: Subject) -> Findings:
    try:
        for check in (check for check in CHECKS if isinstance(subject, get_type_hints(check)["subject"])):
            yield from (found := list(check(subject)))
            if fatal := [x.name for x in found if isinstance(x, Check) and not x.passed and x.name in subject.fatal]:
                yield NotChecked(f"The checks after {fatal[0]}, since that one failed.")
                return
    except (BackendError, DamagedBundle) as error:
        yield subject.failure(error)
