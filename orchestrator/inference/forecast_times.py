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
from orchestrator.data.timeline import Timeline
from orchestrator.data.timeline.clock import Clock

_INSPECTED_ROWS = 1000
_RECENT_ROWS = 60
"""The rows at a series' end that tell its spacing."""
_MONTH = 365.25 / 12 * DAY
_OFFSET = re.compile(
    r":\d\d(?:\.\d+)? ?(?:Z|UTC|(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?)$"
)


def forecast_times(source: Source, encoder: SeriesEncoder) -> dict[str, pa.Array]:
    """Return the time columns, with `horizon` rows for each series that gets a forecast.

    There are none if the data does not say when its rows were recorded.
    """
    timeline = source.timeline
    assert timeline
    # One row shows no spacing, so that of the training data stands in.
    spacing = encoder.spacing if timeline.lengths.max() == 1 else timeline.spacing
    if spacing is None:
        return {}
    chunks = list(source.chunks())
    head = chunks[0].filter(np.arange(len(chunks[0])) < _INSPECTED_ROWS)
    names = list(pair_up(spacing.columns, head.table.column_names).values())
    has_empty_column = any(head.table[name].null_count == len(head) for name in names)
    if len(names) < len(spacing.columns) or has_empty_column:
        return {}

    clock = Clock.named(names, head)
    values = np.concatenate([clock.read(chunk, False) for chunk in chunks])[timeline.rows]
    series = _forecast_series(timeline, encoder.window)
    horizon, default_step = encoder.horizon, spacing.longest
    if list(clock.roles.values()) == ["time of day"]:
        seconds = _extrapolate_each(values[:, 0, 0], series, horizon, default_step)
        return {names[0]: pa.array(_stamps(seconds).strftime("%H:%M:%S"), pa.string())}
    if not clock.counts_seconds:
        return _following_counts(names, values[..., 0], series, horizon, default_step)

    # Day first or month first: take the reading that is a date in more rows, and more even.
    times = min(clock.times(values[..., 0]), clock.times(values[..., 1]), key=_unevenness)
    date_column = next((name for name, role in clock.roles.items() if role == "date"), None)
    zone = _zone(chunks, date_column, int(timeline.rows[-1])) if date_column else None
    calendar = _Calendar(times, zone, default_step)
    following = np.concatenate([calendar.following(times[rows], horizon) for rows in series])
    stamps = pd.DatetimeIndex(following, tz="UTC").tz_convert(zone)
    if date_column:
        return {date_column: _formatted_like(stamps, head, date_column)}
    # The date is spread over columns such as `year` and `month`.
    return {
        name: _number_column(getattr(stamps, role).to_numpy())
        for name, role in clock.roles.items()
        if role not in ("number", "time of day")
    }


def _forecast_series(timeline: Timeline, window: int) -> list[slice]:
    """Return the rows of each series that ends in a whole window."""
    ends = timeline.lengths.cumsum()
    starts = ends - timeline.lengths
    has_window = timeline.last_segments() >= window
    bounds = zip(starts[has_window], ends[has_window], strict=True)
    return [slice(start, end) for start, end in bounds]


