"""The columns that say when a row was recorded."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from orchestrator.data.columns.dates import DAY, read_dates, seconds_at
from orchestrator.data.columns.numerals import cell, is_number_type, read_numerals
from orchestrator.data.io import Chunk, arrays
from orchestrator.data.io.arrays import Floats
from orchestrator.data.io.names import loose, match_column
from orchestrator.data.timeline.spellings import respelled, with_colons
from orchestrator.errors import InputError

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
    roles: Mapping[str, str]
    """By column: `date`, `time of day`, a unit such as `year`, or `number`."""

    @classmethod
    def named(cls, names: Sequence[str], first: Chunk) -> "Clock":
        roles: dict[str, str] = {}
        for name in names:
            column = match_column(name, first.table.column_names, "data.time")
            role = _role(first, column, True, "date" in roles.values())
            if role is None:
                raise InputError(f"data.time: {column!r} holds neither dates, times nor numbers.")
            roles[column] = role
        return cls(roles)

    @classmethod
    def candidates(cls, first: Chunk, channels: Sequence[str]) -> list["Clock"]:
        """The first column of dates, or else the numbers whose names suggest time."""
        names = first.table.column_names
        tries = [(name, False) for name in names] + [(n, True) for n in names if n not in channels]
        dates = (name for name, respell in tries if _holds_dates(first, name, respell))
        if date := next(dates, None):
            return [cls({date: "date"} | _rest_of_the_day(first, date))]
        numbers = [name for name in names if _holds_numbers(first, name)]
        units = {_UNITS[loose(name)]: name for name in numbers if loose(name) in _UNITS}
        if "hour" not in units:  # then `min` stands beside a `max`
            units.pop("minute", None)
        calendar = [cls({name: unit for unit, name in units.items()})]
        single = [cls({name: "number"}) for name in numbers if has_time_name(name)]
        return calendar * ({"year", "month"} <= units.keys()) + single[:4]

    def __str__(self) -> str:
        return " with ".join(map(repr, self.roles))

    @property
    def has_dates(self) -> bool:
        return "date" in self.roles.values()

    @property
    def counts_seconds(self) -> bool:
        return self.has_dates or {"year", "month"} <= set(self.roles.values())

    @property
    def is_cyclic(self) -> bool:
        """Whether it is its nature to start again, as the hour does."""
        return not self.counts_seconds and bool(_CYCLIC.match(loose(next(iter(self.roles)))))

    def read(self, chunk: Chunk, strict: bool) -> Floats:
        """[rows, columns, 2]: read day first, and month first. NaN for a missing cell."""
        return np.stack([_read(chunk, *each, strict) for each in self.roles.items()], axis=1)

    def times(self, values: Floats) -> Floats:
        """From [rows, columns] to [rows]: in seconds since 1970, or in the last column's steps."""
        columns = list(zip(self.roles.values(), values.T, strict=True))
        if not self.counts_seconds:
            times: Floats = columns[0][1]
            known = times[~np.isnan(times)]
            if ((known > 190000) & (known < 220000) & (known % 100 <= 53)).all():  # 201952, 202001
                times = times // 100 * 53 + times % 100
            for _, minor in columns[1:]:  # Such as the week, after the year.
                times = times * (np.nanmax(minor) - np.nanmin(minor) + 1) + minor
            return times
        times = np.zeros(len(values))
        if not self.has_dates:
            unit = dict(columns)
            times = seconds_at(unit["year"], unit["month"], unit.get("day", times + 1))
        for role, column in columns:
            times = times + (
                _in_day(column) if role == "number" else column * _SECONDS.get(role, 0)
            )
        return times

    def shown(self, time: float) -> str:
        if not self.counts_seconds:
            return f"{time:.15g}"
        stamp = str(np.datetime64(round(time), "s"))
        return stamp.removesuffix("T00:00:00").replace("T", " ")


def _in_day(values: Floats) -> Floats:
    """In seconds: 950 or 95000 for 09:50. Any other count, such as of half hours, fills the day."""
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
    """Where a column holds whole days, several times each, another may tell the hour."""
    days = np.fmax(*_read(first, date, "date", strict=False).T)
    if (days % DAY > 0).any() or not (np.diff(days) == 0).any():
        return {}
    others = (name for name in first.table.column_names if name != date)
    roles = {name: _role(first, name, False, True) for name in others}
    if time := next((name for name, role in roles.items() if role == "time of day"), None):
        return {time: "time of day"}
    units = {name: role for name, role in roles.items() if role and role in _SECONDS}
    digits = [n for n, role in roles.items() if role and loose(n).strip("<>") == "time"]
    return units if "hour" in units.values() else dict.fromkeys(digits[:1], "number")


def _holds_dates(first: Chunk, name: str, respell: bool) -> bool:
    if _holds_times_of_day(first, name):
        return False
    for chunk in (first, *[respelled(first, name)] * respell):
        dates = read_dates(chunk, name)
        seconds = np.fmax(*dates.seconds.values())
        # Some numbers of six or eight digits look like dates, but hardly all of a column.
        is_number = chunk is not first and _holds_numbers(first, name)
        if np.mean(~np.isnan(seconds)) > 0.5 and not (is_number and dates.other.any()):
            if not is_number or has_time_name(name):
                return True
            return bool(
                len(np.unique(seconds)) > 1 and np.nanmax(read_numerals(first, name).values) > 1e6
            )
    return False


def _holds_times_of_day(first: Chunk, name: str) -> bool:
    column = arrays.whole(first.table[name])
    if not arrays.is_text(column):
        return str(column.type).startswith(("time32", "time64"))
    # 10.05.00 is a date too, unless the column has a 00 or a 30 for the month.
    as_date = np.fmax(*read_dates(first, name).seconds.values())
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
        return np.stack([np.where(np.isfinite(values), values, np.nan)] * 2, axis=1)
    dates = read_dates(chunk, name) if role == "date" else None
    if dates is None or dates.other.any():
        dates = read_dates((respelled if dates else with_colons)(chunk, name), name)
    if strict and dates.other.any():
        raise InputError(
            f"{cell(chunk, name, dates.other)} is not a {role}, unlike most of that column. "
            "Correct it, list it in data.missing, or name the column in data.ignore."
        )
    return np.stack([dates.seconds["dmy"], dates.seconds["mdy"]], axis=1)
