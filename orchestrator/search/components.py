"""Building the Tune searcher, scheduler and callbacks that the settings name."""

from collections.abc import Mapping
from typing import Any, TypeVar

from ray.tune import Callback, schedulers
from ray.tune.search import Repeater, Searcher

from orchestrator.config.references import describe
from orchestrator.config.sweep import ComponentConfig, SweepConfig
from orchestrator.errors import InputError
from orchestrator.failure import Failure
from orchestrator.runs.journal import FORMAT
from orchestrator.seeding import seed_generators
from orchestrator.training.arguments import check_arguments, parameters_of
from orchestrator.usercode.resolving import resolve

T = TypeVar("T")

_SEED_PARAMETERS = (
    "seed",  # Optuna and BOHB
    "random_state_seed",  # HyperOpt and HEBO
    "random_state",  # BayesOpt
)
_SCHEDULERS_THAT_CHANGE_TRIALS = (
    schedulers.PopulationBasedTraining,
    schedulers.PopulationBasedTrainingReplay,
    schedulers.ResourceChangingScheduler,
)


def check_components(
    sweep: SweepConfig, seed: int, objectives: Mapping[str, str], can_pause: bool
) -> None:
    """Build each once. A scheduler that is not known to pause is refused when it first does."""
    if not isinstance(sweep.search, str):
        build_searcher(sweep, seed, objectives)
    if sweep.tune_scheduler:
        scheduler = build_scheduler(sweep, objectives)
        pauses = (sweep.tune_scheduler.model_extra or {}).get("hard_stop") is False
        if not can_pause and (pauses or isinstance(scheduler, schedulers.HyperBandScheduler)):
            raise cannot_pause(scheduler)
    build_callbacks(sweep)


def build_searcher(
    sweep: SweepConfig, seed: int, objectives: Mapping[str, str], format: int = FORMAT
) -> Searcher:
    """Build the searcher. It gets the sweep's first metric unless it was given its own."""
    if isinstance(sweep.search, str):
        return _tpe(seed)
    searcher = _seeded_searcher(sweep.search, _ranking(objectives), seed, format)
    if isinstance(searcher, Repeater):
        raise InputError("sweep.search: a Repeater's trials share one seed. Use sweep.confirm.")
    return searcher


def build_scheduler(sweep: SweepConfig, objectives: Mapping[str, str]) -> schedulers.TrialScheduler:
    config = sweep.tune_scheduler
    assert config is not None
    ranking = _ranking(objectives)
    scheduler = _build(config, "sweep.scheduler", schedulers.TrialScheduler, ranking)
    if isinstance(scheduler, _SCHEDULERS_THAT_CHANGE_TRIALS):
        raise InputError(
            f"sweep.scheduler: {type(scheduler).__name__} changes a trial's settings or resources "
            "while it runs, and here a scheduler may only stop or pause it. For population-based "
            "training, write `scheduler: pbt`."
        )
    if scheduler.metric is None:
        scheduler.set_search_properties(ranking["metric"], ranking["mode"])
    return scheduler


def build_callbacks(sweep: SweepConfig) -> list[Callback]:
    return [_build(config, "sweep.callbacks", Callback, {}) for config in sweep.callbacks]


def cannot_pause(scheduler: object) -> InputError:
    return InputError(
        f"sweep.scheduler: {type(scheduler).__name__} pauses trials, and code under `run` can only "
        "be stopped. If yours goes on from a checkpoint in trial.folder, set `resumable: true`."
    )


def _ranking(objectives: Mapping[str, str]) -> dict[str, str]:
    metric, mode = next(iter(objectives.items()))
    return {"metric": metric, "mode": mode}


def _tpe(seed: int) -> Searcher:
    """Build Optuna's TPE.

    With a constant liar, running trials count as poor ones, so that parallel trials differ.
    """
    from optuna.samplers import TPESampler
    from ray.tune.search.optuna import OptunaSearch

    return OptunaSearch(sampler=TPESampler(seed=seed, constant_liar=True))


def _seeded_searcher(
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
        seed_generators(seed)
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
