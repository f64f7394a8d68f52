"""Seeded draws of the held-out rows, which any part of the data can make on its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from orchestrator.data.io.blocks import Array

TRAIN = -1
"""In a draw's result. The held-out splits count from 0."""


def mix(values: Array) -> Array:
    """A bijection of uint64 whose results look random: the last step of SplitMix64."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ (values >> 31))


def salt(seed: int) -> np.uint64:
    return np.uint64(mix(np.array([(seed + 0x9E3779B97F4A7C15) % 2**64], np.uint64))[0])


def permute(ranks: Array, sizes: Array, keys: Array) -> Array:
    """Where each rank lands in a random permutation of range(size), without building that.

    A Feistel network permutes the next even power of two. Applying it again until the result is
    below `size` leaves a permutation of the smaller range.
    """
    half = np.ceil(np.log2(np.maximum(sizes, 4)) / 2).astype(np.uint64)
    values, limits = ranks.astype(np.uint64), sizes.astype(np.uint64)
    open_rows = np.arange(len(ranks))
    while len(open_rows):
        bits, key = half[open_rows], keys[open_rows]
        low = (np.uint64(1) << bits) - np.uint64(1)
        left, right = values[open_rows] >> bits, values[open_rows] & low
        for turn in range(6):
            left, right = right, left ^ (mix(key + right + np.uint64(turn << 48)) & low)
        values[open_rows] = (left << bits) | right
        open_rows = open_rows[values[open_rows] >= limits[open_rows]]
    return values.astype(np.int64)


def apportion(sizes: Array, fractions: Sequence[float]) -> Array:
    """[strata, fractions]: the rows that each stratum gives up. Each keeps at least one."""
    quotas = np.zeros((len(sizes), len(fractions)), np.int64)
    for column, fraction in enumerate(fractions):
        spare = sizes - 1 - quotas.sum(1)
        ideal = sizes * fraction
        quota = np.minimum(np.floor(ideal).astype(np.int64), spare)
        missing = max(1, round(int(sizes.sum()) * fraction)) - int(quota.sum())
        neediest = np.argsort(quota - ideal, kind="stable")
        quota[neediest[(quota < spare)[neediest]][:missing]] += 1
        quotas[:, column] = quota
    return quotas


@dataclass(frozen=True)
class RowDraw:
    """Holds out an exact number of rows of each stratum."""

    strata: Mapping[str, int]
    sizes: Array
    limits: Array
    """[strata, held-out splits]: the running sum of the quotas."""
    seed: int

    @classmethod
    def plan(cls, counts: Mapping[str, int], fractions: Sequence[float], seed: int) -> "RowDraw":
        names = sorted(counts)
        sizes = np.array([counts[name] for name in names])
        strata = {name: index for index, name in enumerate(names)}
        return cls(strata, sizes, apportion(sizes, fractions).cumsum(1), seed)

    def draw(self, strata: Array, seen: Array) -> Array:
        """The split of each row. `seen` counts each stratum's earlier rows, and is moved on."""
        return _split_of(self.shuffled(strata, seen), self.limits[strata])

    def shuffled(self, strata: Array, seen: Array) -> Array:
        """Each row's place in a random order of its stratum."""
        counts = np.bincount(strata, minlength=len(seen))
        by_stratum = np.argsort(strata, kind="stable")
        ranks = np.empty(len(strata), np.int64)
        ranks[by_stratum] = np.arange(len(strata)) + np.repeat(
            seen - counts.cumsum() + counts, counts
        )
        seen += counts
        keys = mix(strata.astype(np.uint64) + salt(self.seed))
        return permute(ranks, self.sizes[strata], keys)


@dataclass(frozen=True)
class GroupDraw:
    """Holds out whole groups, which it knows by their hashes."""

    fractions: Sequence[float]
    seed: int
    chosen: Sequence[Array] | None
    """The groups of each held-out split. None for so many that chance gives the right sizes."""
    kept: Sequence[int] = ()
    """Those that chance must leave for training."""

    @classmethod
    def plan(
        cls, groups: Mapping[int, tuple[str, int]] | None, fractions: Sequence[float], seed: int
    ) -> "GroupDraw":
        """`groups` has each group's stratum and rows."""
        if groups is None:
            return cls(fractions, seed, None)
        hashes = np.fromiter(groups, np.uint64, len(groups))
        left: dict[str, list[int]] = {}
        for group in hashes[np.argsort(mix(hashes ^ salt(seed)))].tolist():
            left.setdefault(groups[group][0], []).append(group)
        rows = {group: count for group, (_, count) in groups.items()}
        strata = [(members, sum(rows[group] for group in members)) for members in left.values()]
        chosen = [np.array(_pick(strata, rows, fraction), np.uint64) for fraction in fractions]
        return cls(fractions, seed, chosen)

    def draw(self, hashes: Array) -> Array:
        if self.chosen is None:
            splits = _split_of(mix(hashes ^ salt(self.seed)) / 2.0**64, np.cumsum(self.fractions))
            return np.where(self.keeps(hashes), TRAIN, splits)
        splits = np.full(len(hashes), TRAIN)
        for index, groups in enumerate(self.chosen):
            splits[np.isin(hashes, groups)] = index
        return splits

    def keeps(self, hashes: Array) -> Array:
        return np.isin(hashes, np.array(self.kept, np.uint64))


def _pick(
    strata: Sequence[tuple[list[int], int]], rows: Mapping[int, int], fraction: float
) -> list[int]:
    """Take groups out of the strata wherever that brings the split nearer to its size."""
    picked, owed = [], 0.0
    for members, total in strata:
        owed += total * fraction
        kept: list[int] = []
        for index, group in enumerate(members):
            is_last = not kept and index == len(members) - 1
            if rows[group] < 2 * owed and not is_last:
                picked.append(group)
                owed -= rows[group]
            else:
                kept.append(group)
        members[:] = kept
    largest = max((members for members, _ in strata), key=len)
    return picked or ([largest.pop()] if len(largest) > 1 else [])


def _split_of(values: Array, limits: Array) -> Array:
    passed = (values[:, None] >= limits).sum(1)
    return np.where(passed < limits.shape[-1], passed, TRAIN)
