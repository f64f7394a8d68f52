"""An experiment file for a training script."""

import os
import textwrap
from pathlib import Path
from typing import Any

from orchestrator.config import overrides as overriding
from orchestrator.config import paths, tree
from orchestrator.config.direction import infer_mode, known_terms
from orchestrator.config.experiment import Experiment
from orchestrator.errors import InputError
from orchestrator.programs.checks import check_program
from orchestrator.scaffold.script.folders import shared_folders, working_folder
from orchestrator.scaffold.script.scores import Scores, scores_of
from orchestrator.scaffold.script.source import Source, keyword, text_of
from orchestrator.scaffold.script.space import space_for
from orchestrator.scaffold.script.styles import Style, style_of
from orchestrator.scaffold.writing import as_yaml

_NAMES_A_CLASS = ("_target_", "class_path")


def file_for_script(script: Path, output: Path, overrides: list[str]) -> str:
    """Return the text of a commented experiment that sweeps a script."""
    if not script.is_file():
        raise InputError(f"There is no file {script}.")
    here = Path.cwd()
    script, home = Path(os.path.normpath(here / script)), (here / output).parent
    check_program(str(script), {}, None)
    changes = overriding.parse(overrides)
    chosen = tree.flatten(overriding.apply({}, changes, here))

    folders = [Path(os.path.normpath(home)), here, script.parent]
    folders.sort(key=lambda folder: not script.is_relative_to(folder))
    if named := chosen.get("workdir") or chosen.get("project"):
        folders = [Path(named)]
    source, style = _examine(script, folders, chosen.get("config_file"))
    scores = scores_of(source)
    settings = _settings(source, style, scores)
    if "workdir" in chosen:
        settings.pop("shared", None)
    else:
        settings["project"] = str(source.project)
    settings = overriding.apply(paths.anchor("", settings, source.project), changes, here)

    # Refuses a wrong override. The metric is the one thing that may be left to the user.
    complete = tree.without(settings, "sweep.metric") if _has_no_metric(settings) else settings
    Experiment.from_dict(complete)
    comments = [
        textwrap.fill(note, 100, initial_indent="# ", subsequent_indent="#   ")
        for note in _notes(settings, style, scores)
    ]
    return "\n".join(comments) + "\n\n" + as_yaml(settings, output)


def _examine(script: Path, folders: list[Path], config: str | None) -> tuple[Source, Style]:
    """Read the script, and find its working folder from the paths in it and in its settings."""
    folders = [folder for folder in folders if folder.is_dir()] or folders
    source = Source(script, folders[0])
    # Hydra's config_path starts at the script, wherever that is run.
    hydra_paths = {keyword(call, "config_path") for call in source.calls("main")}
    texts = [text_of(node) for node in source.nodes if node not in hydra_paths]
    source.project = working_folder(folders, texts)
    style = style_of(source, Path(config).absolute() if config else None)
    source.project = working_folder(folders, [*texts, *style.values.values()])
    values = style.values.items()
    source.add_modules(str(value) for key, value in values if key.endswith(_NAMES_A_CLASS))
    return source, style


def _settings(source: Source, style: Style, scores: Scores) -> dict[str, Any]:
    settings = dict(style.settings)
    if isinstance(settings["run"], list):
        settings["run"] = [
            os.path.relpath(word, source.project) if isinstance(word, Path) else word
            for word in settings["run"]
        ]
    space = space_for(style.values)
    params = dict(style.params)
    for key, dimension in space.items():
        # `train` uses the script's own value, or else the geometric mean of the range.
        [(low, high)] = dimension.values()
        params[key] = style.values[key] or float(f"{(low * high) ** 0.5:.3g}")
    for key, value in params.items():
        settings = tree.assign(settings, f"params.{key}", value)
    if shared := shared_folders(source, style.values):
        settings["shared"] = shared
    if scores.patterns:
        settings["metrics"] = scores.patterns

    metric = scores.metric if scores.names else "val/loss"
    sweep: dict[str, Any] = {"trials": 12, "search": "bayes", "metric": metric}
    if metric and metric.endswith("score") and not any(known_terms(metric)):
        sweep["mode"] = "max"
    settings["sweep"] = sweep | {"space": {f"params.{key}": own for key, own in space.items()}}
    return settings


def _has_no_metric(settings: tree.Tree) -> bool:
    return settings["sweep"].get("metric", "") is None


def _notes(settings: tree.Tree, style: Style, scores: Scores) -> list[str]:
    notes = ["Guessed from the script. Try this file with `orchestrator check`.", *style.notes]
    params = tree.flatten(settings.get("params", {}))
    if missing := [name for name, value in params.items() if value is None]:
        notes.append(f"Fill in what the script needs under `params`: {', '.join(missing)}.")
    metric = settings["sweep"].get("metric")
    if _has_no_metric(settings):
        notes.append(
            f"Choose sweep.metric. The script has no validation score, only "
            f"{', '.join(scores.names)}. A training score favours trials that overfit, and a "
            "test score that picks the winner is too hopeful."
        )
    elif not scores.names and "metrics" not in settings:
        notes.append(
            "No score was found. Return it, call trial.report, or give a pattern for what the "
            "script prints:   metrics: {val/loss: 'valid loss (\\S+)'}"
        )
    elif isinstance(metric, str) and not infer_mode(metric) and "mode" not in settings["sweep"]:
        notes.append(f"Set sweep.mode: the name {metric} does not show which way is better.")
    if not settings["sweep"].get("space"):
        notes.append(
            "Fill in sweep.space, with keys such as   params.lr: {loguniform: [1e-4, 1e-1]}"
        )
    return notes
