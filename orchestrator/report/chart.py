"""Charts for the templates to draw. A position on an axis is a percentage of its length."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

_MARGIN = 0.04
LOG_RATIO = 20
_LARGEST = 1e300
_MOST_TICKS = 6
_FEWEST_SCORES_FOR_OUTLIERS = 10
_OUTLIER_REACH = 4
"""An outlier is this many times as far from the best score as the 90th percentile is."""
MOST_POINTS = 400

Pair = tuple[float, float]


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    """`low` and `high` are logarithms, if the axis is logarithmic."""
    log: bool
    marks: Sequence[tuple[float, str]]

    @classmethod
    def over(
        cls, title: str, values: Iterable[float], *, log: bool = False, whole: bool = False
    ) -> Self:
        """Make an axis that spans the values, with round ticks; if `whole`, at whole numbers."""
        scaled = [_scaled(value, log) for value in values] or [0.0]
        low, high = min(scaled), max(scaled)
        margin = _margin(low, high)
        low, high = low - margin, high + margin
        marks = _log_ticks(low, high) if log else _even_ticks(low, high, whole)
        return cls(title, low, high, log, [(mark, _label(mark)) for mark in marks])

    @classmethod
    def of_scores(cls, title: str, values: Iterable[float], mode: str) -> Self:
        """Make an axis that ignores outliers, and is logarithmic for a loss that spans decades."""
        ordered = sorted(values, reverse=mode == "max")
        if not ordered:
            return cls.over(title, ordered)
        best, usual = ordered[0], ordered[(len(ordered) - 1) * 9 // 10]
        log = mode == "min" and best > 0 and ordered[-1] > best * LOG_RATIO
        origin = _scaled(best, log)
        reach = _OUTLIER_REACH * abs(_scaled(usual, log) - origin)
        if reach and len(ordered) >= _FEWEST_SCORES_FOR_OUTLIERS:
            ordered = [value for value in ordered if abs(_scaled(value, log) - origin) <= reach]
        return cls.over(title, ordered, log=log and ordered[-1] > best * LOG_RATIO)

    @classmethod
    def of_names(cls, title: str, names: Sequence[str]) -> Self:
        """Make an axis on which name i lies at the value i."""
        return cls(title, -0.5, len(names) - 0.5, False, list(enumerate(names)))

    def position(self, value: float) -> float:
        """Return a value's position in percent. One that lies off the scale is put at its end."""
        share = (_scaled(value, self.log) - self.low) / (self.high - self.low)
        return round(100 * min(1.0, max(0.0, share)), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        return [(self.position(value), label) for value, label in self.marks]


def _margin(low: float, high: float) -> float:
    """Return the room at each end of an axis. A single value gets some too."""
    is_single_value = high - low <= abs(high) * 1e-9 + 1e-30
    if not is_single_value:
        return (high - low) * _MARGIN
    return abs(high) * 0.1 or 0.5


def _scaled(value: float, log: bool) -> float:
    value = min(_LARGEST, max(-_LARGEST, value))
    return math.log10(max(value, 1 / _LARGEST)) if log else value


def _even_ticks(low: float, high: float, whole: bool) -> list[float]:
    rough = max((high - low) / _MOST_TICKS, 1.0 if whole else 0.0)
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    if high - low < 1:
        return _even_ticks(10**low, 10**high, whole=False)
    factors = (1, 3) if high - low < 2.6 else (1,)
    first, last = max(-300, math.floor(low)), min(300, math.ceil(high))
    powers = range(first, last + 1, math.ceil((high - low) / _MOST_TICKS))
    values = [factor * 10.0**power for power in powers for factor in factors]
    return [value for value in values if low <= math.log10(value) <= high]


def _label(value: float) -> str:
    """Format a tick with the fewest digits that still tell it from its neighbours."""
    value = float(f"{value:.10g}")
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if 1e4 <= abs(value) < 1e12 and abs(value) >= size:
            return f"{value / size:.8g}{suffix}"
    if value and not 1e-3 <= abs(value) < 1e4:
        digits, _, power = f"{value:.8e}".partition("e")
        return f"{digits.rstrip('0').rstrip('.')}e{int(power)}"
    return f"{value:.10g}"


class Line(NamedTuple):
    points: str
    """The coordinates, in thousandths of the plot's width and height."""
    style: str
    tip: str


class Dot(NamedTuple):
    x: float
    y: float
    style: str
    tip: str


@dataclass
class Chart:
    """A `style` is a CSS class. What is added later is drawn on top."""

    x: Axis
    y: Axis
    caption: str = ""
    lines: list[Line] = field(default_factory=list)
    dots: list[Dot] = field(default_factory=list)
    bands: list[Line] = field(default_factory=list)
    """Each is an outline to fill, and lies below all lines."""

    def line(
        self, pairs: Sequence[Pair], style: str, tip: str = "", most: int = MOST_POINTS
    ) -> None:
        """Draw a line through about `most` of the points, the last among them."""
        if len(pairs) > 1:
            self.lines.append(Line(self._points(pairs, most), style, tip))

    def band(self, ranges: Sequence[tuple[float, float, float]], style: str, tip: str) -> None:
        """Fill between the low and the high end at each x. At a single x it is a bar."""
        lower = self._points([(x, low) for x, low, _ in ranges])
        upper = self._points([(x, high) for x, _, high in reversed(ranges)])
        self.bands.append(Line(f"{lower} {upper}", style, tip))

    def _points(self, pairs: Sequence[Pair], most: int = MOST_POINTS) -> str:
        stride = math.ceil(len(pairs) / most)
        kept = [*pairs[:-1:stride], pairs[-1]]
        positions = ((self.x.position(x), 100 - self.y.position(y)) for x, y in kept)
        return " ".join(f"{x * 10:.0f},{y * 10:.0f}" for x, y in positions)

    def upright(self, x: float, tip: str) -> None:
        position = round(self.x.position(x) * 10)
        self.lines.append(Line(f"{position},0 {position},1000", "guide", tip))

    def dot(self, x: float, y: float, style: str, tip: str = "") -> None:
        self.dots.append(Dot(self.x.position(x), round(100 - self.y.position(y), 1), style, tip))
