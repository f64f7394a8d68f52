"""Asynchronous successive halving: at each rung, only the best share of the trials goes on."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from orchestrator.config.sweep import AshaConfig
from orchestrator.runs.state import costs_of, dominates
from orchestrator.search.replay import Result

_MOST_VALIDATIONS = 10**9


def rungs_of(config: AshaConfig) -> frozenset[int]:
    """Return the validations, counted from 1, at which a trial is judged."""
    assert config.grace != "auto", "first_rung.asha_of gives the number"
    count = int(math.log(_MOST_VALIDATIONS / config.grace, config.reduction_factor)) + 1
    return frozenset(math.ceil(config.grace * config.reduction_factor**k) for k in range(count))


class ParetoFront:
    """The costs added so far that no other dominates."""

    def __init__(self) -> None:
        self._members: list[tuple[float, ...]] = []

    def dominates(self, costs: tuple[float, ...]) -> bool:
        return any(dominates(member, costs) for member in self._members)

    def add(self, costs: tuple[float, ...]) -> bool:
        """Add the costs, and return whether they have joined the front."""
        if self.dominates(costs):
            return False
        kept = [other for other in self._members if other != costs and not dominates(costs, other)]
        self._members = [costs, *kept]
        return True


class Asha:
    """The stopping rule. It decides as Tune's `ASHAScheduler` does, by the first of the objectives.

    With several, it spares a trial that no other at its rung dominates.
    """

    def __init__(
        self,
        config: AshaConfig,
        objectives: Mapping[str, str],
        history: Mapping[str, Sequence[Result]],
    ) -> None:
        """`history` has each trial's results from before a resume."""
        self._rungs = rungs_of(config)
        self._percentile = (1 - 1 / config.reduction_factor) * 100
        self._objectives = dict(objectives)
        self._judged: set[tuple[str, int]] = set()
        self._rewards: defaultdict[int, list[float]] = defaultdict(list)
        """The rewards at each rung. More is better."""
        self._fronts: defaultdict[int, ParetoFront] = defaultdict(ParetoFront)
        for trial, results in history.items():
            for result in results:
                self.lets_continue(trial, result)

    def lets_continue(self, trial: str, result: Result) -> bool:
        """Judge a result. One that was seen before passes, as the journal has its verdict."""
        rung = result["training_iteration"]
        if rung not in self._rungs or (trial, rung) in self._judged:
            return True
        self._judged.add((trial, rung))
        costs = costs_of(result, self._objectives)
        if math.isinf(costs[0]):  # It is left out, or it would spoil the cutoff.
            return False
        reward, earlier = -costs[0], self._rewards[rung]
        good_enough = not earlier or reward >= float(np.percentile(earlier, self._percentile))
        earlier.append(reward)
        on_the_front = len(costs) > 1 and self._fronts[rung].add(costs)
        return good_enough or on_the_front
