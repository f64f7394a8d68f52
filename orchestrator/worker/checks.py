"""What can be found wrong with a trial of our own loop, before a job starts."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from orchestrator.config import effect
from orchestrator.config.experiment import Experiment
from orchestrator.config.model import NAME, data_of
from orchestrator.config.references import WithArguments, describe, is_reference
from orchestrator.config.resolved import given_modes
from orchestrator.config.space import refuse_range
from orchestrator.config.train import METRIC_NAMES, PARAMETERS, LossConfig
from orchestrator.errors import InputError, OrchestratorError, suggest
from orchestrator.failure import Failure
from orchestrator.storage import Folder
from orchestrator.training.arguments import check_arguments, parameters_of
from orchestrator.usercode.resolving import resolve


@dataclass(frozen=True)
class Scope:
    """What is being checked, and what this machine can check."""

    kind: str
    data: bool
    """Whether the inputs can be read here."""
    code: bool
    """Whether the user's code can be imported here."""
    format: int
    """The format of the job's journal."""
    new: bool

    def variants(self, experiment: Experiment, section: str) -> list[Experiment]:
        """Return the experiment with each choice and bound that a sweep has for the section."""
        return list(effect.variants(experiment, section)) if self.kind == "sweep" else [experiment]


def check_loop(experiment: Experiment, scope: Scope) -> None:
    _check_validation(experiment, scope)
    _check_optimizer_arguments(experiment, scope)
    if scope.data:
        _check_inputs(experiment, scope)
    if scope.code:
        with users_code():
            _check_code(experiment, scope)


def _check_validation(experiment: Experiment, scope: Scope) -> None:
    if scope.kind == "sweep":
        for variant in scope.variants(experiment, "data"):
            require(validates(variant), "A sweep needs data.validation to rank its trials.")
    elif not validates(experiment):
        require(
            not experiment.train.patience, "train.patience counts validations: set data.validation."
        )
        require(
            experiment.schedule.name != "plateau",
            "schedule: plateau follows validations: set data.validation.",
        )


def _check_optimizer_arguments(experiment: Experiment, scope: Scope) -> None:
    for variant in scope.variants(experiment, "optimizer"):
        for name, value in variant.optimizer.arguments.items():
            items = value if isinstance(value, list) else [value]
            for item in items:
                refuse_range(f"optimizer.{name}", item)


def _check_inputs(experiment: Experiment, scope: Scope) -> None:
    from orchestrator.data.prepare.cache import check_sources

    variants = scope.variants(experiment, "data")
    if experiment.model.name == NAME:
        variants += scope.variants(experiment, "model")
    for variant in variants:
        data = data_of(variant)
        needs_target = scope.code and not _can_do_without_target(variant)
        check_sources(data, scope.format, needs_target)
    for variant in scope.variants(experiment, "train"):
        _check_folders(variant)


def _check_code(experiment: Experiment, scope: Scope) -> None:
    from orchestrator.training.intent import refuse_own_loop
    from orchestrator.training.model_factory import check_model_arguments

    for variant in scope.variants(experiment, "model"):
        factory = check_model_arguments(variant.model)
        if scope.format > 1:
            refuse_own_loop(factory)
    for section in ("optimizer", "schedule", "train", "data"):
        for variant in scope.variants(experiment, section):
            _check_references(variant)


def _can_do_without_target(experiment: Experiment) -> bool:
    """A task of the user's has a loss of its own. What a function builds shows only later."""
    if experiment.data.targets or not is_reference(experiment.model.name):
        return False
    with users_code():
        from orchestrator.task import Task

        factory = resolve(experiment.model.name, "model")
    return not isinstance(factory, type) or issubclass(factory, Task)


def validates(experiment: Experiment) -> bool:
    held_out = None if experiment.run else experiment.data.validation
    return not isinstance(held_out, float) or held_out > 0 or bool(experiment.data.folds)


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise InputError(otherwise)


def _check_folders(experiment: Experiment) -> None:
    train = experiment.train
    paths = {
        "train.init_from": train.init_from.path if train.init_from else None,
        "train.distill.teacher": train.distill.teacher if train.distill else None,
    }
    for key, path in paths.items():
        if path and not Folder.at(path).exists():
            raise InputError(f"{key}: there is nothing at {path}.")


def _check_references(experiment: Experiment) -> None:
    for key, reference in experiment._references():
        found = resolve(reference, key)
        if isinstance(reference, WithArguments):
            function = resolve(reference.name, key)
            ours = []
            if key in ("data.transform", "data.collate"):  # We pass the rows, and `training`.
                ours = [*list(parameters_of(function))[:1], "training"]
            check_arguments(function, reference.arguments, key, ours=ours)
        elif key in ("data.train", "data.validation", "data.test"):
            _refuse_required_arguments(found, key)
    if is_reference(experiment.optimizer.name):
        from orchestrator.training.optimizers import checked_factory

        checked_factory(experiment.optimizer)
    if is_reference(experiment.schedule.name):
        from orchestrator.training.schedules import checked_function

        checked_function(experiment.schedule)
    if isinstance(experiment.train.loss, LossConfig):
        from orchestrator.training.named_loss import checked_loss

        checked_loss(experiment.train.loss)
    for metric in experiment.train.metrics:
        if is_reference(metric.name):
            from orchestrator.training.named_metrics import checked_metric

            checked_metric(metric)


def _refuse_required_arguments(function: Callable[..., Any], key: str) -> None:
    name = describe(function).rpartition(":")[2]
    for parameter in parameters_of(function).values():
        gathers = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        require(
            gathers or parameter.default is not parameter.empty,
            f"{key}: {name} needs the argument {parameter.name!r}, and is called with none. Write "
            f"{key}: {{name: FILE.py:{name}, {parameter.name}: …}}.",
        )


@contextlib.contextmanager
def users_code() -> Iterator[None]:
    try:
        yield
    except OrchestratorError:
        raise
    except SystemExit:
        raise InputError(
            "Your code exits as it is imported. Put what a script does under "
            '`if __name__ == "__main__":`, or give `run` the script itself.'
        ) from None
    except Exception as error:
        raise InputError(f"Your code cannot be imported:\n{Failure.of(error)}") from error


def check_metrics(experiment: Experiment, kind: str) -> None:
    for metric in given_modes(experiment, kind):
        _check_metric(experiment, metric)


def _check_metric(experiment: Experiment, metric: str) -> None:
    """Check a metric's name. An unusual one is tried out, as only the model knows its own."""
    if metric in ("val/loss", PARAMETERS):
        return
    from orchestrator.worker.dry_run import dry_run, usual_metrics

    try:
        if metric in usual_metrics(experiment):
            return
        produced = dry_run(experiment).metrics
    except Exception:
        return  # the job itself reports this, with a record
    key = "train" if metric == experiment.train.metric else "sweep"
    known = [name for name in produced if name.startswith(("val/", "model/"))]
    hint = suggest(metric, known)
    if metric in (f"val/{name}" for name in METRIC_NAMES):
        hint = f"Add {metric.removeprefix('val/')} to train.metrics, if it fits the target. {hint}"
    require(
        metric in produced or bool(experiment.train.callbacks),
        f"{key}.metric: there is no metric {metric!r}. {hint}",
    )
