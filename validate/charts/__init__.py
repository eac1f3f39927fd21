"""The chart and the template engine that the report and the comparison share.

A chart shows errors on a logarithmic scale, so lower is better. Places are percentages, so it fits any screen.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import floor, isfinite, log10
from pathlib import Path

import jinja2

_MARGIN = 0.12
_MOST_TICKS = 5
_MOST_DECADES = 6
_NEAR_X, _NEAR_Y = 5, 6


@dataclass(frozen=True)
class Point:
    """A point of a chart. `error` is half the height of its bar, and `number` is written above it."""

    x: float
    y: float
    title: str
    error: float = 0.0
    number: int | None = None
    hollow: bool = False


class Chart:
    """A chart of several series. `labels` name the places to mark on the x axis, which otherwise fits the points."""

    def __init__(
        self, series: Mapping[str, Sequence[Point]], labels: Mapping[float, str] = {}, limit: float = 0, unit: str = ""
    ) -> None:
        self.series, self.limit, self.points = series, limit, [point for line in series.values() for point in line]
        xs, ends = [*labels, *(p.x for p in self.points)], (p.y + s * p.error for p in self.points for s in (1, -1))
        values = [value for value in (*ends, *[limit] * bool(limit)) if isfinite(value)]
        self._floor = max(1, *values) / 10**_MOST_DECADES if values else 1
        self._left, self._right = _padded(xs, 0.1 * max(xs) or 1, 0.02 if labels else _MARGIN)
        self._low, self._high = _padded([log10(max(value, self._floor)) for value in values or [1]], 0.2, _MARGIN)
        self.x_ticks = labels or {value: _plain(value) for value in _even_ticks(max(self._left, 0), self._right)}
        self.y_ticks = {value: _plain(value) + unit for value in _log_ticks(self._low, self._high)}

    def x(self, value: float) -> float:
        return round(100 * (value - self._left) / (self._right - self._left), 2)

    def y(self, value: float) -> float:
        """Return a value's place from the top, in per cent. One that is not finite lies on the top edge."""
        level = log10(max(value, self._floor)) if isfinite(value) else self._high
        return round(100 * (self._high - level) / (self._high - self._low), 2)

    def crowds(self) -> list[list[Point]]:
        """Group the points that would hide each other's numbers."""
        crowds: dict[Point, list[Point]] = {}
        for point in sorted((p for p in self.points if p.number), key=lambda p: p.number or 0):
            beside = (first for first in crowds if abs(self.x(first.x) - self.x(point.x)) < _NEAR_X)
            first = next((first for first in beside if abs(self.y(first.y) - self.y(point.y)) < _NEAR_Y), point)
            crowds.setdefault(first, []).append(point)
        return list(crowds.values())


def templates(folder: Path) -> jinja2.Environment:
    """Load the folder's pages. They can import `chart.html`, and all that they are given is escaped."""
    loader = jinja2.FileSystemLoader([folder, Path(__file__).parent])
    return jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)


def _padded(values: Sequence[float], least: float, margin: float) -> tuple[float, float]:
    """Return an axis's ends. It spans at least `least`, so that a tiny difference looks tiny."""
    middle, span = (min(values) + max(values)) / 2, max(max(values) - min(values), least)
    return middle - (0.5 + margin) * span, middle + (0.5 + margin) * span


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
