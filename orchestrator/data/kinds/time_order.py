"""Making sure that a series with dates is read from its oldest row to its newest."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from orchestrator.data.blocks import Array
from orchestrator.data.columns.dates import DAY, read_dates
from orchestrator.data.kinds.base import Part
from orchestrator.data.kinds.table_sources import Table
from orchestrator.data.readers import Chunk
from orchestrator.data.readers.names import pair_up
from orchestrator.errors import InputError

_CLOCK_CHANGE_S = 3600
_LOOKED_AT = 1000


@dataclass(frozen=True)
class InTimeOrder:
    parts: Sequence[Part]
    column: str
    reverse: bool
    strict: bool

    def read(self) -> Iterator[Chunk]:
        chunks: Iterator[Chunk] = (chunk for part in self.parts for chunk in part.read())
        if self.reverse:
            chunks = map(_reversed, reversed(list(chunks)))
        # Day first or month first: a reading is dropped once it goes back in time.
        latest = {"dmy": -np.inf, "mdy": -np.inf}
        for chunk in chunks:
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
                "or name that column in data.ignore to take the rows as they come."
            )


def in_time_order(table: Table, ignore: Sequence[str]) -> Table:
    """By the first column of dates, if there is one."""
    first = next(table.chunks())
    first = first.filter(np.arange(len(first)) < _LOOKED_AT)
    for column in table.columns:
        readings = list(read_dates(first, column).seconds.values())
        if np.mean(np.abs(np.fmax(*readings)) > DAY) > 0.5:  # Times of day start again each day.
            reverse = any(map(_falls, readings)) and not any(_falls(-r) for r in readings)
            strict = column not in pair_up(ignore, table.columns).values()
            note = f"{first.file} has its newest row first, and is read from the last row up."
            part = InTimeOrder(table.parts, column, reverse, strict)
            return dataclasses.replace(table, parts=[part], notes=[*table.notes, *[note] * reverse])
    return table


def _falls(seconds: Array) -> bool:
    steps = np.diff(seconds[~np.isnan(seconds)])
    return bool((steps < 0).any() and (steps <= _CLOCK_CHANGE_S).all() and steps.sum() < 0)


def _reversed(chunk: Chunk) -> Chunk:
    backwards = np.arange(len(chunk))[::-1].copy()
    return dataclasses.replace(chunk, table=chunk.table.take(backwards), rows=chunk.rows[backwards])
