"""Which split each row belongs to. The answer does not depend on how the data is cut in parts."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.config.data import DataConfig, RowRange
from orchestrator.data.columns.keys import looser_key
from orchestrator.data.io import arrays
from orchestrator.data.io.blocks import Array
from orchestrator.data.kinds.base import Kind
from orchestrator.data.prepare.chronology import TimeDraw
from orchestrator.data.prepare.draws import (
    TRAIN,
    Fold,
    GroupDraw,
    GroupFold,
    RowDraw,
    RowFold,
    group_fold,
)
from orchestrator.data.prepare.row_keys import RowKeys, group_hashes
from orchestrator.errors import InputError

MAX_STRATA = 50_000
MAX_COUNTED_GROUPS = 100_000

Spans = dict[str, tuple[int, int]]
"""Maps a split to its first row and the row after its last."""
HeldOut = Mapping[str, float | RowRange | Fold]
"""Maps a held-out split to what it takes from `data.train`."""
Draw = RowDraw | RowFold | GroupDraw | GroupFold | TimeDraw


class RowSet(Protocol):
    """Rows that are chosen by what they hold, wherever a draw would put them."""

    def mask(self, kind: Kind, chunk: Any) -> Array: ...


@dataclass(frozen=True)
class OfClasses:
    """The rows that have one of these labels, in any of its spellings."""

    labels: Sequence[str]

    def mask(self, kind: Kind, chunk: Any) -> Array:
        keys = set(map(looser_key, self.labels))
        spellings, places = arrays.distinct(kind.labels(chunk))
        is_among = [looser_key(text) in keys for text in spellings.to_pylist()]
        return np.array([*is_among, False])[places]


@dataclass(frozen=True)
class WithKeys:
    """The rows whose key is among `hashes`, which have all 64 bits or the lower 32."""

    keys: RowKeys
    hashes: Array

    def mask(self, kind: Kind, chunk: Any) -> Array:
        return np.isin(self.keys.of(chunk).astype(self.hashes.dtype), self.hashes)


@dataclass(frozen=True)
class InGroups:
    """The rows whose group has one of these hashes."""

    hashes: Array

    def mask(self, kind: Kind, chunk: Any) -> Array:
        groups = kind.groups(chunk)
        assert groups is not None
        return np.asarray(np.isin(group_hashes(groups), self.hashes) & arrays.present(groups))


@dataclass(frozen=True)
class Grouping:
    """Which rows stay together."""

    keys: RowKeys | None = None
    """With these, a row that belongs to no group stays with its duplicates."""
    rare: Mapping[str, int] = field(default_factory=dict)
    """The rows of each rare class. A group counts as its rarest, so that each split gets some."""

    def hashes(self, kind: Kind, chunk: Any) -> Array | None:
        """Return a hash of each row's group, or None if each row stands alone."""
        groups = kind.groups(chunk)
        if groups is None:
            return self.keys.of(chunk) if self.keys else None
        if self.keys and groups.null_count:
            return np.where(arrays.present(groups), group_hashes(groups), self.keys.of(chunk))
        return group_hashes(groups)


