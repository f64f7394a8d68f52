"""Ray Tune's ASHA scheduler, asked directly."""

import math
from types import SimpleNamespace
from typing import Any

from ray.tune.schedulers import ASHAScheduler

from orchestrator.config.sweep import AshaConfig

_NO_LIMIT = 10**9
"""ASHA's `max_t`. The loop decides when a trial has run its course."""


class Asha:
    """Its state is the scores it was told, so telling them again restores it."""

    def __init__(self, config: AshaConfig, mode: str) -> None:
        self._scheduler: Any = ASHAScheduler(
            time_attr="validation",
            metric="score",
            mode=mode,
            max_t=_NO_LIMIT,
            grace_period=config.grace,
            reduction_factor=config.reduction_factor,
            stop_last_trials=False,
        )
        self._validations: dict[str, int] = {}

    def proceeds(self, trial: str, score: float) -> bool:
        """Take the score of a trial's next validation, and say whether it may go on."""
        if not math.isfinite(score):
            return False  # Tune would never stop a NaN, and an infinity would spoil the cutoff
        handle = SimpleNamespace(trial_id=trial)
        if trial not in self._validations:
            self._scheduler.on_trial_add(None, handle)
        count = self._validations[trial] = self._validations.get(trial, 0) + 1
        result = {"validation": count, "score": score}
        return bool(self._scheduler.on_trial_result(None, handle, result) != self._scheduler.STOP)