class _Calendar:
    """Continues dates, past the days of the week and the times of day at which no row lies."""

    def __init__(self, times: Floats, zone: datetime.tzinfo | None, default_step: float) -> None:
        """`default_step` is for a series that is too short to show its own."""
        self._zone = zone
        self._default_step = default_step
        local = self._local(np.unique(times[~np.isnan(times)]))
        days = np.unique(local // DAY).astype(np.int64)
        weekdays_in_span = np.bincount(_weekday(np.arange(days[0], days[-1] + 1)), minlength=7)
        has_rows = np.isin(np.arange(7), _weekday(days))
        # One absent Wednesday is a holiday. One absent weekend is the rule.
        absences_needed = np.array([2, 2, 2, 2, 2, 1, 1])
        self._closed_days = ~has_rows & (weekdays_in_span >= absences_needed)
        self._times_of_day = np.unique(local % DAY)
        # Only times that come again on another day can be opening hours.
        self._keeps_hours = 1.2 * len(self._times_of_day) <= len(local)

    def following(self, times: Floats, count: int) -> np.ndarray:
        """Return the next times as datetime64 in UTC. Last rows without a time count as steps."""
        known = np.flatnonzero(~np.isnan(times))[-_RECENT_ROWS:]
        if not len(known):
            return np.full(count, np.datetime64("NaT", "us"))
        untimed = len(times) - 1 - known[-1]
        steps = untimed + count
        step = _usual_step(times[known], known, self._default_step)
        local = self._local(times[known])
        months = _following_months(local, step, steps) if step > 27 * DAY else None
        if months is not None:
            following = self._utc(months)
        elif step > 0.95 * DAY:
            whole_days = max(1, round(step / DAY)) * DAY
            if abs(step - whole_days) <= 3600:  # Summer time moves a day by an hour.
                step = whole_days
            following = self._utc(self._days(local[-1], step, steps))
        elif self._keeps_hours and _has_pauses(self._times_of_day, step):
            following = self._utc(self._opening_hours(local[-1], steps))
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
        """Convert seconds in UTC to seconds on the wall clock."""
        if self._zone is None:
            return times
        return _seconds(_stamps(times).tz_localize("UTC").tz_convert(self._zone).tz_localize(None))

    def _utc(self, local: Floats) -> Floats:
        if self._zone is None:
            return local
        summer = np.ones(len(local), bool)
        zoned = _stamps(local).tz_localize(self._zone, summer, nonexistent="shift_forward")
        return _seconds(zoned.tz_convert(None))


def _following_months(local: Floats, step: float, count: int) -> Floats | None:
    """Continue monthly times. Return None unless the rows keep one place in their months."""
    stamps = _stamps(local)
    months = round(step / _MONTH)
    if abs(step - months * _MONTH) > 4 * DAY:
        return None
    last = stamps[-1]
    months_ahead = range(months, months * (count + 1), months)
    day = int(stamps.day.max())
    keeps_its_day = (stamps.day == np.minimum(day, stamps.days_in_month)).all()
    if keeps_its_day and not stamps.is_month_end.all():
        following = [last + pd.DateOffset(months=n, day=day) for n in months_ahead]
        return _seconds(pd.DatetimeIndex(following))
    for offset in (pd.offsets.MonthEnd, pd.offsets.BMonthEnd, pd.offsets.BMonthBegin):
        if all(offset().is_on_offset(stamp) for stamp in stamps):
            return _seconds(pd.DatetimeIndex([last + offset(n) for n in months_ahead]))
    if np.ptp(np.diff(local)) == 0:  # The step is fixed, such as four weeks.
        return None
    return _seconds(pd.DatetimeIndex([last + pd.DateOffset(months=n) for n in months_ahead]))


def _has_pauses(times_of_day: Floats, step: float) -> bool:
    return bool(np.diff(times_of_day, append=times_of_day[0] + DAY).max() > 1.5 * step)


def _following_counts(
    names: Sequence[str], values: Floats, series: Sequence[slice], horizon: int, default_step: float
) -> dict[str, pa.Array]:
    """Continue columns of numbers. Each counts within the one before it, as weeks do in years."""
    if len(names) == 1 and _is_year_and_week(values[:, 0]):
        mondays = np.array([_monday(code) for code in values[:, 0]])
        following = _extrapolate_each(mondays, series, horizon, default_step=7)
        weeks = [datetime.date.fromordinal(round(day)).isocalendar() for day in following]
        return {names[0]: pa.array([100 * week.year + week.week for week in weeks])}

    # Read the columns as the digits of one count, continue that, and split it into digits again.
    lows = np.nanmin(values[:, 1:], axis=0)
    bases = np.nanmax(values[:, 1:], axis=0) - lows + 1
    counts = values[:, 0]
    for digit, low, base in zip(values.T[1:], lows, bases, strict=True):
        counts = counts * base + digit - low
    following = _extrapolate_each(counts, series, horizon, default_step)
    columns: list[Floats] = []
    for low, base in zip(lows[::-1], bases[::-1], strict=True):
        following, digit = np.divmod(following, base)
        columns.insert(0, digit + low)
    columns.insert(0, following)
    return {name: _number_column(column) for name, column in zip(names, columns, strict=True)}


def _extrapolate_each(
    values: Floats, series: Sequence[slice], count: int, default_step: float
) -> Floats:
    return np.concatenate([_extrapolated(values[rows], count, default_step) for rows in series])


def _extrapolated(values: Floats, count: int, default_step: float) -> Floats:
    known = np.flatnonzero(~np.isnan(values))[-_RECENT_ROWS:]
    if not len(known):
        return np.full(count, np.nan)
    ahead = len(values) - known[-1] + np.arange(count)
    return np.asarray(values[known[-1]] + _usual_step(values[known], known, default_step) * ahead)


def _usual_step(times: Floats, rows: np.ndarray, otherwise: float) -> float:
    steps = np.diff(times) / np.diff(rows)
    forward = steps[steps > 0]
    return float(np.quantile(forward, 0.5, method="lower")) if len(forward) else otherwise


def _is_year_and_week(codes: Floats) -> bool:
    """Tell whether the codes are such as 201952, which 202001 follows."""
    weeks = codes % 100
    return bool(((codes > 190000) & (codes < 220000) & (weeks >= 1) & (weeks <= 53)).all())


def _monday(code: float) -> float:
    year, week = divmod(int(code), 100)
    return datetime.date.fromisocalendar(year, 1, 1).toordinal() + 7.0 * (week - 1)


def _number_column(values: Floats) -> pa.Array:
    if (values % 1 == 0).all():
        return pa.array(values.astype(np.int64))
    return pa.array([float(f"{value:.13g}") for value in values], from_pandas=True)


def _unevenness(times: Floats) -> tuple[int, int]:
    """Count the rows that have no time, and the steps that are far from the median one."""
    steps = np.abs(np.diff(times[~np.isnan(times)]))
    steps = steps[steps > 0]
    odd = np.abs(steps / np.median(steps) - 1) > 0.2 if len(steps) else steps
    return int(np.isnan(times).sum()), int(odd.sum())


def _zone(chunks: Sequence[Chunk], name: str, row: int) -> datetime.tzinfo | None:
    """Return the time zone of a typed column, or the offset that is written in the given row."""
    for chunk in chunks:
        if row < len(chunk):
            break
        row -= len(chunk)
    cell = chunk.table[name][row].as_py()
    if isinstance(cell, datetime.datetime):
        return cell.tzinfo
    found = _OFFSET.search(cell) if isinstance(cell, str) else None
    if not found:
        return None
    offset = datetime.timedelta(hours=int(found["hours"] or 0), minutes=int(found["minutes"] or 0))
    return datetime.timezone(-offset if found["sign"] == "-" else offset)


def _formatted_like(stamps: pd.DatetimeIndex, first: Chunk, name: str) -> pa.Array:
    """Give the times the column's type if that is one for dates, and else make ISO 8601 text."""
    kind = first.table[name].type
    whole_days = bool(((stamps == stamps.normalize()) | stamps.isna()).all())
    if pa.types.is_timestamp(kind) or (pa.types.is_date(kind) and whole_days):
        return pa.array(stamps).cast(kind, safe=False)
    example = str(first.table[name].drop_null()[0].as_py())
    if whole_days and ":" not in example:
        form = "%Y-%m" if re.fullmatch(r"\d{4}-\d\d", example) else "%Y-%m-%d"
        return pa.array(stamps.strftime(form), pa.string(), from_pandas=True)
    texts = [None if pd.isna(stamp) else stamp.isoformat(sep=" ") for stamp in stamps]
    return pa.array(texts, pa.string())


def _weekday(days: np.ndarray) -> np.ndarray:
    """Return 0 for a Monday. The days count from 1 January 1970, a Thursday."""
    return np.asarray((days + 3) % 7)


def _stamps(seconds: Floats) -> pd.DatetimeIndex:
    return pd.DatetimeIndex(np.round(seconds * 1e6).astype("datetime64[us]"))


def _seconds(stamps: pd.DatetimeIndex) -> Floats:
    return np.asarray(stamps.as_unit("us").asi8 / 1e6)
