"""The times of a forecast's rows, which continue each series as it is spaced."""

import datetime
import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from orchestrator.data.columns.dates import DAY
from orchestrator.data.io import Chunk
from orchestrator.data.io.arrays import Floats
from orchestrator.data.io.names import pair_up
from orchestrator.data.kinds.base import Source
from orchestrator.data.kinds.series import SeriesEncoder
from orchestrator.data.timeline.clock import Clock

_LOOKED_AT = 1000
_RECENT = 60
"""The rows at a series' end that tell its spacing."""
_MONTH = 365.25 / 12 * DAY
_OFFSET = re.compile(
    r":\d\d(?:\.\d+)? ?(?:Z|UTC|(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)$"
)


def forecast_times(source: Source, encoder: SeriesEncoder) -> dict[str, pa.Array]:
    """By column, `horizon` rows for each series that gets a forecast. Empty without a clock."""
    timeline = source.timeline
    assert timeline
    chunks, spacing = list(source.chunks()), timeline.spacing
    if timeline.lengths.max() == 1:  # One row shows no spacing.
        spacing = encoder.spacing
    if spacing is None:
        return {}
    first = chunks[0].filter(np.arange(len(chunks[0])) < _LOOKED_AT)
    names = list(pair_up(spacing.columns, first.table.column_names).values())
    if len(names) < len(spacing.columns) or any(
        first.table[n].null_count == len(first) for n in names
    ):
        return {}
    clock = Clock.named(names, first)
    values = np.concatenate([clock.read(chunk, False) for chunk in chunks])[timeline.rows]
    ends = timeline.lengths.cumsum()
    ready = timeline.last_segments() >= encoder.window
    series = [
        slice(end - n, end) for end, n in zip(ends[ready], timeline.lengths[ready], strict=True)
    ]
    if list(clock.roles.values()) == ["time of day"]:
        seconds = [
            _continued(values[own, 0, 0], encoder.horizon, spacing.longest) for own in series
        ]
        return {
            names[0]: pa.array(_stamps(np.concatenate(seconds)).strftime("%H:%M:%S"), pa.string())
        }
    if not clock.counts_seconds:
        return _counts(names, values[..., 0], series, encoder.horizon, spacing.longest)
    # Day first or month first: the reading that is a date in more rows, and more evenly spaced.
    times = min((clock.times(values[..., order]) for order in (0, 1)), key=_unevenness)
    date = next((name for name, role in clock.roles.items() if role == "date"), None)
    zone = _zone(chunks, date, int(timeline.rows[-1])) if date else None
    calendar = _Calendar(times, zone, spacing.longest)
    stamps = pd.DatetimeIndex(
        np.concatenate([calendar.following(times[own], encoder.horizon) for own in series]),
        tz="UTC",
    ).tz_convert(zone)
    if date:
        return {date: _like(stamps, first, date)}
    units = {
        name: role for name, role in clock.roles.items() if role not in ("number", "time of day")
    }
    return {name: _numbers(getattr(stamps, unit).to_numpy()) for name, unit in units.items()}


