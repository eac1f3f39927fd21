"""The rows of a comparison: which differ beyond the error, and which are the best trade-offs."""

import math
from collections.abc import Sequence
from pathlib import Path

from sparkport.runtime.backends.base import Where
from sparkport.validate.compare.paired import Difference, paired
from sparkport.validate.result import Figure, Measured

# The compiler's scheduler moves cycles by a few per cent, so a smaller saving beats nothing.
LEAST_SAVING = 0.02


class Row(Measured):
    """One bundle on one back end. A row that failed has `error`, and whatever was known by then.

    Cycles are estimates: a token's for decode and prefill, a pass's for draft. Speeds are measured, on hardware only.
    `difference` is from the row numbered `against`.
    """

    number: int = 0
    label: str
    bundle: Path
    varied: dict[str, str] = {}
    backend: str
    error: str | None = None

    model: str | None = None
    source_sha256: str | None = None
    random_weights: bool = False
    recipe: str | None = None
    context: int | None = None
    bytes: int | None = None
    decode_cycles: int | None = None
    draft_cycles: int | None = None
    prefill_cycles: int | None = None

    where: Where | None = None
    soc: str | None = None
    text: str | None = None
    calibration_text: bool = False
    tokens: int | None = None
    tokens_sha256: str | None = None
    kl: float | None = None
    kl_stderr: float | None = None
    window_kl: tuple[Figure, ...] = ()
    top1: float | None = None
    ppl_ratio: float | None = None
    decode_tokens_per_second: float | None = None
    prefill_tokens_per_second: float | None = None

    against: int | None = None
    difference: Difference | None = None
    beaten_by: tuple[int, ...] = ()
    unbeaten: bool = False

    @property
    def scored(self) -> bool:
        return self.kl is not None and math.isfinite(self.kl)

    def pairs_with(self, other: "Row") -> bool:
        """Return whether both rows were scored against one model, on the same tokens."""
        same = (self.source_sha256, self.tokens_sha256) == (other.source_sha256, other.tokens_sha256)
        return same and self.scored and other.scored


class Comparison(Measured):
    format_version: int = 1
    page: Path
    rows: list[Row]
    notes: tuple[str, ...] = ()
    failure: str | None = None
    """Which rows failed, if any did."""


def compared(measured: Sequence[Row], page: Path) -> Comparison:
    rows = [row.replace(number=number) for number, row in enumerate(measured, 1)]
    failed = [str(row.number) for row in rows if row.error]
    failure = f"row{'s' * (len(failed) > 1)} {', '.join(failed)} of {len(rows)}" if failed else None
    return Comparison(page=page, rows=[_ranked(row, rows) for row in rows], notes=_notes(rows), failure=failure)


def _ranked(row: Row, rows: Sequence[Row]) -> Row:
    """Compare a row with the first on its back end, or that first one with its own bundle on the first back end."""
    peers = [other for other in rows if row.pairs_with(other)]
    rivals = [other for other in peers if other.backend == row.backend]
    candidates = [*rivals, *(other for other in peers if other.bundle == row.bundle)]
    if first := next((other for other in candidates if other.number < row.number), None):
        row = row.replace(against=first.number, difference=paired(row.window_kl, first.window_kl))
    beaten_by = tuple(other.number for other in rivals if _beats(other, row))
    return row.replace(beaten_by=beaten_by, unbeaten=row.scored and not beaten_by)


def _beats(one: Row, other: Row) -> bool:
    """Return whether `one` is no worse in KL, cycles or context, and better in KL or cycles (or size, if no cycles)."""
    difference = paired(one.window_kl, other.window_kl)
    fields = ("decode_cycles", "prefill_cycles") if one.decode_cycles and other.decode_cycles else ("bytes",)
    # Without prefill graphs, a prompt goes through the decode graphs.
    costs = [[getattr(row, field) or row.decode_cycles or 0 for row in (one, other)] for field in fields]
    if difference.worse or (one.context or 0) < (other.context or 0) or any(own > its for own, its in costs):
        return False
    return difference.better or any(own < (1 - LEAST_SAVING) * its for own, its in costs)


def _notes(rows: Sequence[Row]) -> tuple[str, ...]:
    scored = [row for row in rows if row.scored]
    notes = {
        "The rows differ in their source model or its tokens. Each KL is from the row's own source, and only rows "
        "that share both are compared.": any(not row.pairs_with(scored[0]) for row in scored),
        "Some rows were calibrated on this text, which flatters them.": any(row.calibration_text for row in scored),
        "Some rows have random weights, so their KL says nothing of a trained model.": any(
            row.random_weights for row in scored
        ),
    }
    return tuple(note for note, applies in notes.items() if applies)
