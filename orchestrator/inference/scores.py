"""Metrics over rows that several processes have scored."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from orchestrator.task import Batch, Task
from orchestrator.training.batches import rows_of
from orchestrator.training.distributed import ProcessGroup
from orchestrator.training.evaluation import Observations, checked, evaluate
from orchestrator.training.meter import Meter, Totals


class Share(NamedTuple):
    """What `evaluate` gathers from each worker."""

    totals: Totals
    observed: Observations
    rows: int


@dataclass(frozen=True)
class _Finished(ProcessGroup):
    shares: Sequence[Share] = ()

    def gather(self, value: Any) -> list[Any]:
        return [value, *self.shares]


def score(task: Task, batches: Iterable[Batch]) -> Share:
    meter, rows = Meter(), 0
    observed = defaultdict(list)
    for batch in batches:
        count = rows_of(batch)
        step = checked(task.step(batch), count)
        meter.add(step)
        rows += count
        for name, values in step.observed.items():
            observed[name].append(tuple(value.cpu() for value in values))
    if "auc" in observed and "auc" not in task.whole_set_metrics():
        # A tensor for each batch would cost far more to send and to hold than its numbers.
        observed["auc"] = [tuple(map(torch.cat, zip(*observed["auc"], strict=True)))]
    return Share(meter.totals(), dict(observed), rows)


def combine(task: Task, shares: Iterable[Share]) -> dict[str, float]:
    return evaluate(task, (), group=_Finished(shares=list(shares)))
