"""Where things lie in the plot of KL against cost, in per cent of its width and height, so that it fits any screen."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import floor, log10

from sparkport.validate.compare.table import Row

LEAST_KL = 1e-6
"""A float bundle's KL is rounding noise, and is drawn here."""
_MARGIN = 0.12
_MOST_TICKS = 5
_NEAR_X, _NEAR_Y = 5, 6


@dataclass(frozen=True)
class Point:
    row: Row
    x: float
    y: float
    top: float
    bottom: float


@dataclass(frozen=True)
class Plot:
    """Points that would hide each other's numbers are one of `crowds`."""

    cost: str
    points: list[Point]
    crowds: list[list[Point]]
    x_ticks: dict[float, str]
    y_ticks: dict[float, str]


def plot(rows: Sequence[Row]) -> Plot:
    """Against decode cycles, or size where no row has them. KL's axis is logarithmic. Some row must be scored."""
    scored = [row for row in rows if row.scored]
    if costed := [(row, row.decode_cycles / 1e6) for row in scored if row.decode_cycles]:
        cost = "million cycles a decoded token, estimated"
    else:
        costed, cost = [(row, (row.bytes or 0) / 2**20) for row in scored], "MiB on disk"
    bars = [[_level((row.kl or 0) + side * (row.kl_stderr or 0)) for side in (0, 1, -1)] for row, _ in costed]
    costs = [value for _, value in costed]
    left, right = _padded(costs, least=0.1 * max(costs))
    low, high = _padded([level for bar in bars for level in bar], least=0.2)

    def x(value: float) -> float:
        return round(100 * (value - left) / (right - left), 2)

    def y(level: float) -> float:
        return round(100 * (high - level) / (high - low), 2)

    points = [Point(row, x(value), *map(y, bar)) for (row, value), bar in zip(costed, bars, strict=True)]
    x_ticks = {x(value): _plain(value) for value in _even_ticks(max(left, 0), right)}
    y_ticks = {y(log10(value)): _plain(value) for value in _log_ticks(low, high)}
    return Plot(cost, points, _crowds(points), x_ticks, y_ticks)


def _level(kl: float) -> float:
    return log10(max(kl, LEAST_KL))


def _padded(values: Sequence[float], least: float) -> tuple[float, float]:
    """An axis spans at least `least`, so that a tiny difference looks tiny."""
    middle, span = (min(values) + max(values)) / 2, max(max(values) - min(values), least)
    return middle - (0.5 + _MARGIN) * span, middle + (0.5 + _MARGIN) * span


def _even_ticks(low: float, high: float) -> list[float]:
    unit = 10 ** floor(log10((high - low) / _MOST_TICKS))
    step = next(unit * factor for factor in (1, 2, 5, 10) if high - low <= _MOST_TICKS * unit * factor)
    return [step * count for count in range(floor(low / step) + 1, floor(high / step) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    if high - low < 1:
        return _even_ticks(10**low, 10**high)
    factors = (1, 2, 5) if high - low < 3 else (1,)
    ticks = [factor * 10.0**power for power in range(floor(low), floor(high) + 1) for factor in factors]
    return [tick for tick in ticks if low <= log10(tick) <= high]


def _plain(value: float) -> str:
    return f"{value:,.8f}".rstrip("0").rstrip(".")


def _crowds(points: Sequence[Point]) -> list[list[Point]]:
    crowds: list[list[Point]] = []
    for point in points:
        near = (c for c in crowds if abs(c[0].x - point.x) < _NEAR_X and abs(c[0].y - point.y) < _NEAR_Y)
        if crowd := next(near, None):
            crowd.append(point)
        else:
            crowds.append([point])
    return crowds
