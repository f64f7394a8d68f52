"""Building the Tune searcher, scheduler and callbacks that the settings name."""

import random
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from ray.tune import Callback, schedulers
from ray.tune.search import Repeater, Searcher

from orchestrator.config.references import describe
from orchestrator.config.sweep import ComponentConfig, SweepConfig
from orchestrator.errors import InputError
from orchestrator.failure import Failure
from orchestrator.runs.journal import FORMAT
from orchestrator.search.pareto_asha import ParetoAsha
from orchestrator.training.arguments import check_arguments, parameters_of
from orchestrator.usercode.resolving import resolve

T = TypeVar("T")

_NO_LIMIT = 10**9
"""ASHA's `max_t`. The loop decides when a trial has run its course."""
_SEED_PARAMETERS = (
    "seed",  # Optuna and BOHB
    "random_state_seed",  # HyperOpt and HEBO
    "random_state",  # BayesOpt
)
_CHANGE_TRIALS = (
    schedulers.PopulationBasedTraining,
    schedulers.PopulationBasedTrainingReplay,
    schedulers.ResourceChangingScheduler,
)


class Components(NamedTuple):
    searcher: Searcher | None
    """None for our own samplers."""
    scheduler: schedulers.TrialScheduler
    callbacks: list[Callback]


def build_components(
    sweep: SweepConfig, seed: int, objectives: Mapping[str, str], format: int = FORMAT
) -> Components:
    """New ones, which know the sweep's first metric unless they were given their own."""
    ranking = dict(zip(("metric", "mode"), next(iter(objectives.items())), strict=True))
    searcher = None
    if not isinstance(sweep.search, str):
        searcher = _build_searcher(sweep.search, ranking, seed, format)
    if isinstance(searcher, Repeater):
        raise InputError("sweep.search: a Repeater's trials share one seed. Use sweep.confirm.")
    scheduler: schedulers.TrialScheduler = schedulers.FIFOScheduler()
    if not isinstance(sweep.scheduler, str):
        scheduler = _build(sweep.scheduler, "sweep.scheduler", schedulers.TrialScheduler, ranking)
    elif sweep.asha:
        several = len(objectives) > 1
        asha = partial(ParetoAsha, objectives) if several else schedulers.ASHAScheduler
        scheduler = asha(
            max_t=_NO_LIMIT,
            grace_period=sweep.asha.grace,
            reduction_factor=sweep.asha.reduction_factor,
            stop_last_trials=False,
        )
    if isinstance(scheduler, _CHANGE_TRIALS):
        raise InputError(
            f"sweep.scheduler: {type(scheduler).__name__} changes a trial's settings or resources "
            "while it runs, and here a scheduler may only stop or pause it."
        )
    callbacks = [_build(config, "sweep.callbacks", Callback, {}) for config in sweep.callbacks]
    return Components(searcher, scheduler, callbacks)


def cannot_pause(scheduler: object) -> InputError:
    return InputError(
        f"sweep.scheduler: {type(scheduler).__name__} pauses trials, and code under `run` can only "
        "be stopped. Use ASHA, or another scheduler that only stops."
    )


def refuse_pausing(sweep: SweepConfig, scheduler: schedulers.TrialScheduler) -> None:
    """Any other that pauses is refused when it first does."""
    arguments = {} if isinstance(sweep.scheduler, str) else sweep.scheduler.model_extra or {}
    if isinstance(scheduler, schedulers.HyperBandScheduler) or arguments.get("hard_stop") is False:
        raise cannot_pause(scheduler)


def _build_searcher(
    config: ComponentConfig, ranking: Mapping[str, str], seed: int, format: int
) -> Searcher:
    """Each of Tune's searchers takes its seed in a way of its own."""
    if format < 3:  # These began with no other seed, and a resume must suggest the same again.
        return _build(config, "sweep.search", Searcher, {**ranking, "seed": seed})
    factory = resolve(config.name, "sweep.search")
    bases = {base.__name__ for base in getattr(factory, "__mro__", ())}
    if "AxSearch" in bases:  # It hands unnamed arguments on to its AxClient.
        config = config.model_copy(update={"random_seed": seed, **(config.model_extra or {})})
    if bases & {"NevergradSearch", "ZOOptSearch"}:  # They take none, and use the global generators.
        random.seed(seed)
        np.random.seed(seed)
    seeds = dict.fromkeys(_SEED_PARAMETERS, seed)
    return _build(config, "sweep.search", Searcher, {**ranking, **seeds})


def _build(config: ComponentConfig, key: str, kind: type[T], defaults: Mapping[str, Any]) -> T:
    """`defaults` go to the parameters of their names, where it has those."""
    factory, given = resolve(config.name, key), config.model_extra or {}
    name = describe(factory).rpartition(":")[2]
    if "metric" in given and "mode" not in given and given["metric"] != defaults.get("metric"):
        raise InputError(f"{key}.mode: say whether {given['metric']} is best at its min or max.")
    arguments = {k: v for k, v in defaults.items() if k in parameters_of(factory)} | given
    check_arguments(factory, arguments, key)
    try:
        built = factory(**arguments)
    except Exception as error:
        raise InputError(f"{key}: {name} cannot be built: {Failure.of(error).message}") from error
    if not isinstance(built, kind):
        raise InputError(f"{key}: {name} is no {kind.__name__} of Ray Tune, nor returns one.")
    return built
