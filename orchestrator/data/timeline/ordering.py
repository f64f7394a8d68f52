"""Putting rows in the order of their series and times, and finding where the time starts again."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from orchestrator.data.io.arrays import Floats
from orchestrator.data.io.blocks import Array
from orchestrator.data.io.names import loose
from orchestrator.data.timeline.clock import Clock

CLOCK_CHANGE_S = 3600
_MOST_FALLS = 0.25
"""A time falls in at most this share of its steps, and a measurement in about half of them."""
_IN_A_YEAR = {"week": (52, 53), "period": (12, 13)}


@dataclass(frozen=True)
class Ordering:
    """An order of the rows, and the steps in time between them.

    A step goes from one time to the next within a series. A row without a time keeps its place.
    """

    rows: Array
    """The source's rows, series by series and oldest first."""
    turned: bool
    """Whether a series has its newest row first."""
    ends: Array
    """The place in `rows` at which each step ends."""
    begins: Floats
    """The time at which each step begins."""
    steps: Floats
    """The length of each step, divided among the rows without a time that lie within it."""
    back: Array
    """The source's rows that are earlier than one before them."""

    @classmethod
    def of(cls, times: Floats, series: Array, slack: float, sort: bool = False) -> "Ordering":
        """Order the rows. Time may go back by `slack`, as it does when summer time ends."""
        rows = np.lexsort((times, series)) if sort else np.argsort(series, kind="stable")
        ends, _, steps = _steps(times[rows], series[rows])
        series_of_step = series[rows][ends]
        count = int(series.max()) + 1
        rises = np.bincount(series_of_step[steps > 0], minlength=count)
        falls = np.bincount(series_of_step[steps < 0], minlength=count)
        turned = falls > rises
        if turned.any():
            direction = np.where(turned[series], -1, 1)
            rows = np.lexsort((direction * np.arange(len(series)), series))
        ends, begins, steps = _steps(times[rows], series[rows])
        falling = steps < 0
        # The clock is put back once, and not again within that hour.
        again = falling & np.append(False, falling[:-1])
        back = rows[ends[(steps < -slack) | again]]
        if falling.sum() > max(2, len(steps) / 100):
            back = rows[ends[falling]]
        return cls(rows, bool(turned.any()), ends, begins, steps, back)

    @property
    def repeats(self) -> int:
        return int(np.count_nonzero(self.steps == 0))

    def repeats_over(self, share: float) -> bool:
        """Tell whether more than this share of the steps stay at the same time."""
        return self.repeats > max(2, share * len(self.steps))

    @property
    def usual_step(self) -> float:
        forward = self.steps[self.steps > 0]
        return float(np.median(forward)) if len(forward) else np.inf

    @property
    def unevenness(self) -> float:
        return float(self.steps.max(initial=0)) / self.usual_step


def _steps(times: Floats, series: Array) -> tuple[Array, Floats, Floats]:
    known = np.flatnonzero(~np.isnan(times))
    within = np.diff(series[known]) == 0
    steps = np.diff(times[known]) / np.diff(known)
    return known[1:][within], times[known[:-1]][within], steps[within]


def starts_again(clock: Clock, ordering: Ordering, others: Sequence[Ordering]) -> bool:
    """Tell a time that starts again from a calendar's cycle, and from a column that is no time.

    `others` are the orders by the table's other clocks.
    """
    if clock.is_cyclic or not 0 < len(ordering.back) <= _MOST_FALLS * len(ordering.steps):
        return False
    last_before_a_fall = ordering.begins[ordering.steps < 0]
    ends_of_a_year = _IN_A_YEAR.get(loose(clock.first_column), ())
    if np.isin(last_before_a_fall, ends_of_a_year).all():
        return False
    return not any(_rises_at(other, ordering) for other in others)


def _rises_at(coarser: Ordering, ordering: Ordering) -> bool:
    """Tell whether one time rises wherever the other falls, as the year does for its weeks."""
    rising = coarser.rows[coarser.ends[coarser.steps > 0]]
    return not len(coarser.back) and bool(np.isin(ordering.back, rising).all())
