"""The outcome of a job so far, as `result.json` has it."""

import dataclasses
import json
import math
from collections.abc import Sequence
from dataclasses import InitVar, dataclass, field
from typing import TYPE_CHECKING, Any

from orchestrator.redact import redact
from orchestrator.runs import notebook
from orchestrator.runs.baselines import Baselines, baselines_of
from orchestrator.runs.display import show
from orchestrator.runs.groups import Group, group_of, spread, with_ties
from orchestrator.runs.history import History, history_of, listed_trials
from orchestrator.runs.leaderboard import Leaderboard
from orchestrator.runs.state import JobState, repeat_seed
from orchestrator.runs.trial_state import TrialState
from orchestrator.storage import Folder

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

FORMAT = 1
_OWN_COLUMNS = ("trial", "status", "steps", "seconds")
_OPTIONAL = ("error", "reason", "confirmation", "pareto", "baselines", "groups", "repeats")
_OF_A_REPEAT = ("configuration", "variant", "seed", "fold")
_USAGE = ("train/rows_per_s", "train/memory_mb", "train/device_memory_mb", "train/device_peak_mb")


@dataclass(frozen=True)
class Best:
    trial: int
    step: int
    params: dict[str, Any]
    metrics: dict[str, float]
    """These are the metrics of the model in `best/`. Means over seeds are in `groups`."""
    variant: str | None = None


@dataclass(frozen=True)
class Trial:
    trial: int | str
    """A number, or for a repeat of trial 3 a name such as `3-seed1` or `3-fold2`."""
    status: str
    steps: int
    params: dict[str, Any]
    metrics: dict[str, float]
    """These are the best validation's metrics, and the last value of every other."""
    mlflow_run_id: str | None
    error: str | None
    seconds: float = field(default=0.0, compare=False)
    """The trial ran for this long, over all its attempts."""
    usage: dict[str, float] = field(default_factory=dict, compare=False)
    """Our loop's last speed and memory. Unlike `metrics`, they differ when a run is repeated."""
    configuration: int | None = None
    """The number of the first trial with its settings. This and the next three are given where
    a job has variants, seeds or folds."""
    variant: str | None = None
    seed: int | None = None
    fold: int | None = None


