"""All that can be found wrong before Ray starts, the quickest checks first."""

import contextlib
from collections.abc import Iterator

from orchestrator.config import effect
from orchestrator.config.experiment import Experiment
from orchestrator.config.references import is_reference
from orchestrator.config.resolved import ranking_of
from orchestrator.config.train import LOSS_KEYS
from orchestrator.errors import InputError, OrchestratorError, suggest
from orchestrator.failure import Failure
from orchestrator.storage import Folder
from orchestrator.usercode.resolving import resolve


def preflight(experiment: Experiment, kind: str, *, data: bool = True, code: bool = True) -> None:
    """`data` and `code` say whether this machine can read the inputs and import the model."""

    def variants(section: str) -> list[Experiment]:
        return list(effect.variants(experiment, section)) if kind == "sweep" else [experiment]

    if kind == "sweep":
        _check_sweep(experiment)
        for variant in variants("data"):
            _require(validates(variant), "A sweep needs data.validation to rank its trials.")
    elif experiment.train.patience:
        _require(validates(experiment), "train.patience counts validations: set data.validation.")
    if data:
        from orchestrator.data.prepare.cache import check_sources

        for variant in variants("data"):
            check_sources(variant.data)
        for variant in variants("train"):
            _check_folders(variant)
    if code:
        with _users_code():
            from orchestrator.training.build import check_model_arguments

            for variant in variants("model"):
                check_model_arguments(variant.model)
            for section in ("optimizer", "schedule", "train", "data"):
                for variant in variants(section):
                    _check_references(variant)
            if kind == "sweep" and experiment.sweep.has_components:
                from orchestrator.search.components import build_components

                build_components(experiment.sweep, experiment.seed, *ranking_of(experiment, kind))
    if data and code:
        _check_metric(variants("model")[0], kind)


def validates(experiment: Experiment) -> bool:
    held_out = experiment.data.validation
    return not isinstance(held_out, float) or held_out > 0


def _require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise InputError(otherwise)


def _check_sweep(experiment: Experiment) -> None:
    space = experiment.sweep.space
    _require(bool(space), "sweep.space is empty, so there is nothing to search. Use `train`.")
    effect.refuse_idle_dimensions(experiment)
    for key in ("train.metric", "train.mode"):
        _require(key not in space, f"{key} cannot be swept: all trials are ranked in one way.")
    if ranking_of(experiment, "sweep")[0] != "val/loss":
        return
    for key, dimension in space.items():
        section, _, name = key.partition(".")
        words = set(name.split("_"))
        of_the_model = section == "model" and words & {"loss", "objective", "objectives"}
        _require(
            len(dimension.extremes()) == 1
            or not (of_the_model or (section == "train" and name in LOSS_KEYS)),
            f"{key} changes what val/loss measures, so the trials' scores cannot be compared. "
            "Set sweep.metric to one that does not depend on it, such as val/accuracy or val/mae.",
        )


def _check_folders(experiment: Experiment) -> None:
    train = experiment.train
    places = {
        "train.init_from": train.init_from and train.init_from.path,
        "train.distill.teacher": train.distill and train.distill.teacher,
    }
    for key, place in places.items():
        _require(not place or Folder.at(place).exists(), f"{key}: there is nothing at {place}.")


def _check_references(experiment: Experiment) -> None:
    named = [("schedule.name", experiment.schedule.name)]
    named += [("train.callbacks", callback.name) for callback in experiment.train.callbacks]
    for key, reference in named:
        if isinstance(reference, str) and not reference.isidentifier():
            resolve(reference, key)
    if is_reference(experiment.optimizer.name):
        from orchestrator.training.optimizers import checked_factory

        checked_factory(experiment.optimizer)
    for key in ("transform", "collate"):
        if reference := getattr(experiment.data, key):
            resolve(reference, f"data.{key}")


@contextlib.contextmanager
def _users_code() -> Iterator[None]:
    try:
        yield
    except OrchestratorError:
        raise
    except Exception as error:
        raise InputError(f"Your code cannot be imported:\n{Failure.of(error)}") from error


def _check_metric(experiment: Experiment, kind: str) -> None:
    """Only the model knows its own metrics, so one that is unusual for the data is tried out."""
    metric = ranking_of(experiment, kind)[0]
    if metric == "val/loss":
        return
    from orchestrator.jobs.dry_run import dry_run, usual_metrics

    try:
        if metric in usual_metrics(experiment):
            return
        produced = dry_run(experiment).metrics
    except Exception:
        return  # the job itself reports this, with a record
    key = "train" if metric == experiment.train.metric else "sweep"
    known = [name for name in produced if name.startswith("val/")]
    _require(
        metric in produced or bool(experiment.train.callbacks),
        f"{key}.metric: there is no metric {metric!r}. {suggest(metric, known)}",
    )
