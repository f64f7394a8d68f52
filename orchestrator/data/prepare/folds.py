"""One fold of a cross-validation, as a draw of the held-out rows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from orchestrator.data.io.blocks import Array
from orchestrator.data.prepare.draws import TRAIN, GroupDraw, RowDraw, mix, salt


class Fold(NamedTuple):
    number: int
    """From 0."""
    of: int


@dataclass(frozen=True)
class RowFold:
    """Deals out the rows that `others` leaves, in its shuffled order of each stratum.

    The splits of `others` come first, and then the fold. A stratum's only row stays in training.
    """

    others: RowDraw
    fold: Fold

    @property
    def strata(self) -> Mapping[str, int]:
        return self.others.strata

    def draw(self, strata: Array, seen: Array) -> Array:
        places, limits = self.others.shuffled(strata, seen), self.others.limits
        taken = limits.max(1, initial=0)
        left = self.others.sizes - taken
        dealt = np.where(left > 1, left, 0)
        # A stratum begins where the last has ended, so that the folds differ by one row at most.
        turns = (places - taken[strata] + (dealt.cumsum() - dealt)[strata]) % self.fold.of
        is_own = (turns == self.fold.number) & (dealt[strata] > 0)
        passed = (places[:, None] >= limits[strata]).sum(1)
        return np.where((passed < limits.shape[1]) | is_own, passed, TRAIN)


def group_fold(
    groups: Mapping[int, tuple[str, int]] | None, others: GroupDraw, fold: Fold
) -> "GroupDraw | GroupFold":
    """Each group, the largest first, goes to the fold with the fewest rows of its stratum."""
    fractions, seed = others.fractions, others.seed
    if groups is None or others.chosen is None:
        return GroupFold(others, fold)
    hashes = np.fromiter(groups, np.uint64, len(groups))
    hashes = hashes[others.draw(hashes) == TRAIN]
    strata: dict[str, list[int]] = {}
    for group in hashes[np.argsort(mix(hashes ^ salt(seed)))].tolist():
        strata.setdefault(groups[group][0], []).append(group)
    totals, own = [0] * fold.of, []
    for members in (strata[name] for name in sorted(strata) if len(strata[name]) > 1):
        rows = [0] * fold.of
        for group in sorted(members, key=lambda group: -groups[group][1]):
            *_, number = min(zip(rows, totals, range(fold.of), strict=True))
            rows[number] += groups[group][1]
            totals[number] += groups[group][1]
            own += [group] * (number == fold.number)
    return GroupDraw([*fractions, 1 / fold.of], seed, [*others.chosen, np.array(own, np.uint64)])


@dataclass(frozen=True)
class GroupFold:
    """For so many groups that chance gives the right sizes."""

    others: GroupDraw
    fold: Fold

    def draw(self, hashes: Array) -> Array:
        splits = self.others.draw(hashes)
        turns = mix(hashes ^ salt(self.others.seed + 1)) % np.uint64(self.fold.of)
        is_own = (splits == TRAIN) & (turns == self.fold.number) & ~self.others.keeps(hashes)
        return np.where(is_own, len(self.others.fractions), splits)


def rolling(end: int, fold: Fold) -> tuple[int, int]:
    """Of a series' first `end` rows, those that the fold validates. It trains on all before."""
    size = end // (fold.of + 1)
    start = end - (fold.of - fold.number) * size
    return start, start + size
