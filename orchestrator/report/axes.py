"""Scales and their ticks. A place on an axis is a percentage of its length."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

_MARGIN = 0.04
_LOG_RATIO = 20
_LARGEST = 1e300


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    """Both after the logarithm, if the axis has one."""
    log: bool
    marks: Sequence[tuple[float, str]]

    @classmethod
    def over(
        cls, title: str, values: Iterable[float], *, log: bool = False, whole: bool = False
    ) -> Self:
        """Spanning the values, with round ticks; if `whole`, at whole numbers only."""
        scaled = [_scaled(value, log) for value in values] or [0.0]
        low, high = min(scaled), max(scaled)
        span = high - low
        margin = span * _MARGIN if span > abs(high) * 1e-9 + 1e-30 else abs(high) * 0.1 or 0.5
        low, high = low - margin, high + margin
        marks = _log_ticks(low, high) if log else _even_ticks(low, high, whole)
        return cls(title, low, high, log, [(mark, _label(mark)) for mark in marks])

    @classmethod
    def of_scores(cls, title: str, values: Iterable[float], mode: str) -> Self:
        """Logarithmic for a loss that spans decades. A few wild scores do not set the scale."""
        ordered = sorted(values, reverse=mode == "max")
        if not ordered:
            return cls.over(title, ordered)
        best, usual = ordered[0], ordered[(len(ordered) - 1) * 9 // 10]
        log = mode == "min" and best > 0 and ordered[-1] > best * _LOG_RATIO
        origin = _scaled(best, log)
        reach = 4 * abs(_scaled(usual, log) - origin)
        if reach and len(ordered) >= 10:
            ordered = [value for value in ordered if abs(_scaled(value, log) - origin) <= reach]
        return cls.over(title, ordered, log=log and ordered[-1] > best * _LOG_RATIO)

    @classmethod
    def of_names(cls, title: str, names: Sequence[str]) -> Self:
        """Name i lies at the value i."""
        return cls(title, -0.5, len(names) - 0.5, False, list(enumerate(names)))

    def place(self, value: float) -> float:
        """What lies off the scale is put at its end."""
        share = (_scaled(value, self.log) - self.low) / (self.high - self.low)
        return round(100 * min(1.0, max(0.0, share)), 1)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        return [(self.place(value), label) for value, label in self.marks]


def _scaled(value: float, log: bool) -> float:
    value = min(_LARGEST, max(-_LARGEST, value))
    return math.log10(max(value, 1 / _LARGEST)) if log else value


def _even_ticks(low: float, high: float, whole: bool) -> list[float]:
    rough = max((high - low) / 6, 1.0 if whole else 0.0)
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    return [index * step for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    if high - low < 1:
        return _even_ticks(10**low, 10**high, whole=False)
    factors = (1, 3) if high - low < 2.6 else (1,)
    first, last = max(-300, math.floor(low)), min(300, math.ceil(high))
    powers = range(first, last + 1, math.ceil((high - low) / 6))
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
