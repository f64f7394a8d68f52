"""Numbers such as -999, which some files write for a missing value."""

import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from orchestrator.data.io.arrays import Floats

_MARKER = re.compile(
    r"-?9[9.]*9|-9|-1|-[1-9]00+|-999\.25|-?(7777+|8888+)|-3276[78]|32767|65535|-?214748364[78]"
    r"|-?1e\+[23]\d"
)


@dataclass(frozen=True)
class Markers:
    """A column's least and greatest values, if they look like markers, and the others' range."""

    counts: Counter[float] = field(default_factory=Counter)
    low: float = np.inf
    high: float = -np.inf

    @classmethod
    def of(cls, values: Floats, low: float, high: float) -> "Markers":
        """`values` are finite, and lie from `low` to `high`."""
        ends = {float(end) for end in (low, high) if _MARKER.fullmatch(_shown(end))}
        if not ends:
            return cls(low=low, high=high)
        rest = values[~np.isin(values, list(ends))]
        counts = Counter({end: int((values == end).sum()) for end in ends})
        return cls(counts, rest.min(initial=np.inf), rest.max(initial=-np.inf))

    def merge(self, other: "Markers") -> "Markers":
        low, high = min(self.low, other.low), max(self.high, other.high)
        return Markers(self.counts + other.counts, low, high)

    def notes(self, name: str) -> list[str]:
        return [
            f"{name!r}: {_shown(value)} looks like a marker for a missing value. It stands in "
            f"{count:,} row(s), and the other values lie from {self.low:g} to {self.high:g}. "
            f"If it is one, set data.missing to [{_shown(value)}, NA]."
            for value, count in sorted(self.counts.items())
            if self._stands_apart(value, count)
        ]

    def _stands_apart(self, value: float, count: int) -> bool:
        if not self.low < self.high:
            return False
        if value == -1:
            return count > 2 and self.low >= 0 and self.high > 20
        gap = max(self.low - value, value - self.high)
        far = gap > (self.high - self.low) / (4 if count > 2 else 1)
        return far or (value < 0 <= self.low and (count > 1 or value < -9))


def _shown(value: float) -> str:
    """In seven digits, unless it is whole, so that float32 and float64 agree."""
    return f"{value:.0f}" if abs(value) < 1e12 and value % 1 == 0 else f"{value:.7g}"
