"""Reading a table's series, their order in time and their holes, and refusing what is mixed."""

import bisect
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from orchestrator.config.data import DataConfig
from orchestrator.data.columns.dates import doubtful_order
from orchestrator.data.io import Chunk, arrays
from orchestrator.data.io.arrays import Floats
from orchestrator.data.io.blocks import Array
from orchestrator.data.io.names import match_column, pair_up
from orchestrator.data.timeline import holes, identifiers
from orchestrator.data.timeline.clock import Clock
from orchestrator.data.timeline.identifiers import Codes
from orchestrator.data.timeline.ordering import CLOCK_CHANGE_S, Ordering, starts_again
from orchestrator.errors import InputError

_LOOKED_AT = 1000
_MOST_REPEATS = 0.4
"""At most this share of the steps in time may be 0. With two rows for each date, half are."""
_TELLING_REPEATS = 0.02
_NAMED_HOLES = 5
_WRITTEN_OUT = ("date", "time of day")
"""Columns with these roles are no numbers, and so never inputs."""


@dataclass(frozen=True)
class Spacing:
    """The longest step that recurs in the training data, by which shorter files are judged."""

    columns: list[str]
    longest: float


@dataclass(frozen=True)
class Timeline:
    """The order of a table's rows in time."""

    rows: Array
    """The source's rows, series by series and oldest first."""
    lengths: Array
    """The rows of each series."""
    holes: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    """The places in `rows` that follow a hole."""
    ids: Sequence[Mapping[str, Any]] = ()
    """Each series' values in the columns of `data.series_id`."""
    roles: Mapping[str, str] = field(default_factory=dict)
    """What the columns that say where a row belongs are for, unless they are inputs too."""
    spacing: Spacing | None = None
    notes: Sequence[str] = ()
    has_clock: bool = False
    """Whether columns tell the time."""

    @classmethod
    def unbroken(cls, rows: int) -> "Timeline":
        return cls(np.arange(rows), np.array([rows]))

    @property
    def segment_of(self) -> Array:
        """For each of `rows`, the number of its stretch of one series without a hole."""
        begins = np.zeros(len(self.rows), np.int64)
        begins[self.holes] = 1
        begins[self.lengths.cumsum()[:-1]] = 1
        return begins.cumsum()

    def last_segments(self) -> Array:
        """Count the rows of each series since its last hole."""
        segments = self.segment_of
        return np.asarray(np.bincount(segments)[segments[self.lengths.cumsum() - 1]])


def read_timeline(
    chunks: Iterator[Chunk],
    config: DataConfig,
    channels: Sequence[str],
    known: Spacing | None,
    format: int,
) -> Timeline:
    """Put a table's rows in order, and find their series and holes.

    `channels` are known to hold numbers. `known` is the spacing of the training data.
    """
    reader = _TimelineReader(chunks, config, channels, format)
    if format == 1:
        return reader.as_one_stretch()
    clock, ordering = reader.clock_and_ordering()
    ids = reader.series_ids()
    roles = {column.name: "tells the series apart" for column in reader.ids}
    lengths = np.bincount(reader.series)
    if clock is None:
        return Timeline(ordering.rows, lengths, reader.restarts, ids, roles, notes=reader.notes)

    for name, role in clock.roles.items():
        if config.time or role in _WRITTEN_OUT:
            roles[name] = "orders the rows in time"
    longest = _longest_spacing(clock, ordering, known)
    hole_steps = np.flatnonzero(ordering.steps > holes.BEYOND * longest)
    return Timeline(
        rows=ordering.rows,
        lengths=lengths,
        holes=ordering.ends[hole_steps],
        ids=ids,
        roles=roles,
        spacing=Spacing(list(clock.roles), longest) if np.isfinite(longest) else None,
        notes=[*reader.notes, *reader.note_on_holes(clock, ordering, hole_steps, ids)],
        has_clock=True,
    )


def _longest_spacing(clock: Clock, ordering: Ordering, known: Spacing | None) -> float:
    """Return the longest step that is normal, going by the training data for a short file."""
    longest = holes.longest_spacing(ordering.begins, ordering.steps, clock.counts_seconds)
    if known is None or len(pair_up(known.columns, list(clock.roles))) != len(clock.roles):
        return longest
    if len(ordering.steps) < _LOOKED_AT and ordering.usual_step <= known.longest:
        return known.longest
    return max(known.longest, longest)


