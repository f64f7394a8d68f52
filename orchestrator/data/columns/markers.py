"""Numbers such as -999, which some files write for a missing value."""

import itertools
import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from orchestrator.data.io.arrays import Floats

_MARKER = re.compile(
    r"-?9[9.]*9|-9|-1|-[1-9]00+|-999\.25|-?(7777+|8888+)|-3276[78]|32767|65535|-?214748364[78]"
    r"|-?1e\+[23]\d"
)
_MOST_AT_ONE_END = 3
_FAR_BITS = 20
"""Numbers that are a million times all others are no measurements of the same thing."""


@dataclass(frozen=True)
class Markers:
    """A column's least and greatest values, if they look like markers, and the other values."""

    counts: Counter[float] = field(default_factory=Counter)
    low: float = np.inf
    high: float = -np.inf
    others: int = 0
    total: float = 0.0
    """The sum of the other values."""
    endings: Counter[str] = field(default_factory=Counter)
    """The last digits of some of the others."""

    @classmethod
    def of(cls, values: Floats, low: float, high: float) -> "Markers":
        """Find the markers at either end of finite values that lie from `low` to `high`."""
        counts: Counter[float] = Counter()
        for _ in range(_MOST_AT_ONE_END):
            ends = {end for end in (low, high) if _MARKER.fullmatch(_shown(end))}
            if not ends:
                break
            counts.update({end: int((values == end).sum()) for end in ends})
            values = values[~np.isin(values, list(ends))]
            low, high = float(values.min(initial=np.inf)), float(values.max(initial=-np.inf))
        endings = Counter(_shown(value)[-1] for value in values[:20].tolist() if value)
        return cls(counts, low, high, len(values), float(values.sum()), endings)

    def merge(self, other: "Markers") -> "Markers":
        return Markers(
            self.counts + other.counts,
            min(self.low, other.low),
            max(self.high, other.high),
            self.others + other.others,
            self.total + other.total,
            self.endings + other.endings,
        )

    def likely(self) -> list[float]:
        """Return the values that are hardly measurements, and would distort the column's scale."""
        return [value for value in sorted(self.counts) if self._is_likely(value)]

    def possible(self) -> list[float]:
        """Return the likely markers, and the values that may as well be true extremes."""
        return [value for value in sorted(self.counts) if self._stands_apart(value)]

    def describe(self, value: float) -> str:
        low, high = self._range(value)
        return (
            f"{_shown(value)} looks like a marker for a missing value. It stands in "
            f"{self.counts[value]:,} row(s), and the other values lie from {low:g} to {high:g}."
        )

    def _range(self, value: float) -> tuple[float, float]:
        """Return the range of the other values. Beside a larger marker, -1 and -9 are ordinary."""
        small = [other for other in self.counts if abs(other) < 10 < abs(value)]
        return min([self.low, *small]), max([self.high, *small])

    def _stands_apart(self, value: float) -> bool:
        low, high = self._range(value)
        count = self.counts[value]
        if not low < high:
            return False
        if value == -1:
            return count > 2 and low >= 0 and high > 20
        distance = max(low - value, value - high)
        far_enough = (high - low) / 4 if count > 2 else high - low
        is_the_only_negative = value < 0 <= low
        return distance > far_enough or (is_the_only_negative and (count > 1 or value < -9))

    def _is_likely(self, value: float) -> bool:
        if value == -1 or not self._stands_apart(value):
            return False
        low, high = self._range(value)
        count = self.counts[value]
        gap = max(low - value, value - high) / (high - low)  # In units of the others' range.
        if value <= -999 and value % 100:
            return True
        if 2 * self.endings[_shown(value)[-1]] > self.endings.total():
            return False  # One of many round numbers, or of many prices that end in 9.
        if value <= -99 and low >= 0 and count > 2:
            return True
        if value < 0:
            return gap > (1 if count > 2 else 10)
        # In most rows 999 says "never", and long tails are capped at 99999.
        if count > self.others and value < 9999:
            return False
        has_long_tail = self.total / max(self.others, 1) - low < (high - low) / 6
        if has_long_tail:
            return gap > 100
        if value < 999:
            return gap > 8 and 1 < count < self.others / 4
        return gap > (3 if count > 2 else 10)


@dataclass(frozen=True)
class Magnitudes:
    """How many of a column's numbers have each binary exponent. 0 has none."""

    counts: Counter[int] = field(default_factory=Counter)

    @classmethod
    def of(cls, values: Floats) -> "Magnitudes":
        # Whatever is tiny counts as one size, since small values distort no scale.
        _, exponents = np.frexp(values[values != 0])
        counts = np.bincount(exponents.clip(min=-_FAR_BITS) + _FAR_BITS)
        return cls(Counter({int(n) - _FAR_BITS: int(counts[n]) for n in np.flatnonzero(counts)}))

    def merge(self, other: "Magnitudes") -> "Magnitudes":
        return Magnitudes(self.counts + other.counts)

    @property
    def typical(self) -> float:
        """An estimate of the geometric mean of the absolute values."""
        total = sum(exponent * count for exponent, count in self.counts.items())
        return float(2.0 ** (total / max(self.counts.total(), 1)))

    @property
    def isolated(self) -> int:
        """How many numbers lie far above all the others, if they are few."""
        for lower, higher in itertools.pairwise(sorted(self.counts)):
            above = sum(count for exponent, count in self.counts.items() if exponent >= higher)
            if higher - max(lower, 0) > _FAR_BITS and 10 * above <= self.counts.total():
                return above
        return 0


def listed(values: list[float]) -> str:
    """Spell values as a list for `data.missing`, together with NA."""
    return f"[{', '.join(map(_shown, values))}, NA]"


def _shown(value: float) -> str:
    """Spell a number. A fraction gets seven digits, so that float32 and float64 agree."""
    return f"{value:.0f}" if abs(value) < 1e12 and value % 1 == 0 else f"{value:.7g}"
