"""validation.json: what was checked, where, and of exactly which files."""

from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from typing import Literal

from sparkport.runtime.files import VALIDATION as VALIDATION
from sparkport.runtime.npu.inspection import Inspection
from sparkport.runtime.schema import Record
from sparkport.validate.result import Figure, Measured, Result
from sparkport.validate.scores import Band, Evaluation

_SHOWN_PROBLEMS = 3

Status = Literal["passed", "failed", "reference_wrong"]
Evidence = Literal["run", "inspected", "neither", "none"]
"""What was done with the context binaries that ship; `none` where none do."""


class Check(Record):
    name: str
    passed: bool
    detail: str

    @classmethod
    def of(cls, name: str, problems: Sequence[str], otherwise: str) -> "Check":
        more = len(problems) - _SHOWN_PROBLEMS
        detail = " ".join(problems[:_SHOWN_PROBLEMS]) + f" And {more} more." * (more > 0)
        return cls(name=name, passed=not problems, detail=detail or otherwise)

    @classmethod
    def merged(cls, checks: Sequence["Check"]) -> list["Check"]:
        """Join the checks that have one name. Where a part fails, only the failures are told."""
        merged = []
        for name in dict.fromkeys(check.name for check in checks):
            parts = [check for check in checks if check.name == name]
            passed = all(part.passed for part in parts)
            detail = " ".join(part.detail for part in parts if part.passed == passed).strip()
            merged.append(cls(name=name, passed=passed, detail=detail))
        return merged


class NotChecked(str):
    """A sentence on something that the gate could not check."""


class Limits(Record):
    max_kl: float
    min_top1: float


class GraphRow(Measured):
    """The KL of the graphs of one name, `against` the fp32 model or against the graphs of another name."""

    graph: str
    context: int
    against: str
    tokens: int
    longest_gap: int
    """The most positions in a row that were not scored."""
    kl: Figure
    max_kl: float
    by_position: tuple[Band, ...]
    fault: Band | None
    """The first stretch of positions that is over the limit."""


class RoutingRow(Measured):
    """A run's `choices` of experts, one for each token and layer, and the near ties that the fp32 model `followed`."""

    run: str
    choices: int
    followed: int
    faults: int
    """The choices that differ where there is no near tie."""
    error: Figure
    """The largest usual error of an expert's logit, as a share of the spread of its router's logits."""
    kl_without_following: Figure


class EmulatorRow(Record):
    """One graph on QNN, beside the CPU on the same inputs. `snr_db` is of the worst token of its worst `output`."""

    graph: str
    soc: str
    least_db: float
    output: str | None = None
    snr_db: float | None = None
    error: str | None = None

    @property
    def passed(self) -> bool:
        return self.snr_db is not None and self.snr_db >= self.least_db


class BinaryRow(Inspection):
    evidence: Evidence


class CaseRow(Record):
    name: str
    prompt: str
    expect: str
    prompt_tokens: int
    output_tokens: int
    output: str
    final_answer: str
    matched_expected: bool
    finished_by_eos: bool
    finish: Literal["stop", "max_tokens", "context"]
    seconds: float
    peak_memory_bytes: int
    """The resident memory of this process and those that it started. A device's own memory is not in it."""
    generated_on: str
    device_differs_at: int | None = None
    reference_output: str | None = None
    reference_matched: bool | None = None
    """Null where the fp32 model was not followed to its end."""
    status: Status
    detail: str


Finding = Check | NotChecked | Inspection | Evaluation | GraphRow | RoutingRow | EmulatorRow | CaseRow
Findings = Iterable[Finding | Future[Sequence[Finding]]]
"""What a check yields: results, which the runner files under their keys of validation.json, or work that goes on."""


class Validation(Result):
    """The result of a gate.

    `bundle_sha256` hashes the manifest, or for a checkpoint all its files' names and hashes.
    """

    format_version: int = 3
    complete: bool
    bundle_sha256: str
    checks: list[Check]
    not_checked: list[str] = []
    binaries: Evidence | None = None
    """The least that holds for every one of `binary_files`. Format 1 does not say."""
    binary_files: list[BinaryRow] = []
    limits: Limits | None = None
    evaluation: Evaluation | None = None
    graphs: list[GraphRow] = []
    routing: list[RoutingRow] = []
    emulator: list[EmulatorRow] = []
    cases: list[CaseRow] = []
