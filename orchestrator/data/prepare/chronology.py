"""The time of a table's rows: whether it orders them, and where to cut off the latest."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from orchestrator.data.columns.kinds import has_date_name, is_day_number
from orchestrator.data.columns.numerals import read_numerals
from orchestrator.data.columns.profile import ColumnProfile
from orchestrator.data.io import Chunk
from orchestrator.data.io.blocks import Array
from orchestrator.data.prepare.draws import TRAIN, Fold, mix
from orchestrator.data.prepare.row_keys import cell_hashes
from orchestrator.data.prepare.sketch import Sketch
from orchestrator.data.timeline.clock import Clock
from orchestrator.errors import InputError

ORDERS = ("dmy", "mdy")
Times = Mapping[str, Array]
"""Maps each date order to the rows' times when read in it. A row without a time has NaN."""

UNUSED = -2
"""Marks the rows after a fold in a draw's result. The fold neither trains nor validates on them."""
_MOST_STEPS_BACK = 0.05
_LEAST_CORRELATION = 0.95
_RADIX = 1e6
_UNIX_TIME = 1e8
_TIME_WORD = re.compile(r"date|time|day|epoch|(^|_)([dt]s?|at)$", re.IGNORECASE)
_UNIT = re.compile(r"year|yr|month|mo|mnth|dy|hour|hr|min(ute)?|sec(ond)?", re.IGNORECASE)
_COUNTER = re.compile(
    r"year|timestamp|time_?step|(day|week)(_?(no|nr|num|number|index))?", re.IGNORECASE
)
_FEWEST_COUNTS = 8
_LEAST_DAY_NUMBER = 20_000
_BIRTH = re.compile(r"birth|born|(?<![a-z])dob(?![a-z])", re.IGNORECASE)


def read_times(clock: Clock, chunk: Chunk, strict: bool = False) -> Times:
    """Read each row's time from that row alone, unlike in a series, which is read whole."""
    values = clock.read(chunk, strict)
    calendar_roles = {}
    calendar_places, counter_places = [], []
    for place, (name, role) in enumerate(clock.roles.items()):
        if clock.counts_seconds and role != "number":
            calendar_roles[name] = role
            calendar_places.append(place)
        else:
            counter_places.append(place)
    times = {}
    for reading, order in enumerate(ORDERS):
        columns = values[:, :, reading]
        time = np.zeros(len(chunk))
        if calendar_roles:
            time = Clock(calendar_roles).times(columns[:, calendar_places])
        for place in counter_places:  # Such as the week, after the year.
            time = time * _RADIX + columns[:, place]
        times[order] = time
    return times


def clocks_of(head: Chunk, names: Sequence[str]) -> list[Clock]:
    """Find the columns that tell a date. A number such as `age` or `day` does not."""
    left = [name for name in names if not _BIRTH.search(name) and _may_tell_time(head, name)]
    timestamps = [Clock({name: "number"}) for name in left if _counts_time(head, name)]
    dates: list[Clock] = []
    while left:
        found = Clock.candidates(replace(head, table=head.table.select(left)), [])
        if not found or not found[0].counts_seconds:
            break
        dates.append(found[0])
        left.remove(found[0].first_column)
    return dates + timestamps


def _is_counter(head: Chunk, name: str) -> bool:
    """Whether a column holds years, or counts days or the like from some beginning."""
    return bool(_COUNTER.fullmatch(name)) and not read_numerals(head, name).other.any()


def _has_time_word(name: str) -> bool:
    return bool(_TIME_WORD.search(name)) or has_date_name(name)


def _counts_time(head: Chunk, name: str) -> bool:
    """Whether a column holds Unix times, or a spreadsheet's days."""
    if not _has_time_word(name) or read_numerals(head, name).other.any():
        return False
    column = ColumnProfile.of(head, name)
    if not column.numbers.count:
        return False
    return bool(column.numbers.low > _UNIX_TIME or is_day_number(name, column))


