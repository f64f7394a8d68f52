"""Telling a time that starts again from a calendar's cycle, and from a column that is no time."""

from collections.abc import Sequence

import numpy as np

from orchestrator.data.io.names import loose
from orchestrator.data.timeline.clock import Clock
from orchestrator.data.timeline.ordering import Ordering

_MOST_FALLS = 0.25
"""Of a time's steps. A measurement that only has such a name falls in half of them."""
_IN_A_YEAR = {"week": (52, 53), "period": (12, 13)}


def starts_again(clock: Clock, ordering: Ordering, others: Sequence[Ordering]) -> bool:
    """`others` are the orders by the table's other clocks."""
    if clock.is_cyclic or not 0 < len(ordering.back) <= _MOST_FALLS * len(ordering.steps):
        return False
    last_before_a_fall = ordering.begins[ordering.steps < 0]
    if np.isin(last_before_a_fall, _IN_A_YEAR.get(loose(next(iter(clock.roles))), ())).all():
        return False
    return not any(_rises_at(other, ordering) for other in others)


def _rises_at(coarser: Ordering, ordering: Ordering) -> bool:
    """As the year does where its periods begin again."""
    rising = coarser.rows[coarser.ends[coarser.steps > 0]]
    return not len(coarser.back) and bool(np.isin(ordering.back, rising).all())
