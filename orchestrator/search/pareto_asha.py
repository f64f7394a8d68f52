"""ASHA for several metrics."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import ASHAScheduler

from orchestrator.runs.state import dominates


class ParetoAsha(ASHAScheduler):
    """Judges by the first metric, but spares a trial that no other at its rung dominates."""

    def __init__(self, objectives: Mapping[str, str], **arguments: Any) -> None:
        super().__init__(**arguments)
        self._signs = {name: 1 if mode == "min" else -1 for name, mode in objectives.items()}
        self._fronts: defaultdict[int, list[tuple[float, ...]]] = defaultdict(list)

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        decision = super().on_trial_result(tune_controller, trial, result)
        costs = tuple(sign * result.get(name, math.nan) for name, sign in self._signs.items())
        front = self._fronts[result["training_iteration"]]
        if any(dominates(other, costs) for other in front):  # never, where a metric is missing
            return decision
        front[:] = [costs, *(o for o in front if o != costs and not dominates(costs, o))]
        return self.CONTINUE