def _may_tell_time(head: Chunk, name: str) -> bool:
    """Rule out plain measurements, since trying a thousand columns as dates takes seconds."""
    numerals = read_numerals(head, name)
    return bool(numerals.other.any() or _has_time_word(name) or _UNIT.fullmatch(name))


@dataclass(frozen=True)
class Trend:
    """How the time moves from row to row."""

    rows: int = 0
    """The number of rows that have a time."""
    rises: int = 0
    falls: int = 0
    first: float = np.nan
    last: float = np.nan
    mean: float = 0.0
    squares: float = 0.0
    """The sum of the squared distances from the mean."""
    products: float = 0.0
    """The sum of those distances, each times that of the row from the middle row."""

    @classmethod
    def of(cls, times: Array) -> "Trend":
        known = times[~np.isnan(times)]
        if not len(known):
            return cls()
        steps, centred = np.diff(known), known - known.mean()
        return cls(
            rows=len(known),
            rises=int((steps > 0).sum()),
            falls=int((steps < 0).sum()),
            first=known[0],
            last=known[-1],
            mean=known.mean(),
            squares=(centred**2).sum(),
            products=(centred * (np.arange(len(known)) - (len(known) - 1) / 2)).sum(),
        )

    def merge(self, later: "Trend") -> "Trend":
        if not (self.rows and later.rows):
            return self if self.rows else later
        rows, shift = self.rows + later.rows, later.mean - self.mean
        weight = self.rows * later.rows / rows
        return Trend(
            rows=rows,
            rises=self.rises + later.rises + int(later.first > self.last),
            falls=self.falls + later.falls + int(later.first < self.last),
            first=self.first,
            last=later.last,
            mean=self.mean + shift * later.rows / rows,
            squares=self.squares + later.squares + weight * shift**2,
            products=self.products + later.products + weight * shift * rows / 2,
        )

    @property
    def correlation(self) -> float:
        """The correlation between a row's time and its position."""
        spread = self.squares * self.rows * (self.rows**2 - 1) / 12
        return float(self.products / np.sqrt(spread)) if spread else 0.0

    @property
    def disorder(self) -> float:
        """The share of the steps that go against the others."""
        return min(self.rises, self.falls) / max(1, self.rises + self.falls)

    @property
    def is_ordered(self) -> bool:
        """The time may start again for each store, or rows may be a little out of place."""
        return self.disorder <= _MOST_STEPS_BACK or abs(self.correlation) >= _LEAST_CORRELATION


@dataclass(frozen=True)
class Chronology:
    """The times of a source's rows."""

    trends: Mapping[str, Trend]
    sketches: Mapping[str, Sketch]
    """They count the rows of each distinct time, and hold that time as the minimum `time`."""
    rows: int

    @classmethod
    def of(cls, times: Times) -> "Chronology":
        sketches = {}
        for order, each in times.items():
            known = each[~np.isnan(each)] + 0.0  # Adding 0 turns -0 into 0.
            sketches[order] = Sketch.of(mix(known.view(np.uint64)), minima={"time": known})
        trends = {order: Trend.of(each) for order, each in times.items()}
        return cls(trends, sketches, len(times[ORDERS[0]]))

    def merge(self, later: "Chronology") -> "Chronology":
        return Chronology(
            {order: self.trends[order].merge(later.trends[order]) for order in ORDERS},
            {order: self.sketches[order].merge(later.sketches[order]) for order in ORDERS},
            self.rows + later.rows,
        )

    @property
    def order(self) -> str:
        """The date order in which more cells are dates, or else in which they are sorted."""
        return min(ORDERS, key=lambda one: (-self.trends[one].rows, self.trends[one].disorder))

    @property
    def is_doubtful(self) -> bool:
        """Whether nothing shows which of the day and the month comes first."""
        day_first, month_first = (self.trends[order] for order in ORDERS)
        alike = np.array_equal(self.sketches["dmy"].keys, self.sketches["mdy"].keys)
        as_good = day_first.rows == month_first.rows
        return as_good and not alike and not self.trends[self.order].is_ordered

    @property
    def times(self) -> Array:
        return self.sketches[self.order].minima["time"]

    @property
    def rows_by_time(self) -> Array:
        return self.sketches[self.order].rows

    def orders_the_rows(self, clock: Clock) -> bool:
        trend, rows = self.trends[self.order], self.rows_by_time
        has_many_times = len(rows) >= 3 and rows.max() <= rows.sum() / 2
        if not (trend.is_ordered and has_many_times and trend.rows > self.rows / 2):
            return False
        if clock.counts_seconds or self.times.min() > _LEAST_DAY_NUMBER:
            return True
        # A count that starts again may be the day of the month, or a subject's day of treatment.
        is_year = clock.first_column.lower() == "year"
        return len(rows) >= _FEWEST_COUNTS and (is_year or not trend.disorder)


