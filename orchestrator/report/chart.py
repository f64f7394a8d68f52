"""A chart as the places of its lines and dots, for the template to draw."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from orchestrator.report.axes import Axis

Pair = tuple[float, float]


class Line(NamedTuple):
    points: str
    """In thousandths of the plot's width and height."""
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

    def line(self, pairs: Sequence[Pair], style: str, tip: str = "", most: int = 400) -> None:
        """Through about `most` of the points, the last among them."""
        if len(pairs) > 1:
            kept = [*pairs[: -1 : math.ceil(len(pairs) / most)], pairs[-1]]
            places = ((self.x.place(x), 100 - self.y.place(y)) for x, y in kept)
            points = " ".join(f"{x * 10:.0f},{y * 10:.0f}" for x, y in places)
            self.lines.append(Line(points, style, tip))

    def upright(self, x: float, tip: str) -> None:
        place = round(self.x.place(x) * 10)
        self.lines.append(Line(f"{place},0 {place},1000", "guide", tip))

    def dot(self, x: float, y: float, style: str, tip: str = "") -> None:
        self.dots.append(Dot(self.x.place(x), round(100 - self.y.place(y), 1), style, tip))
