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
    """The setting that gives the directions, for a job of the kind `train` or `sweep`."""
    return "train.mode" if kind == "train" and not experiment.run else "sweep.mode"


def given_modes(experiment: Experiment, kind: str) -> dict[str, Mode | None]:
    """The metrics that rank such a job, each with its direction if the settings give one."""
    train, sweep = experiment.train, experiment.sweep
    if mode_key(experiment, kind) == "train.mode":
        return {train.metric: train.mode}
    metrics = sweep.metrics if "metric" in sweep.model_fields_set else [train.metric]
    if "mode" in sweep.model_fields_set:
        return dict(zip(metrics, sweep.modes, strict=True))
    return {metric: train.mode if metric == train.metric else None for metric in metrics}


def objectives_of(experiment: Experiment, kind: str) -> dict[str, Mode]:
    """Those metrics and their directions, given or inferred."""
    key, given = mode_key(experiment, kind), given_modes(experiment, kind)
    return {metric: mode or required_mode(metric, key) for metric, mode in given.items()}


def ranking_of(experiment: Experiment, kind: str) -> tuple[str, Mode]:
    """The first of them, which decides the winner."""
    return next(iter(objectives_of(experiment, kind).items()))


def best_validation_by(objectives: Mapping[str, Any]) -> tuple[str, Any] | None:
    """The first objective that tells a trial's validations apart."""
    return next((pair for pair in objectives.items() if pair[0] != PARAMETERS), None)


def resolved(experiment: Experiment) -> tree.Tree:
    """Settings that load as the same experiment, for `train` and for `sweep`."""
    settings, given = experiment._json(defaults=True), experiment._json()
    ranked_by = given_modes(experiment, "sweep")
    modes = [mode or infer_mode(metric) for metric, mode in ranked_by.items()]
    for key, values in (("metric", list(ranked_by)), ("mode", modes)):
        settings["sweep"][key] = values if len(values) > 1 else values[0]
    if None in modes:  # which a single run can do without
        del settings["sweep"]["mode"]
    settings["sweep"]["trials"] = experiment.sweep.trials_per_variant
    space = settings["sweep"]["space"]
    settings["sweep"]["space"] = {key: without_retired(written) for key, written in space.items()}
    if "timeout" not in given.get("scaling", {}):  # One that is given also limits silence.
        del settings["scaling"]["timeout"]
    if experiment.run:
        return settings
    # These defaults depend on another key, so they must stay unset where that one is swept.
    for section, key, decisive in _DEPENDENT:
        if key not in given.get(section, {}) and decisive in experiment.sweep.varied_keys:
            del settings[section][key]
    for section in ("data", "schedule"):
        kept = {key for key, value in given.get(section, {}).items() if value == []}
        settings[section] = {
            k: v for k, v in settings[section].items() if v not in (None, []) or k in kept
        }
    if experiment.data.folds or "data.folds" in experiment.sweep.space:
        del settings["data"]["validation"]
    if "test" not in given["data"]:
        del settings["data"]["test"]
    return settings


def resolved_text(experiment: Experiment) -> str:
    return yaml_io.dump(masked(resolved(experiment)))


_DEPENDENT = [
    ("train", "epochs", "train.max_steps"),
    ("optimizer", "weight_decay", "optimizer.name"),
]


def plain_variables(experiment: Experiment) -> dict[str, Any]:
    """Those that a run keeps: numbers, and fixed words without which its settings are not valid."""
    settings = masked(experiment._json())
    values = {
        name: variables.typed(experiment._variables[name]) for name in variables.names_in(settings)
    }

    def is_plain(name: str) -> bool:
        try:
            Experiment._checked(
                variables.fill(settings, {n: values[n] for n in values if n != name})
            )
        except InputError:
            return True
        as_text = variables.fill(settings, {name: "any text at all"})
        secret = names_a_secret(variable=name) or masked(as_text) != as_text
        return not (secret or isinstance(values[name], str))

    return {name: value for name, value in values.items() if is_plain(name)}
