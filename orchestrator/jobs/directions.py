"""Settling, before a job begins, which way is better for each metric that ranks it."""

import contextlib
from typing import Any

from orchestrator.config.direction import Mode, infer_mode, required_mode
from orchestrator.config.experiment import Experiment
from orchestrator.config.references import describe, is_reference
from orchestrator.config.resolved import given_modes, mode_key
from orchestrator.config.train import MetricConfig
from orchestrator.errors import InputError
from orchestrator.training.arguments import parameters_of
from orchestrator.usercode.resolving import resolve


def with_directions(experiment: Experiment, kind: str, code: bool = True) -> Experiment:
    """Fill in each `mode` that only a metric's class tells, and refuse an unknown direction.

    Without `code` a class cannot be imported, and is left to the machine that runs the job.
    """
    key, given = mode_key(experiment, kind), given_modes(experiment, kind)
    classes = {f"val/{m.label}": m for m in experiment.train.metrics if is_reference(m.name)}
    modes: list[Mode] = []
    from_a_class = False
    for metric, mode in given.items():
        if mode is None and metric in classes:
            if not code:
                return experiment
            mode = _mode_of_class(classes[metric], metric, key)
            from_a_class = from_a_class or mode not in (None, infer_mode(metric))
        modes.append(mode or required_mode(metric, key))
    if not from_a_class:
        return experiment
    return experiment._with({key: modes if len(modes) > 1 else modes[0]})


def _mode_of_class(config: MetricConfig, metric: str, key: str) -> Mode | None:
    higher = _higher_is_better(config)
    if higher is None:
        return None
    mode: Mode = "max" if higher else "min"
    if infer_mode(metric) not in (None, mode):
        raise InputError(
            f"Set {key} to min or max: the name {metric!r} says one, and higher_is_better of "
            f"{describe(config.name)} the other."
        )
    return mode


def _higher_is_better(config: MetricConfig) -> Any:
    """Return a metric's `higher_is_better`, building the metric if only an instance has it."""
    factory = resolve(config.name, "train.metrics")
    higher = getattr(factory, "higher_is_better", None)
    if higher is None:
        usual = {"task": "binary", "num_classes": 2, "num_outputs": 1}
        taken = {name: value for name, value in usual.items() if name in parameters_of(factory)}
        with contextlib.suppress(Exception):  # The data's own values may suit it better.
            higher = factory(**taken | config.arguments).higher_is_better
    return higher
