"""Where things lie in the page's pictures."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil, floor

from sparkport.validate.bisect.findings import Bisection, StageRow
from sparkport.validate.metrics import SNR_CEILING_DB
from sparkport.validate.stages.trace import kind_of

_WIDTH, _HEIGHT, _LEFT, _TOP = 860, 170, 44, 10
_MOST_LABELS = 32
# The upper edges of the heat map's shades, in dB.
SHADES = (20, 30, 40, 50, 65)


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    label: str


@dataclass(frozen=True)
class DepthChart:
    own: list[Point]
    accumulated: list[Point]
    x_ticks: list[Point]
    y_ticks: list[Point]


@dataclass(frozen=True)
class HeatMap:
    columns: list[str]
    rows: dict[str, list[StageRow | None]]


def depth_chart(bisection: Bisection) -> DepthChart | None:
    layers = bisection.layers
    values = [v for row in layers for v in (row.own_db, row.accumulated_db) if v is not None and v < SNR_CEILING_DB]
    if not values:
        return None
    low, high = min(0, 10 * floor(min(values) / 10)), 10 * ceil(max(values) / 10 + 0.01)

    def x(index: int) -> float:
        return round(_LEFT + _WIDTH * (index + 0.5) / len(layers), 1)

    def y(value: float | None) -> float:
        return round(_TOP + _HEIGHT * (high - (low if value is None else min(value, high))) / (high - low), 1)

    def line(series: Sequence[float | None]) -> list[Point]:
        return [Point(x(i), y(value), f"{layers[i].name}: {decibels(value)}") for i, value in enumerate(series)]

    return DepthChart(
        line([row.own_db for row in layers]),
        line([row.accumulated_db for row in layers]),
        [Point(x(i), y(low), _short(row.name)) for i, row in enumerate(layers)][:: ceil(len(layers) / _MOST_LABELS)],
        [Point(_LEFT, y(value), str(value)) for value in range(low, high + 1, 10 * ceil((high - low) / 70))],
    )


def heat_map(bisection: Bisection) -> HeatMap:
    layers = [{kind_of(row.stage): row for row in layer.stages} for layer in bisection.layers]
    kinds = dict.fromkeys(kind for layer in layers for kind in layer)
    columns = [_short(layer.name) for layer in bisection.layers]
    return HeatMap(columns, {kind: [layer.get(kind) for layer in layers] for kind in kinds})


def shade(value: float | None) -> int:
    return 0 if value is None else sum(value >= edge for edge in SHADES)


def decibels(value: float | None) -> str:
    return "not finite" if value is None else "equal" if value >= SNR_CEILING_DB else f"{value:.1f} dB"


def _short(name: str) -> str:
    return name.removeprefix("layer")
