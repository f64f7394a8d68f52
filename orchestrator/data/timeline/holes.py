"""Which steps in time are holes: those well beyond the spacings that recur."""

import numpy as np

from orchestrator.data.columns.dates import DAY
from orchestrator.data.io.arrays import Floats, Mask

BEYOND = 3
"""A hole is more than so many times the longest spacing that recurs."""
_RECURS = 4
_LEAST_SHARE = 0.02
_HOUR = 3600


def longest_spacing(begins: Floats, steps: Floats, in_seconds: bool) -> float:
    """Of the steps that recur, each given with the time at which it begins."""
    begins, steps = begins[steps > 0], steps[steps > 0]
    if not len(steps):
        return np.inf
    # The median decides among a few steps, of which one hole would be over a tenth.
    longest = float(np.quantile(steps, 0.9 if len(steps) >= 20 else 0.5, method="lower"))
    while (near := (steps > longest) & (steps <= BEYOND * longest)).any():
        if len(np.unique(begins[near])) < _RECURS or near.mean() < _LEAST_SHARE:
            break
        longest = steps[near].max()
    long = steps > longest
    regular = _periodic(begins[long], steps[long], float(np.ptp(begins)))
    if in_seconds and np.median(steps) < DAY / 2 and np.ptp(begins) > DAY:
        regular |= _nights_and_weekends(begins, steps)[long]
    return float(steps[long][regular].max(initial=longest))


def _periodic(begins: Floats, steps: Floats, duration: float) -> Mask:
    """Steps of about one length that come at even intervals throughout, such as each winter."""
    regular = np.zeros(len(steps), bool)
    order = np.argsort(steps)
    for alike in np.split(order, np.flatnonzero(steps[order][1:] > 1.1 * steps[order][:-1]) + 1):
        intervals = np.diff(np.unique(begins[alike]))
        if len(intervals) + 1 >= _RECURS and intervals.sum() > duration / 2:
            regular[alike] = np.mean(np.abs(intervals / np.median(intervals) - 1) < 0.1) > 0.7
    return regular


def _nights_and_weekends(begins: Floats, steps: Floats) -> Mask:
    """Steps over the hours of the day, and the days of the weekend, at which no row lies."""
    since_monday = np.stack([begins, begins + steps]) / _HOUR + 72
    hours = np.floor(since_monday % 168).astype(int) % 168
    days = np.isin(np.arange(7), hours // 24) | (np.arange(7) < 5)
    is_open = np.outer(days, np.isin(np.arange(24), hours % 24)).ravel()
    before = np.append(0, is_open.cumsum())
    elapsed = since_monday // 168 * before[-1] + before[hours] + since_monday % 1
    open_s = _HOUR * (elapsed[1] - elapsed[0])
    closed: Mask = (open_s <= 2 * _HOUR) & (open_s < steps / 2)
    over_midnight = begins // DAY < (begins + steps) // DAY
    return closed if len(np.unique(begins[closed])) > 1 else closed & over_midnight
