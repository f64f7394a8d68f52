"""The order of a series in format 1, whose jobs and models keep their windows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from orchestrator.data.columns.dates import DAY, read_dates
from orchestrator.data.io import Chunk
from orchestrator.data.io.blocks import Array
from orchestrator.data.io.names import pair_up
from orchestrator.data.kinds.base import Part
from orchestrator.data.kinds.table_sources import Table
from orchestrator.data.timeline.spellings import respelled
from orchestrator.errors import InputError

_CLOCK_CHANGE_S = 3600
_LOOKED_AT = 1000
_MOST_REPEATS = 0.4
"""Of the steps in time. Two rows for each date make half of them 0."""


@dataclass(frozen=True)
class InTimeOrder:
    parts: Sequence[Part]
    column: str
    reverse: bool
    strict: bool
    respell: bool

    def read(self) -> Iterator[Chunk]:
        chunks: Iterator[Chunk] = (chunk for part in self.parts for chunk in part.read())
        if self.reverse:
            chunks = map(_reversed, reversed(list(chunks)))
        # Day first or month first: a reading is dropped once it goes back in time.
        latest = {"dmy": -np.inf, "mdy": -np.inf}
        for chunk in chunks:
            chunk = respelled(chunk, self.column) if self.respell else chunk
            if self.strict:
                self._follow(chunk, latest)
            yield chunk

    def _follow(self, chunk: Chunk, latest: dict[str, float]) -> None:
        dates, wrong = read_dates(chunk, self.column).seconds, 0
        for order in list(latest):
            reached = np.fmax.accumulate(np.append(latest[order], dates[order]))
            latest[order] = reached[-1]
            if (back := dates[order] < reached[:-1] - _CLOCK_CHANGE_S).any():
                wrong = max(wrong, int(back.argmax()))
                del latest[order]
        if not latest:
            raise InputError(
                f"{chunk.where(wrong)}: {self.column!r} is out of order. Sort the series by time, "
                "or name that column in data.ignore to do without this check."
            )


def in_time_order(
    table: Table, ignore: Sequence[str], channels: Sequence[str], note_absence: bool = False
) -> Table:
    """By the first column of dates, if there is one. `channels` are known to hold numbers."""
    first = next(table.chunks())
    first = first.filter(np.arange(len(first)) < _LOOKED_AT)
    numbers = set(pair_up(channels, table.columns).values())
    candidates = [(column, False) for column in table.columns]
    candidates += [(column, True) for column in table.columns if column not in numbers]
    for column, respell in candidates:
        dates = read_dates(respelled(first, column) if respell else first, column)
        readings = list(dates.seconds.values())
        seconds = np.fmax(*readings)
        # Times of day start again each day, and some numbers of eight digits look like dates.
        if np.mean(np.abs(seconds) > DAY) <= 0.5 or (respell and dates.other.any()):
            continue
        reverse = any(map(_falls, readings)) and not any(_falls(-r) for r in readings)
        if strict := column not in pair_up(ignore, table.columns).values():
            _refuse_repeats(seconds, first.file, column)
        note = f"{first.file} has its newest row first, and is read from the last row up."
        part = InTimeOrder(table.parts, column, reverse, strict, respell)
        return replace(table, parts=[part], notes=[*table.notes, *[note] * reverse])
    note = f"{first.file} has no column of dates, so its first row is taken to be the oldest."
    return replace(table, notes=[*table.notes, *[note] * note_absence])


def _refuse_repeats(seconds: Array, file: str, column: str) -> None:
    steps = np.diff(seconds[~np.isnan(seconds)])
    if (steps == 0).sum() > max(2, _MOST_REPEATS * len(steps)):
        raise InputError(
            f"{file} has several rows for each date in {column!r}. If they belong to several "
            "series, such as one for each store, give each series a column of its own. If they "
            f"follow each other in time, name {column!r} in data.ignore."
        )


def _falls(seconds: Array) -> bool:
    steps = np.diff(seconds[~np.isnan(seconds)])
    return bool((steps < 0).any() and (steps <= _CLOCK_CHANGE_S).all() and steps.sum() < 0)


def _reversed(chunk: Chunk) -> Chunk:
    backwards = np.arange(len(chunk))[::-1].copy()
    return replace(chunk, table=chunk.table.take(backwards), rows=chunk.rows[backwards])
