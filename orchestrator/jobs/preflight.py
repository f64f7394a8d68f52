"""All that can be found wrong before Ray starts, the quickest checks first."""

from orchestrator.config import effect
from orchestrator.config.experiment import Experiment
from orchestrator.config.resolved import objectives_of
from orchestrator.errors import InputError
from orchestrator.jobs.directions import with_directions
from orchestrator.programs.checks import check_delivery
from orchestrator.runs.journal import FORMAT
from orchestrator.search.comparable import refuse_other_targets, refuse_unlike_settings
from orchestrator.search.pbt import check_pbt
from orchestrator.search.schedulers import check_promotion
from orchestrator.search.start_from import read_start
from orchestrator.worker.checks import Scope, check_metrics, require, users_code
from orchestrator.worker.runners import runner_for

MOST_GRID_POINTS = 1_000_000


def preflight(
    experiment: Experiment,
    kind: str,
    *,
    data: bool = True,
    code: bool = True,
    format: int = FORMAT,
    new: bool = True,
) -> Experiment:
    """Check an experiment, and return it ready to run.

    The result has the directions of its metrics, and knows how its script takes each parameter.
    `data` and `code` say whether this machine can read the inputs and import the model.
    `format` is that of the job's journal.
    """
    try:
        with users_code():
            experiment = with_directions(experiment, kind, code)
    except InputError:
        if data and code and runner_for(experiment).has_data:
            # A misspelt name has no direction either.
            check_metrics(experiment, kind)
        raise
    scope = Scope(kind, data, code, format, new)
    _check_job(experiment, scope)
    if experiment.run and code:
        complete = effect.with_swept_arguments(experiment) if kind == "sweep" else experiment
        variants = scope.variants(complete, "params")
        spelling = check_delivery(experiment, variants, refuses=format >= 3)
        experiment = experiment.model_copy()
        experiment._spelling = spelling
    return experiment


def _check_job(experiment: Experiment, scope: Scope) -> None:
    if scope.kind != "sweep":
        _check_trials(experiment, scope)
        return
    _check_sweep(experiment)
    if scope.new and scope.data:
        read_start(experiment)
    if scope.new:
        refuse_unlike_settings(experiment)
    if experiment.sweep.variants:
        _check_variants(experiment, scope)
    else:
        _check_trials(experiment, scope)
    if scope.new and scope.data and scope.code and runner_for(experiment).has_data:
        refuse_other_targets(effect.with_swept_arguments(experiment))


def _check_variants(experiment: Experiment, scope: Scope) -> None:
    """Check each variant as an experiment of its own."""
    for name in experiment.sweep.variants:
        variant = effect.with_variant(experiment, name)
        try:
            _refuse_idle_keys(variant, list(experiment.sweep.variant_values(name)))
            _check_trials(variant, scope)
        except InputError as error:
            raise InputError(f"sweep.variants.{name}: {error}") from None


def _refuse_idle_keys(variant: Experiment, keys: list[str]) -> None:
    """Refuse a key that a variant sets, if it has no effect in any of the variant's trials."""
    for section in effect.sections(variant):
        idle = [getattr(trial, section).idle_keys() for trial in effect.variants(variant, section)]
        for key, reason in idle[0].items():
            if f"{section}.{key}" in keys and all(key in each for each in idle):
                raise InputError(f"{section}.{key} would have no effect: {reason}.")


def _check_trials(experiment: Experiment, scope: Scope) -> None:
    if scope.kind == "sweep":
        experiment = effect.with_swept_arguments(experiment)
    runner = runner_for(experiment)
    runner.check(experiment, scope)
    if scope.kind == "sweep" and scope.code:
        with users_code():
            _check_components(experiment)
    if runner.has_data and scope.data and scope.code:
        check_metrics(scope.variants(experiment, "model")[0], scope.kind)


def _check_components(experiment: Experiment) -> None:
    if (sweep := experiment.sweep).has_components:
        from orchestrator.search.components import check_components

        objectives = objectives_of(experiment, "sweep")
        check_components(sweep, experiment.seed, objectives, runner_for(experiment).can_pause)


def _check_sweep(experiment: Experiment) -> None:
    sweep = experiment.sweep
    require(
        bool(sweep.space or sweep.variants or sweep.seeds > 1),
        "sweep.space is empty, so there is nothing to search. Use `train`.",
    )
    require(
        bool(sweep.space) or "trials" not in sweep.model_fields_set or sweep.trials == 1,
        "sweep.trials would have no effect without a sweep.space. Remove it, or set it to 1: "
        "sweep.seeds says how often each configuration is trained.",
    )
    require(
        experiment.sweep.search != "grid" or experiment.sweep.planned_trials <= MOST_GRID_POINTS,
        f"sweep.space: the grid has {experiment.sweep.planned_trials:,} points, and the limit is "
        f"{MOST_GRID_POINTS:,}. Cap it with sweep.trials, or use sweep.search: random.",
    )
    effect.refuse_idle_dimensions(experiment)
    check_promotion(experiment)
    check_pbt(experiment)
