"""A chart as the places of its lines and dots, for the template to draw."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.report.axes import Axis

Pair = tuple[float, float]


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

    def line(self, pairs: Sequence[Pair], style: str, tip: str = "", most: int = 400) -> None:
        """Through about `most` of the points, the last among them."""
        if len(pairs) > 1:
            self.lines.append(Line(self._points(pairs, most), style, tip))

    def band(self, ranges: Sequence[tuple[float, float, float]], style: str, tip: str) -> None:
        """Fill between the low and the high end at each x. At a single x it is a bar."""
        lower = self._points([(x, low) for x, low, _ in ranges])
        upper = self._points([(x, high) for x, _, high in reversed(ranges)])
        self.bands.append(Line(f"{lower} {upper}", style, tip))

    def _points(self, pairs: Sequence[Pair], most: int = 400) -> str:
        kept = [*pairs[: -1 : math.ceil(len(pairs) / most)], pairs[-1]]
        places = ((self.x.place(x), 100 - self.y.place(y)) for x, y in kept)
        return " ".join(f"{x * 10:.0f},{y * 10:.0f}" for x, y in places)

    def upright(self, x: float, tip: str) -> None:
        place = round(self.x.place(x) * 10)
        self.lines.append(Line(f"{place},0 {place},1000", "guide", tip))

    def dot(self, x: float, y: float, style: str, tip: str = "") -> None:
        self.dots.append(Dot(self.x.place(x), round(100 - self.y.place(y), 1), style, tip))