def best_clock(head: Chunk, names: Sequence[str]) -> Clock | None:
    """Choose the first time columns that order the first rows, or else the first of all.

    A counter will do only where there is no date.
    """
    clocks = clocks_of(head, names)
    if not clocks:
        clocks = [Clock({name: "number"}) for name in names if _is_counter(head, name)]
    moving, constant = [], []
    for clock in clocks:
        times = Chronology.of(read_times(clock, head))
        trend = times.trends[times.order]
        if trend.is_ordered and (trend.rises or trend.falls):
            moving.append(clock)
        elif trend.is_ordered:
            constant.append(clock)
    ranked = [*moving, *constant, *clocks]
    return ranked[0] if ranked else None


@dataclass(frozen=True)
class GroupStarts:
    """The time of each group's first row, which stands for that of all its rows."""

    column: str
    keys: Array
    times: Array

    def of(self, chunk: Chunk, own_times: Array) -> Array:
        keys = cell_hashes(chunk, self.column)
        places = np.searchsorted(self.keys, keys).clip(max=len(self.keys) - 1)
        return np.where(self.keys[places] == keys, self.times[places], own_times)


@dataclass(frozen=True)
class TimeDraw:
    """Cuts the time into stretches. A row without a time is trained on."""

    clock: Clock
    order: str
    edges: Array
    """The first time of each stretch but the first."""
    splits: Array
    """The split of each stretch."""
    groups: GroupStarts | None = None

    def draw(self, chunk: Chunk) -> Array:
        times = read_times(self.clock, chunk)[self.order]
        if self.groups:
            times = self.groups.of(chunk, times)
        stretches = np.searchsorted(self.edges, times, "right")
        return np.where(np.isnan(times), TRAIN, self.splits[stretches])

    def start_of(self, split: int) -> float:
        return float(self.edges[self.splits[1:] == split][0])


def stretches(fractions: Mapping[str, float], fold: Fold | None) -> list[tuple[int, float]]:
    """List the stretches in order of time, each as its split's number and its share of the rows."""
    held = list(enumerate(fractions.values()))  # Validation comes before test.
    rest = 1 - sum(fractions.values())
    if fold is None:
        return [(TRAIN, rest), *held]
    earlier = [TRAIN] * (fold.number + 1)
    later = [UNUSED] * (fold.of - fold.number - 1)
    validation = len(held)
    splits = [*earlier, validation, *later]
    return [(split, rest / len(splits)) for split in splits] + held


def cut(times: Array, rows: Array, shares: Sequence[float], what: str) -> Array:
    """Find the edges of stretches with about these shares of rows. Equal times stay together."""
    dated = ~np.isnan(times)
    distinct, places = np.unique(times[dated], return_inverse=True)
    if len(distinct) < len(shares):
        raise InputError(
            f"data.split: {what} only {len(distinct)} different time(s), but a split by time needs "
            f"{len(shares)} here. Hold out fewer splits or folds, or set data.split to random."
        )
    counts = np.bincount(places, rows[dated])
    before = counts.cumsum() - counts
    edges = [0]
    for number, wanted in enumerate(np.cumsum(shares)[:-1] * counts.sum(), 1):
        nearest = int(np.abs(before - wanted).argmin())
        latest = len(distinct) - (len(shares) - number)
        edges.append(min(max(nearest, edges[-1] + 1), latest))
    return np.asarray(distinct[edges[1:]])
