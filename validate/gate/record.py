"""validation.json: what was checked, where, and of exactly which files."""

from collections.abc import Sequence
from typing import Literal

from sparkport.runtime.schema import Record
from sparkport.validate.evaluate import Evaluation
from sparkport.validate.result import Result

VALIDATION = "validation.json"
_SHOWN_PROBLEMS = 3


class Check(Record):
    name: str
    passed: bool
    detail: str

    @classmethod
    def of(cls, name: str, problems: Sequence[str], otherwise: str) -> "Check":
        more = len(problems) - _SHOWN_PROBLEMS
        detail = " ".join(problems[:_SHOWN_PROBLEMS]) + f" And {more} more." * (more > 0)
        return cls(name=name, passed=not problems, detail=detail or otherwise)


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
    """Resident, of this process and those that it started. A device's own memory is not in it."""
    generated_on: str
    device_differs_at: int | None = None
    reference_output: str | None = None
    reference_matched: bool | None = None
    """Null where the fp32 model was not followed to its end."""
    status: Literal["passed", "failed", "reference_wrong"]
    detail: str


class Validation(Result):
    """`bundle_sha256` is the hash of the manifest, or for a checkpoint of all its files' names and hashes."""

    complete: bool
    bundle_sha256: str
    checks: list[Check]
    evaluation: Evaluation | None = None
    cases: list[CaseRow] = []
