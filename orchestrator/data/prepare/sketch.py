"""A bottom-k sketch: sums and minima for a random sample of keys, in bounded memory."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from orchestrator.data.io.blocks import Array

MAX_KEYS = 1 << 18
_ALL = 2**64 - 1


@dataclass(frozen=True)
class Sketch:
    """Keeps the lowest `MAX_KEYS` keys. They are hashes, so those are a random sample.

    The figures of a key that is kept are exact, and do not depend on how the rows were cut up.
    """

    keys: Array
    """They are sorted and distinct."""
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
    ) -> "Sketch":
        """Aggregate arrays that have a value for each row by the rows' `keys`."""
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

    def merge(self, other: "Sketch") -> "Sketch":
        highest = min(self.highest, other.highest)
        first, second = self.up_to(highest), other.up_to(highest)
        return Sketch(
            np.append(first.keys, second.keys),
            {name: np.append(first.sums[name], second.sums[name]) for name in self.sums},
            {name: np.append(first.minima[name], second.minima[name]) for name in self.minima},
            highest,
        )._reduced()

    def up_to(self, highest: int) -> "Sketch":
        stop = np.searchsorted(self.keys, np.uint64(highest), "right")
        return Sketch(
            self.keys[:stop],
            {name: values[:stop] for name, values in self.sums.items()},
            {name: values[:stop] for name, values in self.minima.items()},
            min(highest, self.highest),
        )

    def rows_in(self, other: "Sketch") -> tuple[Array, Array]:
        """Return the rows of each key here and in `other`, for the keys that both could keep."""
        own = self.up_to(other.highest)
        _, here, there = np.intersect1d(
            own.keys, other.keys, assume_unique=True, return_indices=True
        )
        in_other = np.zeros_like(own.rows)
        in_other[here] = other.rows[there]
        return own.rows, in_other

    def _reduced(self) -> "Sketch":
        """Sort the keys, combine those that are equal, and keep the lowest."""
        if not len(self.keys):
            return self
        order = np.argsort(self.keys, kind="stable")
        keys = self.keys[order]
        starts = np.flatnonzero(np.append(True, keys[1:] != keys[:-1]))
        reduced = Sketch(
            keys[starts],
            {name: np.add.reduceat(values[order], starts) for name, values in self.sums.items()},
            {name: np.fmin.reduceat(values[order], starts) for name, values in self.minima.items()},
            self.highest,
        )
        if len(starts) > MAX_KEYS:
            return reduced.up_to(int(reduced.keys[MAX_KEYS - 1]))
        return reduced
