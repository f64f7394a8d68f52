"""Summaries of bounded size that can be merged."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from orchestrator.data.columns.numerals import LARGEST
from orchestrator.data.io.arrays import Floats

MAX_DISTINCT = 10_000
"""The limit on classes, and on the values of a column of categories."""
MAX_DISTINCT_FRACTIONS = 100


@dataclass(frozen=True)
class Moments:
    """Summarizes the finite values. For lists, each field has one number for each position."""

    count: Any = 0
    mean: Any = 0.0
    squares: Any = 0.0
    """The sum of squared distances from the mean."""
    low: Any = np.inf
    high: Any = -np.inf
    gaps: Any = 0
    """How many values were left out."""

    @classmethod
    def of(cls, values: Floats, largest: Any = LARGEST) -> "Moments":
        """Summarize the values over their first axis."""
        if len(values) == 0:
            return cls()
        low, high = values.min(0), values.max(0)
        if np.all(low >= -largest) and np.all(high <= largest):
            mean = values.mean(0)
            centred = values - mean
            return cls(len(values), mean, np.einsum("i...,i...->...", centred, centred), low, high)
        good = np.abs(values) <= largest
        count = good.sum(0)
        mean = values.sum(0, where=good) / np.maximum(count, 1)
        squares = (np.where(good, values - mean, 0) ** 2).sum(0)
        low = values.min(0, initial=np.inf, where=good)
        high = values.max(0, initial=-np.inf, where=good)
        return cls(count, mean, squares, low, high, len(values) - count)

    def merge(self, other: "Moments") -> "Moments":
        """Merge by Chan's formula, which keeps its precision where the mean dwarfs the spread."""
        count = self.count + other.count
        share, gap = other.count / np.maximum(count, 1), other.mean - self.mean
        return Moments(
            count,
            self.mean + gap * share,
            self.squares + other.squares + gap**2 * self.count * share,
            np.minimum(self.low, other.low),
            np.maximum(self.high, other.high),
            self.gaps + other.gaps,
        )

    @property
    def deviation(self) -> Any:
        """The standard deviation. It is exactly 0 if the values are equal, or there are none."""
        return np.where(self.high > self.low, np.sqrt(self.squares / np.maximum(self.count, 1)), 0)

    @property
    def scale(self) -> Any:
        """The deviation, or 1 for values that are alike, which scaling then turns into 0."""
        return np.where(self.deviation > 1e-12 * np.abs(self.mean), self.deviation, 1.0)


@dataclass(frozen=True)
class ValueCounts:
    """How often each number occurs, in arrays: a Counter is too slow for wide tables."""

    values: Floats = field(default_factory=lambda: np.empty(0))
    counts: Floats = field(default_factory=lambda: np.empty(0))

    @classmethod
    def of(cls, values: Floats, whole: bool) -> "ValueCounts | None":
        """Count finite values. Return None if there are too many distinct ones."""
        limit = _most_distinct(whole)
        if whole and len(values) and np.ptp(values) < limit:
            low = values.min()
            counts = np.bincount((values - low).astype(np.intp))
            occurring = np.flatnonzero(counts)
            return cls(occurring + low, counts[occurring].astype(float))
        # The first values may show that there are too many, which saves sorting all of them.
        if len(values) > 4 * limit and len(np.unique(values[: 2 * limit])) > limit:
            return None
        distinct, counts = np.unique(values, return_counts=True)
        return cls(distinct, counts.astype(float)) if len(distinct) <= limit else None


def _most_distinct(whole: bool) -> int:
    return MAX_DISTINCT if whole else MAX_DISTINCT_FRACTIONS


def add_value_counts(
    one: ValueCounts | None, other: ValueCounts | None, whole: bool
) -> ValueCounts | None:
    """Add two counts of numbers. None stands for too many distinct values."""
    if one is None or other is None:
        return None
    if np.array_equal(one.values, other.values):
        return ValueCounts(one.values, one.counts + other.counts)
    distinct, places = np.unique(np.append(one.values, other.values), return_inverse=True)
    if len(distinct) > _most_distinct(whole):
        return None
    counts = np.bincount(places, np.append(one.counts, other.counts))
    return ValueCounts(distinct, counts.astype(float))


def add_counts(one: Counter[str] | None, other: Counter[str] | None) -> Counter[str] | None:
    """Add two counts of texts. None stands for too many distinct values."""
    if one is None or other is None:
        return None
    total = one + other
    return total if len(total) <= MAX_DISTINCT else None
