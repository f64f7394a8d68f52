"""An experiment with every default spelled out, as `experiment.yaml` and `check -v` show it."""

from collections.abc import Mapping
from typing import Any

from orchestrator.config import tree, variables, yaml_io
from orchestrator.config.direction import Mode, infer_mode, required_mode
from orchestrator.config.experiment import Experiment
from orchestrator.config.space import without_retired
from orchestrator.config.train import PARAMETERS
from orchestrator.errors import InputError
from orchestrator.redact import masked, names_a_secret


def mode_key(experiment: Experiment, kind: str) -> str:
    """Name the setting that gives the directions, for a job of the kind `train` or `sweep`."""
    return "train.mode" if kind == "train" and not experiment.run else "sweep.mode"


def given_modes(experiment: Experiment, kind: str) -> dict[str, Mode | None]:
    """Return the metrics that rank a job, each with its direction if the settings give one."""
    train, sweep = experiment.train, experiment.sweep
    if mode_key(experiment, kind) == "train.mode":
        return {train.metric: train.mode}
    metrics = sweep.metrics if "metric" in sweep.model_fields_set else [train.metric]
    if "mode" in sweep.model_fields_set:
        return dict(zip(metrics, sweep.modes, strict=True))
    return {metric: train.mode if metric == train.metric else None for metric in metrics}


def objectives_of(experiment: Experiment, kind: str) -> dict[str, Mode]:
    """Return the metrics that rank a job, each with its given or inferred direction."""
    key, given = mode_key(experiment, kind), given_modes(experiment, kind)
    return {metric: mode or required_mode(metric, key) for metric, mode in given.items()}


def ranking_of(experiment: Experiment, kind: str) -> tuple[str, Mode]:
    """Return a job's first objective, which decides the winner."""
    return next(iter(objectives_of(experiment, kind).items()))


def best_validation_by(objectives: Mapping[str, Any]) -> tuple[str, Any] | None:
    """Return the first objective that can differ between a trial's validations."""
    for metric, mode in objectives.items():
        if metric != PARAMETERS:
            return metric, mode
    return None


def resolved(experiment: Experiment) -> tree.Tree:
    """Spell out the defaults, as settings that load as the same `train` and the same `sweep`."""
    settings = experiment._json(defaults=True)
    given = experiment._json()
    _resolve_sweep(settings["sweep"], experiment)
    if "timeout" not in given.get("scaling", {}):  # A given timeout would also limit silence.
        del settings["scaling"]["timeout"]
    if not experiment.run:
        _drop_unsafe_defaults(settings, given, experiment)
    return settings


def _resolve_sweep(sweep: tree.Tree, experiment: Experiment) -> None:
    objectives = given_modes(experiment, "sweep")
    metrics = list(objectives)
    modes = [mode or infer_mode(metric) for metric, mode in objectives.items()]
    sweep["metric"] = metrics if len(metrics) > 1 else metrics[0]
    if None in modes:  # A single run needs no `sweep.mode`.
        del sweep["mode"]
    else:
        sweep["mode"] = modes if len(modes) > 1 else modes[0]
    sweep["trials"] = experiment.sweep.trials_per_variant
    sweep["space"] = {key: without_retired(written) for key, written in sweep["space"].items()}


def _drop_unsafe_defaults(settings: tree.Tree, given: tree.Tree, experiment: Experiment) -> None:
    """Remove the defaults that are empty, or that would mean something else if they were given."""
    # These two defaults depend on another key, so they stay unset where that key is swept.
    varied = experiment.sweep.varied_keys
    if "train.max_steps" in varied and "epochs" not in given.get("train", {}):
        del settings["train"]["epochs"]
    if "optimizer.name" in varied and "weight_decay" not in given.get("optimizer", {}):
        del settings["optimizer"]["weight_decay"]
    for section in ("data", "schedule"):
        for key, value in list(settings[section].items()):
            given_as_empty = given.get(section, {}).get(key) == []
            if value in (None, []) and not given_as_empty:
                del settings[section][key]
    if experiment.data.folds or "data.folds" in experiment.sweep.space:
        del settings["data"]["validation"]
    if "test" not in given["data"]:
        del settings["data"]["test"]


def resolved_text(experiment: Experiment) -> str:
    return yaml_io.dump(masked(resolved(experiment)))


def plain_variables(experiment: Experiment) -> dict[str, Any]:
    """Return the variables that a run stores: numbers, and words that validation depends on."""
    settings = masked(experiment._json())
    values = {
        name: variables.typed(experiment._variables[name]) for name in variables.names_in(settings)
    }

    def is_plain(name: str) -> bool:
        others = {other: value for other, value in values.items() if other != name}
        try:
            Experiment._checked(variables.fill(settings, others))
        except InputError:
            return True
        as_text = variables.fill(settings, {name: "any text at all"})
        secret = names_a_secret(variable=name) or masked(as_text) != as_text
        return not (secret or isinstance(values[name], str))

    return {name: value for name, value in values.items() if is_plain(name)}
