"""Where things lie in the page's pictures. A place is a percentage, so that a chart fits any width with its text."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil, floor, isfinite, log10

from sparkport.validate.bisect.findings import Bisection, StageRow
from sparkport.validate.gate.record import Validation
from sparkport.validate.metrics import SNR_CEILING_DB
from sparkport.validate.result import counted
from sparkport.validate.stages.trace import kind_of

MARGINS = (0, 3, 10, 20)
"""The upper edges of the heat map's shades, in dB above a stage's limit."""
_MOST_DECADES = 6
_MOST_LABELS = 8


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    label: str


@dataclass(frozen=True)
class Chart:
    """Of errors on a logarithmic scale, so that lower is better."""

    lines: dict[str, list[Point]]
    limits: list[Point]
    x_ticks: list[Point]
    y_ticks: list[Point]


@dataclass(frozen=True)
class HeatMap:
    columns: list[str]
    rows: dict[str, list[StageRow | None]]

    def limit(self, kind: str) -> str:
        limits = [cell.limit_db for cell in self.rows[kind] if cell]
        return " to ".join(dict.fromkeys(f"{limit:.0f}" for limit in (min(limits), max(limits))))


def position_chart(validation: Validation, max_kl: float) -> Chart | None:
    """A gate of format 1 has no positions."""
    runs = {f"{row.graph} from {row.against}": row.by_position for row in validation.graphs}
    if not runs:
        return None
    context = max(row.context for row in validation.graphs)
    lines = {
        name: [
            Point(
                (b.first + b.last + 1) / 2 / context, b.kl, f"{b.place()}: {b.kl:.2g} on {counted(b.tokens, 'token')}"
            )
            for b in bands
        ]
        for name, bands in runs.items()
    }
    ticks = [Point(i / 4, 0, f"{context * i // 4:,}") for i in range(5)]
    return _chart(lines, [Point(0, max_kl, f"limit {max_kl:g}")], ticks, "")


def depth_chart(bisection: Bisection) -> Chart | None:
    layers = bisection.layers
    if not layers:
        return None
    places = [(i + 0.5) / len(layers) for i in range(len(layers))]
    series = {"own": [row.own_db for row in layers], "accumulated": [row.accumulated_db for row in layers]}
    lines = {
        name: [
            Point(x, float("nan") if db is None else 100 * 10 ** (-db / 20), f"{row.name}: {decibels(db)}")
            for x, row, db in zip(places, layers, values, strict=True)
        ]
        for name, values in series.items()
    }
    ticks = [Point(x, 0, _short(row.name)) for x, row in zip(places, layers, strict=True)]
    return _chart(lines, [], ticks[:: ceil(len(layers) / _MOST_LABELS)], "%")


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


def _chart(lines: Mapping[str, Sequence[Point]], limits: list[Point], ticks: list[Point], unit: str) -> Chart:
    """From shares of the width and plain values. What is not finite lies on the top edge, and zero on the bottom."""
    values = [point.y for line in (*lines.values(), limits) for point in line if isfinite(point.y) and point.y > 0]
    high = floor(log10(max(values, default=1))) + 1
    low = max(high - _MOST_DECADES, floor(log10(min(values, default=1))))

    def placed(points: Sequence[Point]) -> list[Point]:
        decades = (log10(max(point.y, 10.0**low)) if isfinite(point.y) else high for point in points)
        heights = (100 * (high - decade) / (high - low) for decade in decades)
        return [Point(round(100 * p.x, 2), round(y, 2), p.label) for p, y in zip(points, heights, strict=True)]

    labels = [Point(0, 10.0**e, (f"{10.0**e:g}" if e > -5 else f"1e{e}") + unit) for e in range(low, high + 1)]
    return Chart({name: placed(line) for name, line in lines.items()}, placed(limits), placed(ticks), placed(labels))


def _short(name: str) -> str:
    return name.removeprefix("layer")