@dataclass(frozen=True, repr=False)
class Result:
    """`train`, `sweep`, `resume` and `status` return this. It has the fields of `result.json`."""

    folder: str
    status: str
    metric: str
    mode: str
    best: Best | None
    """The winner has a `trial`, a `step`, `params` and `metrics`. It is None without a score."""
    trials: list[Trial]
    """Each has its `trial` number, `status`, `steps`, `params`, `metrics` and `error`."""
    mlflow: dict[str, str | None] | None
    confirmation: dict[str, Any] | None
    error: str | None
    pareto: list[int] | None = None
    """With several metrics, no other trial beats one of these in all of them."""
    baselines: Baselines | None = None
    """For a table or a series, these are simple models' scores on the winner's split."""
    seconds: float = field(default=0.0, compare=False)
    """The job has run for this long, over all its resumes."""
    reason: str | None = field(default=None, compare=False)
    """This says why the job is `waiting`."""
    owner: str | None = field(default=None, compare=False)
    """This user last started or resumed the job."""
    priority: int = field(default=0, compare=False)
    groups: list[Group] | None = None
    """With variants, seeds, `confirm` or folds, these hold each configuration's means."""
    repeats: list[Trial] | None = None
    """These are the runs of `confirm`, and the folds of each trial."""
    _history: InitVar[History | None] = None
    _leaders: InitVar[Leaderboard | None] = None
    """These two are not fields, since they are no part of `result.json`."""

    def __post_init__(self, _history: History | None, _leaders: Leaderboard | None) -> None:
        object.__setattr__(self, "_leaders", _leaders or Leaderboard([], [], []))
        object.__setattr__(self, "_history", _history or History({}, {self.metric: self.mode}, []))

    @property
    def _reported(self) -> History:
        history: History = vars(self)["_history"]
        return history

    def to_dict(self) -> dict[str, Any]:
        """Return the content of `result.json`. JSON has no NaN, so such a metric is null."""
        document = {"format": FORMAT, **dataclasses.asdict(self)}
        runs = [*document["trials"], *(document["repeats"] or ())]
        entries = [document, *runs]
        if document["best"]:
            entries.append(document["best"])
        for entry in entries:
            for optional in (*_OPTIONAL, *_OF_A_REPEAT):
                if entry.get(optional) is None:
                    entry.pop(optional, None)
        for entry in runs:
            if not entry["usage"]:
                del entry["usage"]
        return dict(json.loads(json.dumps(document), parse_constant=lambda _: None))

    def to_pandas(self) -> "pandas.DataFrame":
        """Return a frame with a row for each run.

        A metric with the name of another column gets `metrics.` before it.
        """
        import pandas

        runs = [*self.trials, *(self.repeats or ())]
        keys = list(dict.fromkeys(key for run in runs for key in run.params))
        reported = [run.metrics | run.usage for run in runs]
        names = list(dict.fromkeys(name for metrics in reported for name in metrics))
        columns = {name: [getattr(run, name) for run in runs] for name in _OWN_COLUMNS}
        for name in _OF_A_REPEAT:
            if any(getattr(run, name) is not None for run in runs):
                columns[name] = [getattr(run, name) for run in runs]
        for key in keys:
            columns[key] = [run.params.get(key, math.nan) for run in runs]
        for name in names:
            column = name
            while column in columns or (column != name and column in names):
                column = f"metrics.{column}"
            columns[column] = [metrics.get(name, math.nan) for metrics in reported]
        return pandas.DataFrame(columns)

    def history(self) -> "pandas.DataFrame":
        """Return every reported value, in the columns `trial`, `step`, `metric` and `value`."""
        return self._reported.to_pandas()

    def plot(self, metrics: str | Sequence[str] | None = None) -> "Figure":
        """Return a figure of learning curves, by default of the losses and validation scores."""
        from orchestrator.runs.figure import learning_curves

        names = [metrics] if isinstance(metrics, str) else metrics
        return learning_curves(self._reported, names, self.best.trial if self.best else None)

    def __repr__(self) -> str:
        return f"<Result of {self.folder}: {self._headline()}>"

    def _repr_html_(self) -> str:
        lines = [self.folder, self._headline()]
        if self.error:
            lines.append(self.error.strip().rpartition("\n")[2])
        return notebook.as_html(lines, vars(self)["_leaders"], len(self.trials))

    def _headline(self) -> str:
        count = "1 trial" if len(self.trials) == 1 else f"{len(self.trials):,} trials"
        if not self.best or self.metric not in self.best.metrics:
            return f"{self.status}, {count}, no score"
        score = f"{self.metric}={show(self.best.metrics[self.metric])}"
        place = f"trial {self.best.trial}, step {self.best.step}"
        return f"{self.status}, {count}, best {score} ({place})"


def result_of(state: JobState, run: Folder) -> Result:
    uri = state.tracking_uri
    runs = {key: _trial(state, trial) for key, trial in state.trials.items()}
    listed = {trial.key: runs[trial.key] for trial in listed_trials(state)}
    repeats = [run for key, run in runs.items() if key not in listed]
    repeats += [fold for key, run in runs.items() for fold in _folds(state, state.trials[key], run)]
    return Result(
        folder=redact(str(run)),
        status=state.status,
        metric=state.metric,
        mode=state.mode,
        best=_best(state),
        trials=list(listed.values()),
        mlflow={"tracking_uri": redact(uri), "run_id": state.mlflow_run_id} if uri else None,
        confirmation=state.confirmation,
        error=state.error,
        pareto=[t.number for t in state.pareto()] if len(state.objectives) > 1 else None,
        baselines=baselines_of(state),
        seconds=round(state.seconds, 3),
        reason=state.reason,
        owner=state.owner,
        priority=state.priority,
        groups=with_ties(state, groups_of(state)) if _has_groups(state) else None,
        repeats=repeats or None,
        _history=history_of(state),
        _leaders=notebook.leaders(state, {key: run.metrics for key, run in listed.items()}),
    )


