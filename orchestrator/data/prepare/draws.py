"""Seeded draws of the held-out rows and of folds, which each part of the data can make alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from orchestrator.data.io.blocks import Array

TRAIN = -1
"""Marks a training row in a draw's result, where the held-out splits count from 0."""

Groups = Mapping[int, tuple[str, int]]
"""Maps the hash of each group to its stratum and its number of rows."""


def mix(values: Array) -> Array:
    """A bijection of uint64 whose results look random: the last step of SplitMix64."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ (values >> 31))


def salt(seed: int) -> np.uint64:
    return np.uint64(mix(np.array([(seed + 0x9E3779B97F4A7C15) % 2**64], np.uint64))[0])


def permute(ranks: Array, sizes: Array, keys: Array) -> Array:
    """Find where each rank lands in a random permutation of range(size), without building it.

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
    """Count the rows that each stratum gives to each split, as [strata, fractions].

    This is the method of largest remainders, except that each stratum keeps at least one row.
    """
    quotas = np.zeros((len(sizes), len(fractions)), np.int64)
    for column, fraction in enumerate(fractions):
        spare = sizes - 1 - quotas.sum(1)
        ideal = sizes * fraction
        quota = np.minimum(np.floor(ideal).astype(np.int64), spare)
        missing = max(1, round(int(sizes.sum()) * fraction)) - int(quota.sum())
        by_remainder = np.argsort(quota - ideal, kind="stable")
        has_spare_row = quota[by_remainder] < spare[by_remainder]
        quota[by_remainder[has_spare_row][:missing]] += 1
        quotas[:, column] = quota
    return quotas


@dataclass(frozen=True)
class RowDraw:
    """Holds out an exact number of rows of each stratum."""

    strata: Mapping[str, int]
    sizes: Array
    limits: Array
    """The running sum of each stratum's quotas, as [strata, held-out splits]."""
    seed: int

    @classmethod
    def plan(cls, counts: Mapping[str, int], fractions: Sequence[float], seed: int) -> "RowDraw":
        names = sorted(counts)
        sizes = np.array([counts[name] for name in names])
        strata = {name: index for index, name in enumerate(names)}
        return cls(strata, sizes, apportion(sizes, fractions).cumsum(1), seed)

    def draw(self, strata: Array, seen: Array) -> Array:
        """Return each row's split. `seen` counts each stratum's earlier rows, and is updated."""
        return _split_of(self.shuffled(strata, seen), self.limits[strata])

    def shuffled(self, strata: Array, seen: Array) -> Array:
        """Return each row's place in a random order of its stratum."""
        counts = np.bincount(strata, minlength=len(seen))
        by_stratum = np.argsort(strata, kind="stable")
        ranks = np.empty(len(strata), np.int64)
        starts = counts.cumsum() - counts
        ranks[by_stratum] = np.arange(len(strata)) + np.repeat(seen - starts, counts)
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
    """The groups that chance must leave for training."""

    @classmethod
    def plan(cls, groups: Groups | None, fractions: Sequence[float], seed: int) -> "GroupDraw":
        if groups is None:
            return cls(fractions, seed, None)
        left = _shuffled_strata(np.fromiter(groups, np.uint64, len(groups)), groups, seed)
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


class Fold(NamedTuple):
    """One fold of a cross-validation. Its `number` counts from 0."""

    number: int
    of: int

    def rolling_span(self, end: int) -> tuple[int, int]:
        """Return which of a series' first `end` rows it validates. It trains on all before."""
        size = end // (self.of + 1)
        start = end - (self.of - self.number) * size
        return start, start + size


@dataclass(frozen=True)
class RowFold:
    """Deals the rows that `others` leaves to the folds, in its shuffled order of each stratum.

    The splits of `others` come first, and then the fold. A stratum's only row stays in training.
    """

    others: RowDraw
    fold: Fold

    @property
    def strata(self) -> Mapping[str, int]:
        return self.others.strata

    def draw(self, strata: Array, seen: Array) -> Array:
        places = self.others.shuffled(strata, seen)
        limits = self.others.limits
        taken = limits.max(1, initial=0)
        left = self.others.sizes - taken
        dealt = np.where(left > 1, left, 0)
        # A stratum begins where the last has ended, so that the folds differ by one row at most.
        dealt_before = dealt.cumsum() - dealt
        folds = (places - taken[strata] + dealt_before[strata]) % self.fold.of
        in_this_fold = (folds == self.fold.number) & (dealt[strata] > 0)
        splits = (places[:, None] >= limits[strata]).sum(1)
        in_other_split = splits < limits.shape[1]
        return np.where(in_other_split | in_this_fold, splits, TRAIN)


@dataclass(frozen=True)
class GroupFold:
    """Draws a fold from so many groups that chance gives the right sizes."""

    others: GroupDraw
    fold: Fold

    def draw(self, hashes: Array) -> Array:
        splits = self.others.draw(hashes)
        folds = mix(hashes ^ salt(self.others.seed + 1)) % np.uint64(self.fold.of)
        in_this_fold = (splits == TRAIN) & (folds == self.fold.number) & ~self.others.keeps(hashes)
        return np.where(in_this_fold, len(self.others.fractions), splits)


def group_fold(groups: Groups | None, others: GroupDraw, fold: Fold) -> GroupDraw | GroupFold:
    """Give each group, the largest first, to the fold with the fewest rows of its stratum."""
    if groups is None or others.chosen is None:
        return GroupFold(others, fold)
    hashes = np.fromiter(groups, np.uint64, len(groups))
    strata = _shuffled_strata(hashes[others.draw(hashes) == TRAIN], groups, others.seed)
    sizes = {group: rows for group, (_, rows) in groups.items()}
    total_rows = [0] * fold.of
    in_this_fold = []
    for name in sorted(strata):
        if len(strata[name]) == 1:  # A stratum's only group stays in training.
            continue
        stratum_rows = [0] * fold.of
        for group in sorted(strata[name], key=sizes.__getitem__, reverse=True):
            _, _, emptiest = min(zip(stratum_rows, total_rows, range(fold.of), strict=True))
            stratum_rows[emptiest] += sizes[group]
            total_rows[emptiest] += sizes[group]
            if emptiest == fold.number:
                in_this_fold.append(group)
    chosen = [*others.chosen, np.array(in_this_fold, np.uint64)]
    return GroupDraw([*others.fractions, 1 / fold.of], others.seed, chosen)


def _shuffled_strata(hashes: Array, groups: Groups, seed: int) -> dict[str, list[int]]:
    """Sort the groups that have these hashes into their strata, in a random order."""
    strata: dict[str, list[int]] = {}
    for group in hashes[np.argsort(mix(hashes ^ salt(seed)))].tolist():
        stratum, _ = groups[group]
        strata.setdefault(stratum, []).append(group)
    return strata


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
    if not picked and len(largest) > 1:  # No split should stay empty.
        picked.append(largest.pop())
    return picked


def _split_of(values: Array, limits: Array) -> Array:
    passed = (values[:, None] >= limits).sum(1)
    return np.where(passed < limits.shape[-1], passed, TRAIN)
