"""`sweep.asha.grace: auto`: after how many validations ASHA first judges a trial.

Judged too early, a trial whose rate is still warming up, or is low and steady, loses to one that
starts fast and ends poorly. benchmarks/first_rung.py has the curves on which the rule was chosen.
"""

import math

from orchestrator.config import effect
from orchestrator.config.experiment import Experiment
from orchestrator.config.sweep import AshaConfig
from orchestrator.config.train import TrainConfig
from orchestrator.runs.state import JobState
from orchestrator.training.plan import Plan

_PARTS = 5
"""The first rung lies after one of so many equal parts of a trial."""
_GRACE_FOR_UNKNOWN_LENGTH = 3
_STEPS_OF_UNKNOWN_EPOCH = 1000
"""Where the number of rows does not matter, any long epoch will do."""


def asha_of(experiment: Experiment, state: JobState) -> AshaConfig | None:
    """Return the sweep's ASHA, if it has one, with a number for `grace`."""
    asha = experiment.sweep.asha
    if not asha:
        return None
    if asha.grace != "auto":
        return asha
    return asha.model_copy(update={"grace": state.grace or choose_grace(experiment)})


def choose_grace(experiment: Experiment, train_rows: int | None = None) -> int:
    """Where trials differ in length, the shortest decides, so that each one reaches the rung."""
    if experiment.run:
        return _GRACE_FOR_UNKNOWN_LENGTH
    return min(_grace_of(train, train_rows) for train in _trainings(experiment))


def needs_rows(experiment: Experiment) -> bool:
    """Whether a trial's number of validations depends on the number of training rows."""
    return not experiment.run and any(map(_depends_on_rows, _trainings(experiment)))


def _trainings(experiment: Experiment) -> list[TrainConfig]:
    return [variant.train for variant in effect.variants(experiment, "train")]


def _depends_on_rows(train: TrainConfig) -> bool:
    if isinstance(train.eval_every, int):
        return train.epochs is not None
    return train.max_steps is not None and not str(train.eval_every).endswith("%")


def _grace_of(train: TrainConfig, train_rows: int | None) -> int:
    if train_rows is None and _depends_on_rows(train):
        grace = _GRACE_FOR_UNKNOWN_LENGTH
    else:
        plan = Plan.of(train, train_rows or _STEPS_OF_UNKNOWN_EPOCH * train.batch_size)
        validations = math.ceil(plan.total / plan.eval_every)
        grace = math.ceil(validations / _PARTS)
    # With patience the planned length is only a limit, and often far beyond any trial's end.
    return min(grace, train.patience or grace)