def groups_of(state: JobState) -> list[Group]:
    """Return a group for each configuration, in the order in which they were drawn."""
    groups = []
    for first in state.searched:
        runs = [_trial(state, run) for run in state.runs_of(first)]
        if state.folds and state.seeds == 1 and len(runs) == 1 and first.status == "completed":
            group = group_of(state, first, _folds(state, first, runs[0]))
            for name, value in runs[0].metrics.items():  # Such as the test of all folds' models.
                if name not in group.metrics and not name.startswith("fold"):
                    group.metrics[name] = spread([value])
        else:
            group = group_of(state, first, runs)
        groups.append(group)
    return groups


def _has_seeds(state: JobState) -> bool:
    return state.compares_means or len(state.trials) > len(state.searched)


def _has_groups(state: JobState) -> bool:
    return _has_seeds(state) or bool(state.folds)


def _folds(state: JobState, trial: TrialState, whole: Trial) -> list[Trial]:
    """Return a run for each fold that the trial has validated."""
    if not state.folds:
        return []
    last_steps = {point.metric: point.step for point in trial.points}
    folds: list[Trial] = []
    for number in range(1, state.folds + 1):
        prefix = f"fold{number}/"
        if prefix + state.metric not in last_steps:
            break
        own = [name for name in whole.metrics if name.startswith(prefix)]
        # A fold reports the deciding metric as it goes, and its others when it has ended.
        has_ended = len(own) > 1 or f"fold{number + 1}/{state.metric}" in last_steps
        fold = dataclasses.replace(
            whole,
            trial=f"{trial.key}-fold{number}",
            status="completed" if has_ended else trial.status,
            steps=last_steps[prefix + state.metric] - sum(fold.steps for fold in folds),
            metrics={name.removeprefix(prefix): whole.metrics[name] for name in own},
            seconds=math.nan,
            usage={},
            fold=number,
        )
        folds.append(fold)
    return folds


def all_metrics(state: JobState, trial: TrialState) -> dict[str, float]:
    """Return a trial's best validation and test metrics, and the last value of every other."""
    metrics = trial.metrics | state.tested.get(trial.key, {})
    for name, value in trial.last_reported.items():
        if name not in metrics and math.isfinite(value) and _may_be_added(state, name):
            metrics[name] = _best_of_fold(state, trial, name) if state.folds else value
    return metrics


def _may_be_added(state: JobState, name: str) -> bool:
    """Return whether a last value may be shown. None stands in for a validation's score."""
    if name in state.objectives:
        return False
    return state.runs_program or not (name.startswith("val/") or name in _USAGE)


def _best_of_fold(state: JobState, trial: TrialState, name: str) -> float:
    """Return the score that went into the mean, for a name such as `fold2/val/loss`."""
    mode = state.objectives.get(name.partition("/")[2])
    if not (mode and name.startswith("fold")):
        return trial.last_reported[name]
    scores = [point.value for point in trial.points if point.metric == name]
    return min(scores) if mode == "min" else max(scores)


def _trial(state: JobState, trial: TrialState) -> Trial:
    last = {} if state.runs_program else trial.last_reported
    seed = repeat_seed(int(state.settings.get("seed", 0)), trial.repeat)
    return Trial(
        trial=trial.name,
        status=trial.status,
        steps=trial.steps,
        params=trial.params,
        metrics=all_metrics(state, trial),
        mlflow_run_id=trial.mlflow_run_id,
        error=trial.error,
        seconds=round(trial.seconds, 3),
        usage={name: last[name] for name in _USAGE if name in last},
        configuration=trial.number if _has_groups(state) else None,
        variant=trial.variant,
        seed=seed if _has_seeds(state) else None,
    )


def _best(state: JobState) -> Best | None:
    if (trial := state.best) is None or trial.best_step is None:
        return None
    return Best(
        trial.number, trial.best_step, trial.params, all_metrics(state, trial), trial.variant
    )