@dataclass
class RowCounts:
    """The rows of a part or a source. A count that grows too large becomes None."""

    rows: int = 0
    usable: int = 0
    labels: Counter[str] | None = field(default_factory=Counter)
    groups: dict[int, tuple[str, int]] | None = field(default_factory=dict)
    """Maps a group's hash to its label and its rows. That is its rarest label, or its first."""
    first_groups: dict[str, int] = field(default_factory=dict)
    """Maps a label to the hash of the first group that has it."""
    rare: Mapping[str, int] = field(default_factory=dict)
    """Maps each rare class to its rows."""

    @property
    def has_groups(self) -> bool:
        return self.groups != {}

    def count(self, kind: Kind, usable: Any, rows: int, grouping: Grouping) -> None:
        """Count a chunk of so many `rows`. `usable` holds those of them that have a target."""
        found = RowCounts(rows, len(usable))
        labels = None if self.labels is None else kind.labels(usable)
        if labels is not None:
            found.labels = count_labels(labels)
        needs_first_groups = bool(grouping.keys and found.labels)
        groups = None
        if self.groups is not None or needs_first_groups:
            groups = grouping.hashes(kind, usable)
        if groups is not None:
            found.groups = self._describe(groups, labels)
            if needs_first_groups and labels is not None:
                names, places = arrays.distinct(labels)
                _, first_rows = np.unique(places, return_index=True)
                pairs = zip(names.to_pylist(), groups[first_rows].tolist(), strict=False)
                found.first_groups = dict(pairs)
        self.add(found)

    def add(self, other: "RowCounts") -> None:
        self.rows += other.rows
        self.usable += other.usable
        if self.labels is not None and other.labels is not None:
            self.labels.update(other.labels)
            self.first_groups = other.first_groups | self.first_groups
        if self.groups is not None and other.groups is not None:
            for group, (label, rows) in other.groups.items():
                if group in self.groups:
                    first, before = self.groups[group]
                    rarest = self._rarer(first, label) if self.rare else first
                    self.groups[group] = (rarest, before + rows)
                else:
                    self.groups[group] = (label, rows)
        if other.labels is None or len(self.labels or ()) > MAX_STRATA:
            self.labels = None
        if other.groups is None or len(self.groups or ()) > MAX_COUNTED_GROUPS:
            self.groups = None

    def _describe(self, groups: Array, labels: pa.Array | None) -> dict[int, tuple[str, int]]:
        hashes, first, sizes = np.unique(groups, return_index=True, return_counts=True)
        strata = [""] * len(first) if labels is None else labels.take(first).to_pylist()
        described = {
            group: (stratum, size)
            for group, stratum, size in zip(hashes.tolist(), strata, sizes.tolist(), strict=True)
        }
        if labels is not None and self.rare:
            rows = np.flatnonzero(arrays.among(labels, list(self.rare)))
            rare_labels = labels.take(rows).to_pylist()
            for group, label in zip(groups[rows].tolist(), rare_labels, strict=True):
                before, size = described[group]
                described[group] = (self._rarer(before, label), size)
        return described

    def _rarer(self, first: str, later: str) -> str:
        return later if self.rare.get(later, math.inf) < self.rare.get(first, math.inf) else first


@dataclass(frozen=True)
class Splitter:
    """Divides one source, or one part of it."""

    rest: str
    """The split of the rows that nothing else takes."""
    spans: Spans = field(default_factory=dict)
    draw: Draw | None = None
    drawn: Sequence[str] = ()
    """The splits that the draw fills."""
    grouping: Grouping = field(default_factory=Grouping)
    only_labels: Sequence[str] | None = None
    first: int = 0
    """How many of the source's rows come before the part."""
    seen: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    """How many rows of each stratum come before the part."""
    never_drawn: Sequence[RowSet] = ()
    left_out: RowSet | None = None
    """Rows that the `rest` does not get."""

    def for_parts(self, parts: Iterable[RowCounts]) -> Iterator["Splitter"]:
        """Yield a splitter for each part, which knows how many rows come before that."""
        strata = self.draw.strata if isinstance(self.draw, RowDraw | RowFold) else {}
        rows, seen = 0, np.zeros(len(strata), np.int64)
        for part in parts:
            yield replace(self, first=rows, seen=seen.copy())
            rows += part.rows
            if len(strata) == 1:
                seen += part.usable
            elif strata and part.labels:
                seen[[strata[label] for label in part.labels]] += list(part.labels.values())

    def divide(self, kind: Kind, chunks: Iterable[Any]) -> Iterator[tuple[Any, dict[str, Array]]]:
        """Yield each chunk of a part, with a mask for every split that has rows in it."""
        first, seen = self.first, self.seen.copy()
        for chunk in filter(len, chunks):
            rows = np.arange(first, first + len(chunk))
            first += len(chunk)
            usable = kind.usable(chunk)
            if self.only_labels is not None:
                usable = usable & OfClasses(self.only_labels).mask(kind, chunk)

            masks = {}
            free = usable
            for name, (start, stop) in self.spans.items():
                masks[name] = usable & (start <= rows) & (rows < stop)
                free = free & ~masks[name]

            drawn = np.full(len(chunk), TRAIN)
            if self.draw and usable.any():
                drawn[usable] = self._draw(kind, chunk.filter(usable), seen)
            for kept in self.never_drawn:
                drawn[kept.mask(kind, chunk)] = TRAIN
            for index, name in enumerate(self.drawn):
                masks[name] = free & (drawn == index)
            masks[self.rest] = free & (drawn == TRAIN)
            if self.left_out:
                masks[self.rest] &= ~self.left_out.mask(kind, chunk)
            yield chunk, {name: mask for name, mask in masks.items() if mask.any()}

    def _draw(self, kind: Kind, chunk: Any, seen: Array) -> Array:
        if isinstance(self.draw, GroupDraw | GroupFold):
            hashes = self.grouping.hashes(kind, chunk)
            assert hashes is not None
            return self.draw.draw(hashes)
        if isinstance(self.draw, TimeDraw):
            return self.draw.draw(chunk)
        assert self.draw is not None
        if len(self.draw.strata) == 1:
            return self.draw.draw(np.zeros(len(chunk), np.int64), seen)
        strata = pc.index_in(kind.labels(chunk), arrays.texts(list(self.draw.strata)))
        assert not strata.null_count, "The survey has counted every label."
        return self.draw.draw(arrays.to_numpy(strata, np.int64), seen)


