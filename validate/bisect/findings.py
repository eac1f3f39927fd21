"""What a bisection finds. An error is an SNR in dB, and null where the values are not finite."""

from sparkport.runtime.backends.base import Device
from sparkport.runtime.schema import Record
from sparkport.validate.result import Result


class Errors(Record):
    """A part's errors. `own_db` is on correct inputs, in the `graph` where it is worst; `accumulated_db` on its own."""

    own_db: float | None
    graph: str
    accumulated_db: float | None

    def reaches(self, decibels: float) -> bool:
        return self.own_db is not None and self.own_db >= decibels


class StageRow(Errors):
    """One stage's errors.

    `clipped` and `range_used` say how the expected values fit the stage's encoding, as shares.
    """

    stage: str
    limit_db: float
    clipped: float | None = None
    range_used: float | None = None
    bf16_db: float | None = None
    near_ties: int | None = None
    """For a choice of experts, the tokens that got others only where the router could hardly tell them apart."""

    @property
    def bad(self) -> bool:
        return self.margin < 0

    @property
    def margin(self) -> float:
        return float("-inf") if self.own_db is None else self.own_db - self.limit_db


class LayerRow(Errors):
    """One layer's errors, measured without taps. `stages` is empty if the search did not look inside."""

    name: str
    stages: list[StageRow] = []


class SliceRow(Errors):
    name: str


class Fault(Record):
    stage: str
    layer: int | None
    graph: str
    what: str
    advice: str


class Bisection(Result):
    bundle_sha256: str
    against: Device
    tokens: int
    first_bad_stage: str | None
    fault: Fault | None
    unconfirmed: list[str]
    """Stages that missed their limit only when they were cut out or tapped."""
    entry: StageRow
    slices: list[SliceRow]
    layers: list[LayerRow]
    saved: str | None = None
