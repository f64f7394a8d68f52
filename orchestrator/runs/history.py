"""All that the trials reported, as one curve for each trial and metric."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from orchestrator.runs.state import JobState
from orchestrator.runs.trial_state import Point, TrialState

if TYPE_CHECKING:
    import pandas

Curve = dict[int, float]
"""The value at each step, by rising step."""


@dataclass(frozen=True)
class Reported:
    """The points of one trial. They are the state's own lists, so that nothing is copied."""

    points: Sequence[Point]
    redone: Sequence[Point]

    def curves(self) -> dict[str, Curve]:
        """Return each metric's curve. A step's last attempt counts, and a lost one does not."""
        latest = {point.metric: point for point in self.redone}
        points = self.points
        if latest:
            in_order = sorted([*self.points, *self.redone], key=lambda point: point.time)
            points = [point for point in in_order if not _is_lost(point, latest.get(point.metric))]
        curves: defaultdict[str, Curve] = defaultdict(dict)
        for metric, value, step, _ in points:
            curves[metric][step] = value
        for metric in latest:
            curves[metric] = dict(sorted(curves[metric].items()))
        return dict(curves)


def _is_lost(point: Point, latest_redone: Point | None) -> bool:
    """Return whether an earlier attempt reported a point beyond the last attempt's end."""
    if latest_redone is None:
        return False
    return point.step > latest_redone.step and point.time < latest_redone.time


@dataclass(frozen=True)
class History:
    trials: Mapping[int | str, Reported]
    objectives: Mapping[str, str]
    ranking: Sequence[int]
    """The trials that have a score, best first."""

    def to_pandas(self) -> "pandas.DataFrame":
        import pandas

        trials: list[int] = []
        steps: list[int] = []
        metrics: list[str] = []
        values: list[float] = []
        for place, reported in enumerate(self.trials.values()):
            for metric, curve in reported.curves().items():
                trials += [place] * len(curve)
                steps += curve.keys()
                metrics += [metric] * len(curve)
                values += curve.values()
        frame = pandas.DataFrame(
            {
                "trial": pandas.Series(trials, dtype="int64"),
                "step": pandas.Series(steps, dtype="int64"),
                "metric": pandas.Series(metrics, dtype=str),
                "value": pandas.Series(values, dtype="float64"),
            }
        )
        frame = frame.sort_values(["trial", "step"], kind="stable", ignore_index=True)
        if trials:  # So far it has their places, since numbers and names do not sort together.
            frame["trial"] = pandas.Series(list(self.trials)).to_numpy()[frame["trial"]]
        return frame


def listed_trials(state: JobState) -> list[TrialState]:
    """Return the trials of a result: those of the search, each with its runs of `sweep.seeds`."""
    if state.seeds == 1:
        return state.searched
    return [run for first in state.searched for run in state.runs_of(first)]


def history_of(state: JobState) -> History:
    # A resumed trial tells each finished fold's best score again, at that fold's last step.
    trials = {
        trial.name: Reported(trial.points, () if state.folds else trial.redone)
        for trial in listed_trials(state)
    }
    return History(trials, state.objectives, [trial.number for trial in state.ranked()])
