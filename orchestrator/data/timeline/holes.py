"""Which steps in time are holes: those well beyond the spacings that recur."""

import numpy as np

from orchestrator.data.columns.dates import DAY
from orchestrator.data.io.arrays import Floats, Mask

BEYOND = 3
"""A hole is more than so many times the longest spacing that recurs."""
_RECURS = 4
_LEAST_SHARE = 0.02
_HOUR = 3600
_WEEK_HOURS = 7 * 24


def longest_spacing(begins: Floats, steps: Floats, in_seconds: bool) -> float:
    """Return the longest of the steps that recur. `begins` has the time at which each begins."""
    begins, steps = begins[steps > 0], steps[steps > 0]
    if not len(steps):
        return np.inf
    # The median decides among a few steps, of which one hole would be over a tenth.
    longest = float(np.quantile(steps, 0.9 if len(steps) >= 20 else 0.5, method="lower"))
    while True:
        near = (steps > longest) & (steps <= BEYOND * longest)
        if len(np.unique(begins[near])) < _RECURS or near.mean() < _LEAST_SHARE:
            break
        longest = steps[near].max()
    long = steps > longest
    regular = _periodic(begins[long], steps[long], float(np.ptp(begins)))
    if in_seconds and np.median(steps) < DAY / 2 and np.ptp(begins) > DAY:
        regular |= _nights_and_weekends(begins, steps)[long]
    return float(steps[long][regular].max(initial=longest))


def _periodic(begins: Floats, steps: Floats, duration: float) -> Mask:
    """Mark steps of about one length that come at even intervals, such as each winter."""
    regular = np.zeros(len(steps), bool)
    order = np.argsort(steps)
    ascending = steps[order]
    jumps = np.flatnonzero(ascending[1:] > 1.1 * ascending[:-1]) + 1
    for alike in np.split(order, jumps):
        intervals = np.diff(np.unique(begins[alike]))
        if len(intervals) + 1 >= _RECURS and intervals.sum() > duration / 2:
            is_usual = np.abs(intervals / np.median(intervals) - 1) < 0.1
            regular[alike] = is_usual.mean() > 0.7
    return regular


def _nights_and_weekends(begins: Floats, steps: Floats) -> Mask:
    """Mark the steps over hours of the day, and days of the weekend, at which no row lies."""
    # The start and the end of each step, in hours since a Monday. 1970 began on a Thursday.
    since_monday = np.stack([begins, begins + steps]) / _HOUR + 3 * 24
    hour_of_week = np.floor(since_monday % _WEEK_HOURS).astype(int) % _WEEK_HOURS
    is_weekday = np.arange(7) < 5
    open_days = is_weekday | np.isin(np.arange(7), hour_of_week // 24)
    open_hours = np.isin(np.arange(24), hour_of_week % 24)
    open_before = np.append(0, np.outer(open_days, open_hours).cumsum())

    # Measure each step on a clock that runs only in the hours that are open.
    weeks = since_monday // _WEEK_HOURS
    start, end = weeks * open_before[-1] + open_before[hour_of_week] + since_monday % 1
    open_seconds = _HOUR * (end - start)
    closed: Mask = (open_seconds <= 2 * _HOUR) & (open_seconds < steps / 2)
    over_midnight = begins // DAY < (begins + steps) // DAY
    return closed if len(np.unique(begins[closed])) > 1 else closed & over_midnight