def held_out(config: DataConfig, fold: int) -> HeldOut:
    """Return the splits that are taken from `data.train`."""
    validation = Fold(fold, config.folds) if config.folds else config.validation
    given = {"validation": validation, "test": config.test}
    return {
        name: part
        for name, part in given.items()
        if isinstance(part, float | RowRange | Fold) and part
    }


def fractions_of(held: HeldOut) -> dict[str, float]:
    return {name: part for name, part in held.items() if isinstance(part, float)}


def fold_of(held: HeldOut) -> Fold | None:
    return next((part for part in held.values() if isinstance(part, Fold)), None)


def drawn_splits(held: HeldOut) -> list[str]:
    """Return the splits that a draw fills, in the order in which it numbers them."""
    names = list(fractions_of(held))
    if fold_of(held):
        names.append("validation")
    return names


def count_labels(labels: pa.Array) -> Counter[str] | None:
    counts = pc.value_counts(labels)
    if len(counts) > MAX_STRATA:
        return None
    return Counter(dict(zip(counts.field(0).to_pylist(), counts.field(1).to_pylist(), strict=True)))


def split_rows(
    held: HeldOut, row_counts: RowCounts, stratify: bool, seed: int, grouping: Grouping
) -> Splitter:
    """Make the splitter of a training source whose rows have no order."""
    sizes = list(fractions_of(held).values())
    fold = fold_of(held)
    drawn = drawn_splits(held)
    draw: Draw | None = None
    if drawn and row_counts.has_groups:
        groups = row_counts.groups
        if groups and not stratify:
            groups = {group: ("", rows) for group, (_, rows) in groups.items()}
        draw = GroupDraw.plan(groups, sizes, seed)
        if groups is None and stratify:  # Chance must not take all the rows of a rare class.
            draw = replace(draw, kept=list(row_counts.first_groups.values()))
        if fold:
            draw = group_fold(groups, draw, fold)
    elif drawn:
        counts = row_counts.labels if stratify and row_counts.labels else {"": row_counts.usable}
        rows = RowDraw.plan(counts, sizes, seed)
        draw = RowFold(rows, fold) if fold else rows
    return Splitter("train", ranges(held, row_counts.rows), draw, drawn, grouping)


def ranges(held: HeldOut, rows: int) -> Spans:
    spans = {name: part.rows for name, part in held.items() if isinstance(part, RowRange)}
    for name, (start, stop) in spans.items():
        if stop > rows:
            raise InputError(
                f"data.{name} asks for rows [{start}, {stop}], but data.train has {rows} rows."
            )
    return spans
