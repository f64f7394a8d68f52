"""What can be found wrong with a sweep's variants before anything starts."""

from collections.abc import Callable

from orchestrator.config import effect
from orchestrator.config.experiment import Experiment
from orchestrator.errors import InputError


def check_each_variant(experiment: Experiment, check: Callable[[Experiment], None]) -> None:
    """Check each variant as an experiment of its own, or else the experiment itself."""
    if not experiment.sweep.variants:
        check(experiment)
    for name in experiment.sweep.variants:
        variant = effect.with_variant(experiment, name)
        try:
            _refuse_idle_keys(variant, list(experiment.sweep.variant_values(name)))
            check(variant)
        except InputError as error:
            raise InputError(f"sweep.variants.{name}: {error}") from None


def _refuse_idle_keys(variant: Experiment, keys: list[str]) -> None:
    for section in effect.sections(variant):
        idle = [getattr(trial, section).idle_keys() for trial in effect.variants(variant, section)]
        for key, reason in idle[0].items():
            if f"{section}.{key}" in keys and all(key in each for each in idle):
                raise InputError(f"{section}.{key} would have no effect: {reason}.")
