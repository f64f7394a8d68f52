"""Dates and times from cells, as seconds since 1970 in UTC."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.columns.numerals import TICKS_PER_SECOND
from orchestrator.data.io import Chunk, arrays
from orchestrator.data.io.arrays import Floats, Mask
from orchestrator.data.io.cells import NO_NUMBER
from orchestrator.errors import InputError

DAY = 86_400
_MONTHS = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"]
_NAME = rf"(?P<name>{'|'.join(_MONTHS)})(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_YEAR = r"(?P<year>\d{4}|\d\d)"
_CLOCK = (
    r"(?P<hour>\d\d?):(?P<minute>[0-5]\d)(?::(?P<second>[0-6]\d(?:\.\d+)?))? ?(?P<half>[ap]m)? ?"
    r"(?:z|utc|gmt)?(?:(?P<zone>[-+]\d\d):?(?P<zone_minute>\d\d)?)?"
)
_DAYS = (
    r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)",
    rf"(?P<one>\d\d?)[-/](?P<two>\d\d?)[-/]{_YEAR}",
    r"(?P<day>\d\d?)\. ?(?P<month>\d\d?)\. ?(?P<year>\d{4})",
    r"(?P<day>\d\d)\.(?P<month>\d\d)\.(?P<year>\d\d)",
    rf"{_WEEKDAY}(?P<day>\d\d?)(?:st|nd|rd|th|\.)?[ -]?{_NAME},?[ -]?{_YEAR}",
    rf"{_WEEKDAY}{_NAME} (?P<day>\d\d?)(?:st|nd|rd|th)?,? {_YEAR}",
    r"(?P<year>(?:1\d|2[01])\d\d)-(?P<month>\d\d)",
)
_FORMS = (*(rf"^{day}(?:(?:t|,? +){_CLOCK})?$" for day in _DAYS), f"^{_CLOCK}$")
_LIKELY = rf"^\d+[-/.] ?\d+[-/.]|^\d{{4}}-\d\d$|^\d\d?:\d\d|({'|'.join(_MONTHS)}).*\d\d"


@dataclass(frozen=True)
class Dates:
    """The cells of a column, read as dates."""

    seconds: dict[str, Floats]
    """The times when read day first (`dmy`) and month first (`mdy`), or NaN for no such date."""
    other: Mask
    """The cells that hold something else than a date."""

    @property
    def in_either_order(self) -> Floats:
        """The time of each cell that is a date in some order. Of two readings, it is the later."""
        return np.fmax(self.seconds["dmy"], self.seconds["mdy"])

    @property
    def doubtful(self) -> Mask:
        return np.abs(self.seconds["dmy"] - self.seconds["mdy"]) > 0


def is_date_type(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind) or pa.types.is_time(kind))


def read_dates(chunk: Chunk, name: str) -> Dates:
    column = arrays.whole(chunk.table[name])
    if not arrays.is_text(column):
        seconds = _typed(column) if is_date_type(column.type) else np.full(len(column), np.nan)
        return Dates({"dmy": seconds, "mdy": seconds}, np.isnan(seconds) & arrays.present(column))
    spellings, places = arrays.distinct(column)
    lower = pc.utf8_lower(spellings)
    both = _parse(lower if chunk.style.format > 1 else _as_in_format_1(lower))
    known_order = chunk.style.date_orders.get(name)
    if known_order:
        both = dict.fromkeys(both, both[known_order])
    other = np.isnan(both["dmy"]) & np.isnan(both["mdy"]) & ~arrays.among(lower, sorted(NO_NUMBER))
    by_row = {order: np.append(seconds, np.nan)[places] for order, seconds in both.items()}
    return Dates(by_row, np.append(other, False)[places])


def serial_seconds(days: Floats) -> Floats:
    """Convert the days since 1900 that a spreadsheet keeps behind its dates."""
    return (days - 25_569) * DAY


def doubtful_order(where: str) -> InputError:
    return InputError(
        f"{where} has either the day or the month first, and the data does not show which. "
        "Set data.date_order to dmy or mdy, or write dates as 2024-01-31."
    )


def seconds_at(year: Floats, month: Floats, day: Floats) -> Floats:
    """Return the seconds since 1970 at the start of each day, or NaN if there is no such day."""
    count = np.nan_to_num(12 * (year - 1970) + month - 1).clip(-1e9, 1e9)
    months = count.astype(np.int64).astype("datetime64[M]")
    first_day = months.astype("datetime64[D]").astype(np.int64)
    days_in_month = (months + 1).astype("datetime64[D]").astype(np.int64) - first_day
    valid = np.isfinite(year) & (month >= 1) & (month <= 12) & (day >= 1) & (day <= days_in_month)
    return np.where(valid, DAY * (first_day + day - 1), np.nan)


def _as_in_format_1(spellings: pa.Array) -> pa.Array:
    """Respell dates as format 1 read them: months lie in 1900 to 2099, and 0024 is 2024."""
    for pattern, replacement in {
        r"^(1[0-8]|21)\d\d-\d\d$": "no date",
        r"^00(69|[7-9]\d)([-/.])": r"19\1\2",
        r"^00(\d\d)([-/.])": r"20\1\2",
    }.items():
        spellings = pc.replace_substring_regex(spellings, pattern, replacement)
    return spellings


def _typed(column: pa.Array) -> Floats:
    per_second = TICKS_PER_SECOND[getattr(column.type, "unit", "ms")]
    ticks = arrays.floats(column.view(pa.int32() if column.type.bit_width == 32 else pa.int64()))
    return ticks * DAY if pa.types.is_date32(column.type) else ticks / per_second


def _parse(spellings: pa.Array) -> dict[str, Floats]:
    both = {order: np.full(len(spellings), np.nan) for order in ("dmy", "mdy")}
    pending = np.flatnonzero(arrays.matches(spellings, _LIKELY))
    for form in _FORMS:
        if len(pending) == 0:
            break
        found = pc.extract_regex(spellings.take(arrays.to_arrow(pending)), form)
        fits = arrays.present(found)
        fields = _fields(found.drop_null())
        day_first = month_first = fields
        if "one" in fields:
            day_first = fields | {"day": fields["one"], "month": fields["two"]}
            month_first = fields | {"day": fields["two"], "month": fields["one"]}
        both["dmy"][pending[fits]] = _seconds(day_first)
        both["mdy"][pending[fits]] = _seconds(month_first)
        pending = pending[~fits]
    return both


def _fields(found: pa.StructArray) -> dict[str, Floats]:
    """Convert the groups of a matched pattern to numbers, with NaN for one that a cell lacks."""
    text = arrays.struct_fields(found)
    fields = {}
    for name, column in text.items():
        if name == "name":
            fields["month"] = arrays.floats(pc.index_in(column, arrays.texts(_MONTHS))) + 1
        elif name == "half":
            fields["half"] = arrays.floats(pc.index_in(column, arrays.texts(["am", "pm"])))
        else:
            fields[name] = arrays.floats(arrays.without(column, arrays.among(column, [""])))
    if "year" in fields:
        year, short = fields["year"], arrays.matches(text["year"], r"^\d\d$")
        fields["year"] = np.where(short, year + np.where(year < 69, 2000, 1900), year)
    return fields


def _seconds(fields: dict[str, Floats]) -> Floats:
    hour, minute, second, zone, zone_minute = (
        np.nan_to_num(fields[name]) for name in ("hour", "minute", "second", "zone", "zone_minute")
    )
    hour = np.where(np.isnan(fields["half"]), hour, hour % 12 + 12 * fields["half"])
    clock = 3600 * (hour - zone) + 60 * (minute - np.copysign(zone_minute, zone)) + second
    if "year" in fields:
        clock += seconds_at(fields["year"], fields["month"], fields.get("day", np.ones_like(hour)))
    return np.where(hour <= 24, clock, np.nan)
