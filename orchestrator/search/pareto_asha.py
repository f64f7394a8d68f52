"""ASHA for several metrics."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import ASHAScheduler

from orchestrator.runs.state import dominates


class ParetoAsha(ASHAScheduler):
    """Judges by the first metric, but spares a trial that no other at its rung dominates.

    A metric that is absent or not finite counts as the worst.
    """

    def __init__(self, objectives: Mapping[str, str], **arguments: Any) -> None:
        super().__init__(**arguments)
        self._signs = {name: 1 if mode == "min" else -1 for name, mode in objectives.items()}
        self._fronts: defaultdict[int, list[tuple[float, ...]]] = defaultdict(list)

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        decision = super().on_trial_result(tune_controller, trial, result)
        signed = (sign * result.get(name, math.nan) for name, sign in self._signs.items())
        costs = tuple(cost if math.isfinite(cost) else math.inf for cost in signed)
        front = self._fronts[result["training_iteration"]]
        if any(dominates(other, costs) for other in front):
            return decision
        front[:] = [costs, *(o for o in front if o != costs and not dominates(costs, o))]
        return self.CONTINUE