class _Calendar:
    """Continues dates, past the days of the week and the times of day at which no row lies."""

    def __init__(self, times: Floats, zone: datetime.tzinfo | None, usual: float) -> None:
        """`usual` is the step for a series that is too short to show its own."""
        self._zone, self._usual = zone, usual
        local = self._local(np.unique(times[~np.isnan(times)]))
        days = np.unique(local // DAY).astype(np.int64)
        passed = np.bincount(_weekday(np.arange(days[0], days[-1] + 1)), minlength=7)
        seen = np.isin(np.arange(7), _weekday(days))
        # One absent Wednesday is a holiday. One absent weekend is the rule.
        self._closed_days = ~seen & (passed >= np.array([2, 2, 2, 2, 2, 1, 1]))
        self._times_of_day = np.unique(local % DAY)
        # Only times that come again on another day can be opening hours.
        self._keeps_hours = 1.2 * len(self._times_of_day) <= len(local)

    def following(self, times: Floats, count: int) -> np.ndarray:
        """As datetime64 in UTC. Rows at the end that have no time count as steps."""
        known = np.flatnonzero(~np.isnan(times))[-_RECENT:]
        if not len(known):
            return np.full(count, np.datetime64("NaT", "us"))
        untimed = len(times) - 1 - known[-1]
        steps = untimed + count
        step = _usual_step(times[known], known, self._usual)
        local = self._local(times[known])
        if step > 27 * DAY and (months := _months(local, step, steps)) is not None:
            following = self._universal(months)
        elif step > 0.95 * DAY:
            whole_days = max(1, round(step / DAY)) * DAY
            step = whole_days if abs(step - whole_days) <= 3600 else step
            following = self._universal(self._days(local[-1], step, steps))
        elif self._keeps_hours and _has_pauses(self._times_of_day, step):
            following = self._universal(self._opening_hours(local[-1], steps))
        else:
            following = self._around_the_clock(times[known[-1]], step, steps)
        return np.round(following[untimed:] * 1e6).astype("datetime64[us]")

    def _days(self, last: float, step: float, count: int) -> Floats:
        if step != DAY:
            return last + step * np.arange(1, count + 1)
        days: Floats = last + DAY * np.arange(1, 7 * count + 1, dtype=np.float64)
        return np.asarray(days[self._is_open(days)][:count])

    def _opening_hours(self, last: float, count: int) -> Floats:
        days = last // DAY + np.arange(7 * (count // len(self._times_of_day) + 2))
        times: Floats = (DAY * days[:, None] + self._times_of_day).ravel()
        return np.asarray(times[(times > last) & self._is_open(times)][:count])

    def _around_the_clock(self, last: float, step: float, count: int) -> Floats:
        if not self._closed_days.any():
            return last + step * np.arange(1, count + 1)
        following: list[float] = []
        while len(following) < count:
            last += step
            while not self._is_open(self._local(np.array([last])))[0]:
                last += DAY
            following.append(last)
        return np.array(following)

    def _is_open(self, local: Floats) -> np.ndarray:
        return np.asarray(~self._closed_days[_weekday((local // DAY).astype(np.int64))])

    def _local(self, times: Floats) -> Floats:
        """Seconds as the wall clock shows them."""
        if self._zone is None:
            return times
        return _seconds(_stamps(times).tz_localize("UTC").tz_convert(self._zone).tz_localize(None))

    def _universal(self, local: Floats) -> Floats:
        if self._zone is None:
            return local
        summer = np.ones(len(local), bool)
        zoned = _stamps(local).tz_localize(self._zone, summer, nonexistent="shift_forward")
        return _seconds(zoned.tz_convert(None))


def _months(local: Floats, step: float, count: int) -> Floats | None:
    """None unless the rows keep one place in their months."""
    stamps, months = _stamps(local), round(step / _MONTH)
    if abs(step - months * _MONTH) > 4 * DAY:
        return None
    last, numbers = stamps[-1], range(months, months * (count + 1), months)
    day = int(stamps.day.max())
    if (
        not stamps.is_month_end.all()
        and (stamps.day == np.minimum(day, stamps.days_in_month)).all()
    ):
        following = [last + pd.DateOffset(months=n, day=day) for n in numbers]
        return _seconds(pd.DatetimeIndex(following))
    for offset in (pd.offsets.MonthEnd, pd.offsets.BMonthEnd, pd.offsets.BMonthBegin):
        if all(map(offset().is_on_offset, stamps)):
            return _seconds(pd.DatetimeIndex([last + offset(n) for n in numbers]))
    if np.ptp(np.diff(local)) == 0:  # Such as every four weeks.
        return None
    return _seconds(pd.DatetimeIndex([last + pd.DateOffset(months=n) for n in numbers]))


def _has_pauses(times_of_day: Floats, step: float) -> bool:
    return bool(np.diff(times_of_day, append=times_of_day[0] + DAY).max() > 1.5 * step)


def _counts(
    names: Sequence[str], values: Floats, series: Sequence[slice], horizon: int, usual: float
) -> dict[str, pa.Array]:
    """Of a clock of numbers. Each further column counts within the one before, as weeks do."""
    if len(names) == 1 and _is_year_and_week(values[:, 0]):
        mondays = np.array([_monday(code) for code in values[:, 0]])
        following = np.concatenate([_continued(mondays[own], horizon, 7) for own in series])
        weeks = [datetime.date.fromordinal(round(day)).isocalendar() for day in following]
        return {names[0]: pa.array([100 * week.year + week.week for week in weeks])}
    lows = np.nanmin(values[:, 1:], axis=0)
    sizes = np.nanmax(values[:, 1:], axis=0) - lows + 1
    counts = values[:, 0]
    for minor, low, size in zip(values.T[1:], lows, sizes, strict=True):
        counts = counts * size + minor - low
    following = np.concatenate([_continued(counts[own], horizon, usual) for own in series])
    columns = []
    for low, size in zip(lows[::-1], sizes[::-1], strict=True):
        following, minor = np.divmod(following, size)
        columns.append(minor + low)
    return dict(zip(names, map(_numbers, [following, *reversed(columns)]), strict=True))


def _continued(values: Floats, count: int, usual: float) -> Floats:
    known = np.flatnonzero(~np.isnan(values))[-_RECENT:]
    if not len(known):
        return np.full(count, np.nan)
    ahead = len(values) - known[-1] + np.arange(count)
    return np.asarray(values[known[-1]] + _usual_step(values[known], known, usual) * ahead)


def _usual_step(times: Floats, rows: np.ndarray, otherwise: float) -> float:
    steps = np.diff(times) / np.diff(rows)
    forward = steps[steps > 0]
    return float(np.quantile(forward, 0.5, method="lower")) if len(forward) else otherwise


def _is_year_and_week(codes: Floats) -> bool:
    """Such as 201952, which 202001 follows."""
    weeks = codes % 100
    return bool(((codes > 190000) & (codes < 220000) & (weeks >= 1) & (weeks <= 53)).all())


def _monday(code: float) -> float:
    year, week = divmod(int(code), 100)
    return datetime.date.fromisocalendar(year, 1, 1).toordinal() + 7.0 * (week - 1)


def _numbers(values: Floats) -> pa.Array:
    if (values % 1 == 0).all():
        return pa.array(values.astype(np.int64))
    return pa.array([float(f"{value:.13g}") for value in values], from_pandas=True)


def _unevenness(times: Floats) -> tuple[int, int]:
    steps = np.abs(np.diff(times[~np.isnan(times)]))
    steps = steps[steps > 0]
    odd = np.abs(steps / np.median(steps) - 1) > 0.2 if len(steps) else steps
    return int(np.isnan(times).sum()), int(odd.sum())


def _zone(chunks: Sequence[Chunk], name: str, row: int) -> datetime.tzinfo | None:
    """That of a typed column, or the offset that is written in the given row."""
    for chunk in chunks:
        if row < len(chunk):
            break
        row -= len(chunk)
    cell = chunk.table[name][row].as_py()
    if isinstance(cell, datetime.datetime):
        return cell.tzinfo
    if not isinstance(cell, str) or not (found := _OFFSET.search(cell)):
        return None
    offset = datetime.timedelta(hours=int(found["hours"] or 0), minutes=int(found["minutes"] or 0))
    return datetime.timezone(-offset if found["sign"] == "-" else offset)


def _like(stamps: pd.DatetimeIndex, first: Chunk, name: str) -> pa.Array:
    """In the column's type if that is one for dates, and else as ISO 8601 text."""
    kind = first.table[name].type
    whole_days = bool(((stamps == stamps.normalize()) | stamps.isna()).all())
    if pa.types.is_timestamp(kind) or (pa.types.is_date(kind) and whole_days):
        return pa.array(stamps).cast(kind, safe=False)
    example = str(first.table[name].drop_null()[0].as_py())
    if whole_days and ":" not in example:
        form = "%Y-%m" if re.fullmatch(r"\d{4}-\d\d", example) else "%Y-%m-%d"
        return pa.array(stamps.strftime(form), pa.string(), from_pandas=True)
    return pa.array([None if pd.isna(s) else s.isoformat(sep=" ") for s in stamps], pa.string())


def _weekday(days: np.ndarray) -> np.ndarray:
    """0 for Monday. The days count from a Thursday, 1 January 1970."""
    return np.asarray((days + 3) % 7)


def _stamps(seconds: Floats) -> pd.DatetimeIndex:
    return pd.DatetimeIndex(np.round(seconds * 1e6).astype("datetime64[us]"))


def _seconds(stamps: pd.DatetimeIndex) -> Floats:
    return np.asarray(stamps.as_unit("us").asi8 / 1e6)
