"""The columns that say when a row was recorded."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from orchestrator.data.columns.dates import DAY, Dates, read_dates, seconds_at
from orchestrator.data.columns.numerals import cell, is_number_type, read_numerals
from orchestrator.data.io import Chunk, arrays
from orchestrator.data.io.arrays import Floats
from orchestrator.data.io.names import loose, match_column
from orchestrator.data.timeline.spellings import respelled, with_colons
from orchestrator.errors import DataSettingError, InputError

_UNITS = {
    **{unit: unit for unit in ("year", "month", "day", "hour", "minute", "second")},
    "yr": "year",
    "mo": "month",
    "mnth": "month",
    "dy": "day",
    "hr": "hour",
    "min": "minute",
    "sec": "second",
}
_SECONDS = {"date": 1, "time of day": 1, "hour": 3600, "minute": 60, "second": 1}
_TIME_NAME = re.compile(
    r"(unix|epoch)?(t|ts|ds|time(stamp|step)?|date|datetime|step|tick|frame|cycle|period|year|yr"
    r"|season|quarter|month|mnth|week|weekday|day|dayofweek|hour|hr|minute|second|doy|dom|fy"
    r"|dayofyear|dayofmonth|fiscalyear|yearmonth|yearweek|ym|yyyymm|elapsed(time)?)s?"
    r"(idx|index|id|no|num|number|name|(in)?([mun]?s|sec(onds)?|min(utes)?|h(ours)?|cycles))?"
    r"([(\[].*)?"
)
_CYCLIC = re.compile(r"season|quarter|mo|mn|weekday|day|dy|do[my]|h(ou)?r|min|sec")


def has_time_name(name: str) -> bool:
    return _TIME_NAME.fullmatch(loose(name).strip("<>")) is not None


@dataclass(frozen=True)
class Clock:
    """The one or more columns that together give a row's time."""

    roles: Mapping[str, str]
    """Maps each column to `date`, `time of day`, a unit such as `year`, or `number`."""

    @classmethod
    def named(cls, names: Sequence[str], first: Chunk) -> "Clock":
        """Make the clock of the columns in `data.time`. `first` holds the table's first rows."""
        roles: dict[str, str] = {}
        for name in names:
            column = match_column(name, first.table.column_names, "data.time")
            role = _role(first, column, respell=True, after_date="date" in roles.values())
            if role is None:
                raise DataSettingError(
                    f"data.time: {column!r} holds neither dates, times nor numbers."
                )
            roles[column] = role
        return cls(roles)

    @classmethod
    def candidates(cls, first: Chunk, channels: Sequence[str]) -> list["Clock"]:
        """Find the first column of dates, or else the numbers whose names suggest time.

        `channels` are known to hold numbers, so they are not tried as dates such as 20160801.
        """
        names = first.table.column_names
        date = _first_date_column(first, channels)
        if date:
            return [cls({date: "date"} | _rest_of_the_day(first, date))]
        numbers = [name for name in names if _holds_numbers(first, name)]
        units = {_UNITS[loose(name)]: name for name in numbers if loose(name) in _UNITS}
        if "hour" not in units:  # Then `min` stands beside a `max`.
            units.pop("minute", None)
        clocks = []
        if "year" in units and "month" in units:
            clocks.append(cls({name: unit for unit, name in units.items()}))
        counters = [name for name in numbers if has_time_name(name)]
        return clocks + [cls({name: "number"}) for name in counters[:4]]

    def __str__(self) -> str:
        return " with ".join(map(repr, self.roles))

    @property
    def first_column(self) -> str:
        return next(iter(self.roles))

    @property
    def has_dates(self) -> bool:
        return "date" in self.roles.values()

    @property
    def counts_seconds(self) -> bool:
        return self.has_dates or {"year", "month"} <= set(self.roles.values())

    @property
    def is_cyclic(self) -> bool:
        """Whether it is its nature to start again, as the hour does."""
        return not self.counts_seconds and bool(_CYCLIC.match(loose(self.first_column)))

    def read(self, chunk: Chunk, strict: bool) -> Floats:
        """Read the columns day first and month first, as [rows, columns, 2]. A gap is NaN."""
        columns = [_read(chunk, name, role, strict) for name, role in self.roles.items()]
        return np.stack(columns, axis=1)

    def times(self, values: Floats) -> Floats:
        """Combine [rows, columns] into seconds since 1970, or into steps of the last column."""
        if not self.counts_seconds:
            return _combined_counters(values)
        columns = list(zip(self.roles.values(), values.T, strict=True))
        times: Floats = np.zeros(len(values))
        if not self.has_dates:
            by_unit = dict(columns)
            days = by_unit.get("day", np.ones(len(values)))
            times = seconds_at(by_unit["year"], by_unit["month"], days)
        for role, column in columns:
            if role == "number":
                times = times + _in_day(column)
            else:
                times = times + column * _SECONDS.get(role, 0)
        return times

    def shown(self, time: float) -> str:
        if not self.counts_seconds:
            return f"{time:.15g}"
        stamp = str(np.datetime64(round(time), "s"))
        return stamp.removesuffix("T00:00:00").replace("T", " ")


