"""Sums and minima by key, in bounded memory."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from orchestrator.data.io.blocks import Array

MAX_KEYS = 1 << 18
_ALL = 2**64 - 1


@dataclass(frozen=True)
class Tally:
    """Keeps the lowest `MAX_KEYS` keys. They are hashes, so those are a random sample.

    The figures of a key that is kept are exact, and do not depend on how the rows were cut up.
    """

    keys: Array
    """Sorted, and distinct."""
    sums: Mapping[str, Array]
    """`rows` is always among them."""
    minima: Mapping[str, Array]
    highest: int = _ALL
    """The keys above this one were dropped."""

    @classmethod
    def of(
        cls,
        keys: Array,
        sums: Mapping[str, Array] | None = None,
        minima: Mapping[str, Array] | None = None,
    ) -> "Tally":
        """From a key for each row, and the row's values."""
        counted = {"rows": np.ones(len(keys), np.int64), **(sums or {})}
        return cls(keys, counted, minima or {})._reduced()

    @property
    def rows(self) -> Array:
        return self.sums["rows"]

    @property
    def is_complete(self) -> bool:
        return self.highest == _ALL

    @property
    def sampled_share(self) -> float:
        return self.highest / _ALL

    @property
    def repeated_share(self) -> float:
        """The share of the rows whose key another row has too."""
        return float(self.rows[self.rows > 1].sum() / max(1, self.rows.sum()))

    def merge(self, other: "Tally") -> "Tally":
        highest = min(self.highest, other.highest)
        first, second = self.up_to(highest), other.up_to(highest)
        return Tally(
            np.append(first.keys, second.keys),
            {name: np.append(first.sums[name], second.sums[name]) for name in self.sums},
            {name: np.append(first.minima[name], second.minima[name]) for name in self.minima},
            highest,
        )._reduced()

    def up_to(self, highest: int) -> "Tally":
        stop = np.searchsorted(self.keys, np.uint64(highest), "right")
        return Tally(
            self.keys[:stop],
            {name: values[:stop] for name, values in self.sums.items()},
            {name: values[:stop] for name, values in self.minima.items()},
            min(highest, self.highest),
        )

    def rows_in(self, other: "Tally") -> tuple[Array, Array]:
        """For the keys that both could have kept: the rows of each here, and in `other`."""
        own = self.up_to(other.highest)
        _, here, there = np.intersect1d(own.keys, other.keys, True, return_indices=True)
        in_other = np.zeros_like(own.rows)
        in_other[here] = other.rows[there]
        return own.rows, in_other

    def _reduced(self) -> "Tally":
        if not len(self.keys):
            return self
        order = np.argsort(self.keys, kind="stable")
        keys = self.keys[order]
        starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
        reduced = Tally(
            keys[starts],
            {name: np.add.reduceat(values[order], starts) for name, values in self.sums.items()},
            {name: np.fmin.reduceat(values[order], starts) for name, values in self.minima.items()},
            self.highest,
        )
        if len(starts) > MAX_KEYS:
            return reduced.up_to(int(reduced.keys[MAX_KEYS - 1]))
        return reduced
