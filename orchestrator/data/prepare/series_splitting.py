"""Splitting each series along its own time."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from orchestrator.data.io.blocks import Array
from orchestrator.data.io.shards import ShardWriter, StoredSplit
from orchestrator.data.kinds.base import Kind
from orchestrator.data.prepare.splitting import HeldOut, RowCounts, Spans, fold_of, ranges
from orchestrator.data.timeline import Timeline
from orchestrator.errors import InputError


@dataclass(frozen=True)
class SeriesSplitter:
    """Divides one source, or one part of it."""

    masks: Mapping[str, Array]

    def for_parts(self, parts: Iterable[RowCounts]) -> Iterator["SeriesSplitter"]:
        first = 0
        for part in parts:
            yield SeriesSplitter(self._masks_of_rows(first, part.rows))
            first += part.rows

    def divide(self, kind: Kind, chunks: Iterable[Any]) -> Iterator[tuple[Any, dict[str, Array]]]:
        first = 0
        for chunk in filter(len, chunks):
            masks = self._masks_of_rows(first, len(chunk))
            first += len(chunk)
            yield chunk, {name: mask for name, mask in masks.items() if mask.any()}

    def _masks_of_rows(self, first: int, count: int) -> dict[str, Array]:
        return {name: mask[first : first + count] for name, mask in self.masks.items()}


@dataclass(frozen=True)
class SeriesSplits:
    """The splits that are taken from one source."""

    timeline: Timeline
    taken: Mapping[str, Array]
    """For each split, a mask over `timeline.rows`."""

    @classmethod
    def of(cls, source: str, timeline: Timeline, held: HeldOut, window: int) -> "SeriesSplits":
        lengths = timeline.lengths.tolist()
        spans = {rows: _spans(source, held, rows, window) for rows in set(lengths)}
        taken = {name: np.zeros(len(timeline.rows), bool) for name in (source, *held)}
        for first, rows in zip(np.cumsum([0, *lengths]), lengths, strict=False):
            for name, (start, stop) in spans[rows].items():
                taken[name][first + start : first + stop] = True
        return cls(timeline, taken)

    def splitter(self) -> SeriesSplitter:
        places = np.argsort(self.timeline.rows)
        return SeriesSplitter({name: mask[places] for name, mask in self.taken.items()})

    def segments(self, split: str) -> Array:
        """The lengths of the split's stretches of one series without a hole."""
        return np.unique(self.timeline.segment_of[self.taken[split]], return_counts=True)[1]

    def unused_rows(self, span: int) -> int:
        """Count the rows that a split takes, but that are in no window."""
        used = np.zeros(len(self.timeline.rows), bool)
        for name, mask in self.taken.items():
            segments = self.segments(name)
            used[mask] |= (segments >= span).repeat(segments)
        return int((np.any(list(self.taken.values()), axis=0) & ~used).sum())

    def arranged(self, name: str, split: StoredSplit) -> StoredSplit:
        """Add the split's segments, and store each row's place in time if that is not its own."""
        split = replace(split, segments=tuple(self.segments(name).tolist()))
        places = np.argsort(self.timeline.rows[self.taken[name]])
        if (np.diff(places) > 0).all():
            return split
        writer = ShardWriter(split.folder, f"{name}-places", None, None)
        writer.add({"place": places})
        writer.flush()
        stored = StoredSplit(split.folder, tuple(writer.shards), writer.layout, None)
        return replace(split, places=stored)


def _spans(source: str, held: HeldOut, rows: int, window: int) -> Spans:
    """Cut one series into splits. Each held-out split also gets the `window` rows before it."""
    spans = ranges(held, rows)
    end = min((start for start, _ in spans.values()), default=rows)
    for name in ("test", "validation"):
        part = held.get(name)
        if not isinstance(part, float):
            continue
        if name == "test" and "validation" in spans:
            spans[name] = (rows - round(rows * part), rows)
            if spans[name][0] < spans["validation"][1]:
                raise InputError(
                    f"data.test takes the rows from {spans[name][0]} on, but data.validation ends "
                    f"at row {spans['validation'][1]}. Make one of them smaller."
                )
        else:
            spans[name] = (max(0, end - round(rows * part)), end)
            end = spans[name][0]
    fold = fold_of(held)
    if fold:
        spans["validation"] = fold.rolling_span(end)
        end = spans["validation"][0]
    reaching = {name: (max(0, start - window), stop) for name, (start, stop) in spans.items()}
    return {source: (0, end), **reaching}
