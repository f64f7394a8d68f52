"""Putting rows in the order of their series and their times."""

from dataclasses import dataclass

import numpy as np

from orchestrator.data.io.arrays import Floats
from orchestrator.data.io.blocks import Array

CLOCK_CHANGE_S = 3600


@dataclass(frozen=True)
class Ordering:
    """A row without a time keeps its place among the others."""

    rows: Array
    """The source's rows, series by series and oldest first."""
    turned: bool
    """Whether a series has its newest row first."""
    ends: Array
    """Of each step from one time to the next within a series, its end's place in `rows`."""
    begins: Floats
    steps: Floats
    """Divided among the rows without a time that lie within."""
    back: Array
    """The source's rows that are earlier than one before them."""

    @classmethod
    def of(cls, times: Floats, series: Array, slack: float, sort: bool = False) -> "Ordering":
        """Time may go back by `slack`, as it does when summer time ends."""
        rows = np.lexsort((times, series)) if sort else np.argsort(series, kind="stable")
        ends, _, steps = _steps(times[rows], series[rows])
        owners, count = series[rows][ends], int(series.max()) + 1
        rises, falls = (np.bincount(owners[s], minlength=count) for s in (steps > 0, steps < 0))
        if (turned := falls > rises).any():
            rows = np.lexsort((np.where(turned[series], -1, 1) * np.arange(len(series)), series))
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
