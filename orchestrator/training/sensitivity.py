"""Trying whether a setting makes any difference to the first updates and to a validation."""

import hashlib
import itertools
from collections.abc import Mapping
from typing import Any

from orchestrator.config.experiment import Experiment
from orchestrator.errors import InputError
from orchestrator.training.batches import on_device
from orchestrator.training.class_weights import with_balanced_weights
from orchestrator.training.contract import TrialData
from orchestrator.training.devices import choose_device
from orchestrator.training.distributed import ProcessGroup
from orchestrator.training.evaluation import placed_batches
from orchestrator.training.learner import Learner
from orchestrator.training.randomness import keeping_random_state
from orchestrator.usercode.process_state import keeping_settings

_UPDATES = 3


def no_effect_notice(key: str) -> str:
    return (
        f"Warning: {key} is swept, but another value gives the very same weights and scores after "
        f"the first {_UPDATES} updates. Unless it acts only later, the code does not use it."
    )


def keys_without_effect(
    experiment: Experiment, data: TrialData, rivals: Mapping[str, Any]
) -> list[str]:
    """Return the keys of `rivals` whose value changes nothing. Every rank calls this."""
    unchanged = _digest_with(experiment, {}, data) if rivals else None
    if unchanged is None:
        return []
    return [
        key
        for key, value in rivals.items()
        if _digest_with(experiment, {key: value}, data) == unchanged
    ]


def _digest_with(experiment: Experiment, changes: Mapping[str, Any], data: TrialData) -> str | None:
    """Return a digest of the first updates, or None if the settings do not go together."""
    group = ProcessGroup.current()
    try:
        experiment = experiment._with({**changes, "train.compile": False})
    except InputError:
        return None
    try:
        with keeping_random_state(), keeping_settings():
            return _digest_of_first_updates(experiment, data, group)
    except Exception:
        if group.size > 1:  # The other ranks may be waiting for this one in a collective.
            raise
        return None


def _digest_of_first_updates(experiment: Experiment, data: TrialData, group: ProcessGroup) -> str:
    experiment = with_balanced_weights(experiment, data, group)
    train, device = experiment.train, choose_device(experiment.train.device, group)
    learner = Learner(experiment, data, group, device, resuming=False, notice=lambda _: None)
    batches = data.train.batches(train.batch_size, rank=group.rank, workers=group.size)
    for batch in on_device(itertools.islice(batches, _UPDATES), device):
        learner.update(batch)
    held_out = placed_batches(learner.scored, data.validation or data.train, train, group)
    scores = learner.strategy.evaluate(learner.scored, itertools.islice(held_out, 1))
    weights = learner.weights() or b""
    return group.lead(lambda: f"{hashlib.sha256(weights).hexdigest()} {scores}")
