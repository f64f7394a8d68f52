"""What each MLflow run of a job should hold."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from orchestrator.checkpoint.model_folder import frozen_files
from orchestrator.config import tree
from orchestrator.config.experiment import Experiment
from orchestrator.config.space import without_retired
from orchestrator.errors import InputError
from orchestrator.runs import layout
from orchestrator.runs.groups import leading
from orchestrator.runs.result import all_metrics, groups_of
from orchestrator.runs.state import JobState, repeat_seed
from orchestrator.runs.trial_state import Point, TrialState
from orchestrator.storage import Folder

STATUS_TAG = "orchestrator.status"

_ALWAYS_LOGGED = (
    "seed",
    "train.epochs",
    "train.batch_size",
    "train.precision",
    "train.grad_clip",
    "optimizer.name",
    "optimizer.lr",
    "optimizer.weight_decay",
    "schedule.name",
    "scaling.workers",
)

_STATUS = {
    "waiting": "RUNNING",
    "running": "RUNNING",
    "pending": "RUNNING",
    "paused": "RUNNING",
    "finished": "FINISHED",
    "completed": "FINISHED",
    "stopped": "KILLED",
    "interrupted": "KILLED",
    "diverged": "FAILED",
    "failed": "FAILED",
}


@dataclass
class View:
    name: str
    began: float
    ended: float | None
    status: str
    params: Callable[[], dict[str, Any]]
    """This is a function, since the parameters are costly to work out and needed only once."""
    tags: dict[str, Any]
    points: list[Point]
    """`points` and `files` only ever grow."""
    files: list[tuple[Folder, str]] = field(default_factory=list)
    final_files: list[tuple[Folder, str]] = field(default_factory=list)
    """These are sent each time that the trial ends. A promotion may take it up again."""
    closing: bool = False
    """The run also stands for the whole job, which has ended: it gets the job's own files."""


def view_of(state: JobState, run: Folder, key: str | None) -> View:
    """Return the view of a trial, or with None of the sweep. A single run's has both."""
    if key is None:
        return _of_sweep(state, run)
    view = _of_trial(state, run, state.trials[key])
    if state.kind == "train":
        view.name, view.closing = run.name, not state.is_live
        view.status, view.ended = _STATUS[state.status], state.updated
        view.tags |= _job_tags(state, run)
        if state.status == "waiting":
            view.tags[STATUS_TAG] = state.status
    return view


def job_files(run: Folder) -> list[tuple[Folder, str]]:
    names = [layout.EXPERIMENT, layout.RESULT, layout.REPORT, layout.WINNER, layout.NEXT]
    names += [
        f"{part}/{name}" for part in (layout.BEST, layout.CODE) for name in (run / part).files()
    ]
    with contextlib.suppress(InputError):  # A job may end without a model.
        names += frozen_files(run / layout.BEST)
    return [(run, name) for name in names]


def _of_trial(state: JobState, run: Folder, trial: TrialState) -> View:
    cut_short = trial.status == "pending" and not state.is_live
    status = "interrupted" if cut_short else trial.shown_status
    tags = {STATUS_TAG: status, "orchestrator.note": trial.error or trial.reason}
    tags |= _owner_tags(state)
    if trial.copies:  # A parameter cannot change in MLflow.
        tags["pbt.donor"] = trial.copies[-1].donor
        tags |= {f"pbt.{key}": str(value) for key, value in trial.params.items()}
    if state.compares_means or trial.repeat:
        tags["orchestrator.configuration"] = str(trial.number)
    folder = layout.trial_folder(run, state.kind, trial.key)
    has_log = state.runs_program and trial.ended
    return View(
        name=f"{trial.variant}-trial-{trial.key}" if trial.variant else f"trial-{trial.key}",
        began=trial.created,
        ended=trial.ended or state.updated,
        status=_STATUS[status],
        params=partial(_trial_params, state, trial),
        tags={key: value for key, value in tags.items() if value},
        points=trial.points,
        files=[(folder, name) for name in trial.artifacts],
        final_files=[(folder, layout.output_log())] if has_log else [],
    )


def _trial_params(state: JobState, trial: TrialState) -> dict[str, Any]:
    settings = {k: v for k, v in state.settings.items() if k not in ("sweep", "tracking")}
    params = _params(tree.assign_all(settings, trial.first_params)) | trial.first_params
    if trial.variant:
        params["variant"] = trial.variant
    if trial.repeat:
        params["seed"] = repeat_seed(settings.get("seed", 0), trial.repeat)
        if type(params.get("params.seed")) is int:
            params["params.seed"] = repeat_seed(params["params.seed"], trial.repeat)
    return params


def _of_sweep(state: JobState, run: Folder) -> View:
    tags = _job_tags(state, run) | {STATUS_TAG: state.status}
    # A resume may change the space, and a parameter cannot change in MLflow.
    sweep = state.settings.get("sweep", {})
    space = {key: without_retired(written) for key, written in sweep.get("space", {}).items()}
    tags |= {f"{tree.SPACE}{key}": written for key, written in space.items()}
    if sweep.get("start_from"):
        tags["sweep.start_from"] = sweep["start_from"]
    points = []
    if state.winner and not state.is_live:
        best = state.trials[state.winner]
        tags |= {"best.trial": best.key} | {f"best.{k}": v for k, v in best.params.items()}
        if best.variant:
            tags["best.variant"] = best.variant
        metrics = all_metrics(state, best) | _means(state)
        # At the number of trials, so that an extended sweep adds a point.
        points = [Point(m, v, len(state.trials), state.updated) for m, v in metrics.items()]
    settings = {k: v for k, v in state.settings.items() if k != "tracking"}
    if space:
        settings = tree.assign(settings, "sweep.space", space)
    params = partial(_params, settings)
    status = _STATUS[state.status]
    closing = not state.is_live
    return View(run.name, state.began, state.updated, status, params, tags, points, closing=closing)


def _means(state: JobState) -> dict[str, float]:
    """Name the means and deviations of each variant, or else those of the best configuration."""
    if state.status != "finished" or not (state.compares_means or state.confirmation):
        return {}
    groups = leading(state, groups_of(state))
    named = {group.name: group for group in groups} if state.variants else {"best": groups[0]}
    return {
        f"{name}/{metric}/{part}": value
        for name, group in named.items()
        for metric, spread in group.metrics.items()
        for part, value in spread.items()
        if value is not None
    }


def _params(settings: tree.Tree) -> dict[str, Any]:
    """Return what the user set, and the defaults that runs are compared by."""
    try:
        full = tree.flatten(Experiment._checked(settings)._json(defaults=True))
    except InputError:  # a trial that failed for this
        full = {}
    defaults = {key: full[key] for key in _ALWAYS_LOGGED if full.get(key) is not None}
    return defaults | tree.flatten(settings)


def _job_tags(state: JobState, run: Folder) -> dict[str, Any]:
    known = state.provenance | {"folder": str(run)}
    if state.data:
        known["data_fingerprint"] = next(iter(state.data.values()))["fingerprint"]
    return {f"orchestrator.{name}": value for name, value in known.items()} | _owner_tags(state)


def _owner_tags(state: JobState) -> dict[str, str]:
    """Return the owner's tags. MLflow shows `mlflow.user` as the user of a run."""
    return {"mlflow.user": state.owner, "orchestrator.owner": state.owner} if state.owner else {}