def _combined_counters(values: Floats) -> Floats:
    """Combine columns such as a year and its week, the coarsest first, into one count."""
    times: Floats = values[:, 0]
    known = times[~np.isnan(times)]
    is_year_and_week = (known > 190000) & (known < 220000) & (known % 100 <= 53)  # As in 201952.
    if is_year_and_week.all():
        times = times // 100 * 53 + times % 100
    for finer in values.T[1:]:
        times = times * (np.nanmax(finer) - np.nanmin(finer) + 1) + finer
    return times


def _first_date_column(first: Chunk, channels: Sequence[str]) -> str | None:
    names: list[str] = first.table.column_names
    for name in names:
        if _holds_dates(first, name, respell=False):
            return name
    for name in names:
        if name not in channels and _holds_dates(first, name, respell=True):
            return name
    return None


def _in_day(values: Floats) -> Floats:
    """Convert 950 or 95000 to the seconds at 09:50. Spread any other count over the day."""
    low, high = np.nanmin(values), np.nanmax(values)
    if high < 100 or (values % 100 >= 60).any():
        return values * float(DAY / (high - low + 1))
    digits = values * (100 if high <= 2400 else 1)
    return digits // 10_000 * 3600 + digits // 100 % 100 * 60 + digits % 100


def _role(first: Chunk, name: str, respell: bool, after_date: bool) -> str | None:
    if not after_date and _holds_dates(first, name, respell):
        return "date"
    if _holds_times_of_day(first, name):
        return "time of day"
    return _UNITS.get(loose(name), "number") if _holds_numbers(first, name) else None


def _rest_of_the_day(first: Chunk, date: str) -> dict[str, str]:
    """Find the columns that tell the time of day, if `date` holds each day several times."""
    days = np.fmax(*_read(first, date, "date", strict=False).T)
    if (days % DAY > 0).any() or not (np.diff(days) == 0).any():
        return {}
    others = (name for name in first.table.column_names if name != date)
    roles = {name: _role(first, name, respell=False, after_date=True) for name in others}
    for name, role in roles.items():
        if role == "time of day":
            return {name: role}
    units = {name: role for name, role in roles.items() if role and role in _SECONDS}
    if "hour" in units.values():
        return units
    for name, role in roles.items():
        if role and loose(name).strip("<>") == "time":
            return {name: "number"}
    return {}


def _holds_dates(first: Chunk, name: str, respell: bool) -> bool:
    """Tell whether most cells are dates. With `respell`, forms such as 20160801 count too."""
    if _holds_times_of_day(first, name):
        return False
    if _is_mostly_dates(read_dates(first, name)):
        return True
    if not respell:
        return False
    dates = read_dates(respelled(first, name), name)
    if not _is_mostly_dates(dates):
        return False
    if not _holds_numbers(first, name):
        return True
    # Some numbers of six or eight digits look like dates, but hardly all of a column.
    if dates.other.any():
        return False
    if has_time_name(name):
        return True
    varies = len(np.unique(dates.in_either_order)) > 1
    return bool(varies and np.nanmax(read_numerals(first, name).values) > 1e6)


def _is_mostly_dates(dates: Dates) -> bool:
    return bool(np.mean(~np.isnan(dates.in_either_order)) > 0.5)


def _holds_times_of_day(first: Chunk, name: str) -> bool:
    column = arrays.whole(first.table[name])
    if not arrays.is_text(column):
        return str(column.type).startswith(("time32", "time64"))
    # 10.05.00 is a date too, unless the column has a 00 or a 30 for the month.
    as_date = read_dates(first, name).in_either_order
    dotted = arrays.matches(column, r"^\d\d?\.\d\d\.\d\d$")
    if dotted.any() and not np.isnan(as_date[dotted]).any():
        return False
    stamps = arrays.matches(column, r"^\d\d?:\d\d") | dotted
    return bool(stamps.mean() > 0.5)


def _holds_numbers(first: Chunk, name: str) -> bool:
    column = first.table[name]
    if not (arrays.is_text(column) or is_number_type(column.type)):
        return False
    numerals = read_numerals(first, name)
    return bool(np.isfinite(numerals.values).any() and not numerals.other.any())


def _read(chunk: Chunk, name: str, role: str, strict: bool) -> Floats:
    if role not in ("date", "time of day"):
        values = read_numerals(chunk, name).values
        values = np.where(np.isfinite(values), values, np.nan)
        return np.stack([values, values], axis=1)
    if role == "time of day":
        dates = read_dates(with_colons(chunk, name), name)
    else:
        dates = read_dates(chunk, name)
        if dates.other.any():
            dates = read_dates(respelled(chunk, name), name)
    if strict and dates.other.any():
        raise InputError(
            f"{cell(chunk, name, dates.other)} is not a {role}, unlike most of that column. "
            "Correct it, list it in data.missing, or name the column in data.ignore."
        )
    return np.stack([dates.seconds["dmy"], dates.seconds["mdy"]], axis=1)
