"""What an earlier gate said of a folder, if it still holds. Nothing is run."""

from pathlib import Path
from typing import Literal

from sparkport.runtime.backends.base import Where
from sparkport.runtime.schema import Record
from sparkport.validate.gate.record import VALIDATION, Validation
from sparkport.validate.result import read_result

_NOT_IN_FORMAT_1 = (
    "The decode and draft graphs, far positions, the tokenizer and the binaries: the gate of release 0.1.0 had no "
    "such checks. Run sparkport gate again."
)


class Verdict(Record):
    status: Literal["passed", "failed", "out of date", "not gated"]
    reason: str
    not_checked: tuple[str, ...] = ()
    backend: str | None = None
    where: Where | None = None
    soc: str | None = None


def read_validation(folder: Path) -> Validation | None:
    path = folder / VALIDATION
    return read_result(Validation, path, "Run `sparkport gate` again.") if path.exists() else None


def current_validation(folder: Path, sha256: str) -> Validation | None:
    """Return the folder's validation if it is of the files that have this hash."""
    validation = read_validation(folder)
    return validation if validation and validation.bundle_sha256 == sha256 else None


def read_verdict(folder: Path, sha256: str) -> Verdict:
    """Say whether the folder has passed the gate. `sha256` is the hash that it has now."""
    validation = read_validation(folder)
    if validation is None:
        return Verdict(status="not gated", reason="Run sparkport gate on it for a verdict.")
    if validation.bundle_sha256 != sha256:
        return Verdict(status="out of date", reason="It has changed since it was gated. Run sparkport gate again.")
    return verdict_of(validation)


def verdict_of(validation: Validation) -> Verdict:
    failed = ", ".join(check.name.replace("_", " ") for check in validation.checks if not check.passed)
    outcome = f"All {len(validation.checks)} checks passed" if validation.complete else f"The gate failed on {failed},"
    return Verdict(
        status="passed" if validation.complete else "failed",
        reason=f"{outcome} on {validation.place()}.",
        not_checked=(_NOT_IN_FORMAT_1,) if validation.format_version == 1 else tuple(validation.not_checked),
        **validation.model_dump(include={"backend", "where", "soc"}),
    )
