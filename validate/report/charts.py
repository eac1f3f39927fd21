"""The report's pictures: KL by position, error by depth, and each stage's margin to its limit."""

from dataclasses import dataclass
from math import ceil, isfinite, nan

from sparkport.validate.bisect.findings import Bisection, StageRow
from sparkport.validate.charts import Chart, Point
from sparkport.validate.gate.record import Validation
from sparkport.validate.metrics import SNR_CEILING_DB
from sparkport.validate.result import counted
from sparkport.validate.scores import Band
from sparkport.validate.stages.trace import kind_of

MARGINS = (0, 3, 10, 20)
"""The upper edges of the heat map's shades, in dB above a stage's limit."""
_MOST_LABELS = 8


@dataclass(frozen=True)
class HeatMap:
    columns: list[str]
    rows: dict[str, list[StageRow | None]]

    def limit(self, kind: str) -> str:
        limits = [cell.limit_db for cell in self.rows[kind] if cell]
        return " to ".join(dict.fromkeys(f"{limit:.0f}" for limit in (min(limits), max(limits))))


def position_chart(validation: Validation, max_kl: float) -> Chart | None:
    def point(band: Band) -> Point:
        title = f"{band.place()}: {band.kl:.2g} on {counted(band.tokens, 'token')}"
        return Point((band.first + band.last + 1) / 2, band.kl, title)

    lines = {f"{row.graph} from {row.against}": list(map(point, row.by_position)) for row in validation.graphs}
    context = max((row.context for row in validation.graphs), default=0)  # a gate of format 1 has no positions
    return Chart(lines, {context * i // 4: f"{context * i // 4:,}" for i in range(5)}, max_kl) if lines else None


def depth_chart(bisection: Bisection) -> Chart | None:
    def point(x: int, name: str, db: float | None) -> Point:
        return Point(x, nan if db is None else 100 * 10 ** (-db / 20), f"{name}: {decibels(db)}")

    layers = list(enumerate(bisection.layers))
    lines = {
        "own": [point(x, row.name, row.own_db) for x, row in layers],
        "accumulated": [point(x, row.name, row.accumulated_db) for x, row in layers],
    }
    labelled = layers[:: ceil(len(layers) / _MOST_LABELS) or 1]
    return Chart(lines, {x: _short(row.name) for x, row in labelled}, unit="%") if layers else None


def heat_map(bisection: Bisection) -> HeatMap:
    layers = [{kind_of(row.stage): row for row in layer.stages} for layer in bisection.layers]
    kinds = dict.fromkeys(kind for layer in layers for kind in layer)
    columns = [_short(layer.name) for layer in bisection.layers]
    return HeatMap(columns, {kind: [layer.get(kind) for layer in layers] for kind in kinds})


def shade(row: StageRow) -> int:
    return sum(row.margin >= edge for edge in MARGINS)


def decibels(value: float | None) -> str:
    if value is None or not isfinite(value):
        return "not finite"
    return "equal" if value >= SNR_CEILING_DB else f"{value:.1f} dB"


def _short(name: str) -> str:
    return name.removeprefix("layer")