class _TimelineReader:
    """Reads the columns that may give a row's series or time, and chooses among them."""

    def __init__(
        self,
        chunks: Iterator[Chunk],
        config: DataConfig,
        channels: Sequence[str],
        format: int,
    ) -> None:
        self._keeps_apart = format >= 3
        """Before format 3, windows ran on where the time starts again."""
        self._window_span = (config.window or 0) + config.horizon
        self.restarts: Array = np.zeros(0, np.int64)
        """The places in the order of time at which it has gone back."""
        whole_first = next(chunks)
        first = whole_first.filter(np.arange(len(whole_first)) < _LOOKED_AT)
        names = first.table.column_names
        self._config, self._file = config, first.file
        self._ignored = set(pair_up(config.ignore, names).values())
        named = [match_column(name, names, "data.series_id") for name in config.series_id or ()]
        self.ids = [Codes(name) for name in named]
        if config.time:
            self._clocks = [Clock.named(config.time, first)]
        else:
            numbers = [*pair_up(channels, names).values(), *named]
            found = Clock.candidates(first, numbers)
            self._clocks = [clock for clock in found if not set(clock.roles) & set(named)]
        timing = [name for clock in self._clocks for name in clock.roles]
        targets = pair_up(config.targets, names).values()
        self._possible_ids = identifiers.candidates(first, [*named, *timing, *targets])
        self._origins: list[tuple[int, str, Array]] = []
        """Each chunk's first row in the source, its file, and its rows' numbers in that file."""
        self._values: list[Floats] = []
        """What each of the clocks reads in all rows."""
        rows = self._read_all(itertools.chain([whole_first], chunks), format)
        self.series = identifiers.combined(self.ids) if self.ids else np.zeros(rows, np.int64)
        self.notes: list[str] = []

    def _read_all(self, chunks: Iterator[Chunk], format: int) -> int:
        """Read the columns that were chosen from the first rows, and return the number of rows."""
        readings: list[list[Floats]] = [[] for _ in self._clocks]
        rows = 0
        for chunk in chunks:
            self._origins.append((rows, chunk.file, chunk.rows))
            rows += len(chunk)
            for column in self.ids:
                absent = ~arrays.present(chunk.table[column.name])
                chunk.refuse(absent, f"{column.name!r}, of data.series_id, has no value.")
            for column in (*self.ids, *self._possible_ids):
                column.add(chunk)
            most_values = max(rows / 2, 1e5)
            self._possible_ids = [
                column for column in self._possible_ids if len(column.values) <= most_values
            ]
            for clock, pieces in zip(self._clocks, readings, strict=True):
                pieces.append(clock.read(chunk, strict=format > 1 and self._is_binding(clock)))
        self._values = [np.concatenate(pieces) for pieces in readings]
        return rows

    def series_ids(self) -> list[dict[str, Any]]:
        """Return each series' values in the columns of `data.series_id`, if that is set."""
        if not self.ids:
            return []
        _, first_rows = np.unique(self.series, return_index=True)
        ids: list[dict[str, Any]] = [{} for _ in first_rows]
        for column in self.ids:
            for series_id, code in zip(ids, column.of_rows[first_rows], strict=True):
                series_id[column.name] = column.values[code]
        return ids

    def clock_and_ordering(self) -> tuple[Clock | None, Ordering]:
        clock, ordering = self._first_clock_in_order()
        if ordering.turned:
            self.notes.append(
                f"{self._file} has its newest row first, and is read from the last row up."
            )
        is_timed = clock is not None or len(self.restarts) > 0
        if not self._clocks or not (is_timed or self._clocks[0].has_dates):
            self.notes.append(
                f"{self._file} has no column of dates, so its first row is taken to be the oldest."
            )
        if not self.ids:
            self._look_for_series_in_the_layout(is_timed)
        return clock, ordering

    def as_one_stretch(self) -> Timeline:
        """Read as format 1 does: one series without holes, which its dates may reverse."""
        timeline = Timeline.unbroken(len(self.series))
        if not (self._clocks and self._clocks[0].has_dates):
            return timeline
        date = self._clocks[0].first_column
        clock = Clock({date: "date"})
        _, ordering = self._best_reading(clock, self._values[0][:, :1], self.series)
        is_in_order = not (ordering.steps < -CLOCK_CHANGE_S).any()
        if self._is_binding(clock) and (not is_in_order or ordering.repeats_over(_MOST_REPEATS)):
            raise self._disorder(clock, ordering)
        rows = ordering.rows if is_in_order else timeline.rows
        return replace(timeline, rows=rows, roles={date: "orders the rows in time"}, has_clock=True)

    def note_on_holes(
        self, clock: Clock, ordering: Ordering, found: Array, ids: Sequence[Mapping[str, Any]]
    ) -> list[str]:
        if not len(found):
            return []
        named = []
        for step in found[:_NAMED_HOLES]:
            row, begin = ordering.rows[ordering.ends[step]], ordering.begins[step]
            series = f"{identifiers.describe(ids[self.series[row]])}, " if ids else ""
            named.append(
                f"from {clock.shown(begin)} to {clock.shown(begin + ordering.steps[step])} "
                f"({series}{self._row(row)})"
            )
        if len(found) > _NAMED_HOLES:
            named.append(f"and {len(found) - _NAMED_HOLES:,} more")
        return [f"No window crosses the {len(found):,} hole(s) in {clock}: {'; '.join(named)}."]

    def _is_binding(self, clock: Clock) -> bool:
        """Whether the rows must follow this clock. Any other is a guess, or is to be ignored."""
        return bool(self._config.time) or (clock.has_dates and not self._ignored & {*clock.roles})

    def _first_clock_in_order(self) -> tuple[Clock | None, Ordering]:
        """Choose the first clock that the rows follow, or refuse rows that should follow one."""
        tried = []
        for clock, values in zip(self._clocks, self._values, strict=True):
            times, ordering = self._best_reading(clock, values, self.series)
            if len(ordering.back) and self._config.time:
                ordering = self._sorted(clock, values, times)
            if not len(ordering.back) and not ordering.repeats_over(_TELLING_REPEATS):
                return clock, ordering
            tried.append((clock, values, ordering))
        for clock, values, _ in tried:
            self._refuse_several_series(clock, values)
        for clock, _, ordering in tried:
            if not len(ordering.back) and not ordering.repeats_over(_MOST_REPEATS):
                return clock, ordering
            if self._is_binding(clock):
                raise self._disorder(clock, ordering)
            if clock.has_dates and not len(ordering.back):
                return None, ordering
            others = [other for _, _, other in tried if other is not ordering]
            is_a_restart = self._keeps_apart and starts_again(clock, ordering, others)
            if is_a_restart and self._cut_at_restarts(clock, ordering):
                return None, ordering
        return None, Ordering.of(np.full(len(self.series), np.nan), self.series, 0)

    def _cut_at_restarts(self, clock: Clock, ordering: Ordering) -> bool:
        """Make a hole wherever the time goes back.

        Return False instead if that would leave no window and the column is in `data.ignore`.
        """
        places = np.flatnonzero(np.isin(ordering.rows, ordering.back))
        span = self._window_span
        first = self._row(ordering.back.min())
        if np.diff([0, *places, len(ordering.rows)]).max() < span:
            if self._ignored & {*clock.roles}:
                return False
            raise InputError(
                f"{first}: {clock} goes back, and never runs on for the {span:,} rows of a window "
                "and its horizon. If it is not the time, name it in data.ignore, or name the time "
                "in data.time."
            )
        self.restarts = places
        self.notes.append(
            f"{first}: {clock} goes back, as it does in {len(places):,} row(s) in all. No window "
            "crosses such a row."
        )
        return True

    def _best_reading(self, clock: Clock, values: Floats, series: Array) -> tuple[Floats, Ordering]:
        """Read the dates day first or month first, and return their times and their order.

        The better reading is valid in more rows, then goes back less often, then is more even.
        """
        day_first, month_first = values[..., 0], values[..., 1]
        readings = [day_first]
        if not np.array_equal(day_first, month_first, equal_nan=True):
            readings.append(month_first)
        slack = CLOCK_CHANGE_S if clock.counts_seconds else 0
        results = []
        for reading in readings:
            times = clock.times(reading)
            results.append((times, Ordering.of(times, series, slack)))

        def flaws(result: tuple[Floats, Ordering]) -> tuple[int, int, float]:
            times, ordering = result
            return int(np.isnan(times).sum()), len(ordering.back), ordering.unevenness

        return min(results, key=flaws)

    def _sorted(self, clock: Clock, values: Floats, times: Floats) -> Ordering:
        absent = np.isnan(times)
        if absent.any():
            raise InputError(f"{self._row(absent.argmax())} has no time in {clock} to sort it by.")
        if not np.isnan(values).any() and (values[..., 0] != values[..., 1]).any():
            raise doubtful_order(f"{self._file}: {clock}")
        self.notes.append(f"{self._file} is not in the order of {clock}, and is sorted by it.")
        return Ordering.of(times, self.series, 0, sort=True)

    def _refuse_several_series(self, clock: Clock, values: Floats) -> None:
        """Refuse the table if a column splits it into series that are each in order of time."""
        for names, codes in identifiers.groupings(self._possible_ids):
            if {*names, *clock.roles} <= self._ignored:
                return
            pairs = codes * (self.series.max() + 1) + self.series
            _, series = np.unique(pairs, return_inverse=True)
            times, ordering = self._best_reading(clock, values, series)
            if len(ordering.back) and self._config.time:
                ordering = Ordering.of(times, series, 0, sort=True)
            if len(ordering.back) or ordering.repeats_over(_TELLING_REPEATS):
                continue
            # A column that parts the repeats by chance leaves long steps between its values.
            finest = np.diff(np.unique(times[~np.isnan(times)]))
            is_dense = len(finest) and ordering.usual_step <= 1.5 * np.median(finest)
            if is_dense or all(map(identifiers.names_an_entity, names)):
                why = f"{clock} starts again, or repeats, for each value of"
                otherwise = "If that is a part of the time, name both in data.time."
                raise self._several_series(names, why, otherwise)

    def _look_for_series_in_the_layout(self, is_timed: bool) -> None:
        """Refuse, or note, a column whose values come in blocks or turns as series do."""
        why = "its rows come in blocks or turns of"
        for column in self._possible_ids:
            is_entity = identifiers.names_an_entity(column.name)
            if column.name in self._ignored or not (is_entity or column.is_text):
                continue
            if not identifiers.is_laid_out_as_series(column.of_rows, self._window_span):
                continue
            if is_entity and not self._config.features:
                otherwise = "If it is one series, name that column in data.ignore."
                raise self._several_series([column.name], why, otherwise)
            if is_entity and self._keeps_apart and not is_timed:
                otherwise = "If it is one series, name its time in data.time."
                raise self._several_series([column.name], why, otherwise)
            self.notes.append(
                f"{self._file} is read as one series, though its rows come in blocks or turns of "
                f"{column.name!r}. If that tells several series apart, set data.series_id."
            )

    def _several_series(self, names: Sequence[str], why: str, otherwise: str) -> InputError:
        every = [*(column.name for column in self.ids), *names]
        setting = every[0] if len(every) == 1 else f"[{', '.join(every)}]"
        return InputError(
            f"{self._file} holds several series: {why} {' with '.join(map(repr, names))}. "
            f"Set data.series_id to {setting}, so that no window mixes them. {otherwise}"
        )

    def _disorder(self, clock: Clock, ordering: Ordering) -> InputError:
        if len(ordering.back):
            return InputError(
                f"{self._row(ordering.back.min())}: {clock} is out of order. Name it in data.time "
                "to have the rows sorted by it. For several series, set data.series_id."
            )
        return InputError(
            f"{self._file} has several rows for each date in {clock}. For several series, name "
            "what tells them apart in data.series_id. If a further column tells the time, name "
            "both in data.time. If the rows follow each other as they are, name the column in "
            "data.ignore, and not in data.time."
        )

    def _row(self, row: Any) -> str:
        """Say in which file and row of it one of the source's rows lies."""
        following = bisect.bisect(self._origins, row, key=lambda origin: origin[0])
        first, file, rows = self._origins[following - 1]
        return f"{file}, row {rows[row - first]}"
