"""Under PBT: the members through which the winner's weights have come, and their settings."""

import math
from dataclasses import dataclass
from typing import Any

from orchestrator.report.chart import Axis, Chart, Pair
from orchestrator.report.job import JobView
from orchestrator.runs.state import JobState
from orchestrator.runs.trial_state import TrialState

_RATE = "train/lr"


@dataclass(frozen=True)
class Stage:
    """The steps after `start`, up to `end`, that one member trained with one setting."""

    trial: TrialState
    start: int
    end: int
    params: dict[str, Any]

    def level(self, key: str) -> list[Pair]:
        return [(self.start, self.params[key]), (self.end, self.params[key])]

    def curve(self, metric: str) -> list[Pair]:
        return [
            (point.step, point.value)
            for point in self.trial.points
            if point.metric == metric
            and self.start < point.step <= self.end
            and math.isfinite(point.value)
        ]


@dataclass(frozen=True)
class Lineage:
    stages: list[Stage]
    keys: list[str]
    charts: list[Chart]
    copies: int
    """The number of copies in the whole population."""


def stages_of(state: JobState, trial: TrialState) -> list[Stage]:
    """Return a trial's stages, from the first update to its best validation."""
    stages = []
    end, params, generation = trial.best_step or trial.steps, trial.params, math.inf
    while earlier := [copy for copy in trial.copies if copy.generation < generation]:
        copy = earlier[-1]
        stages.append(Stage(trial, copy.step, end, params))
        trial, params = state.trials[copy.donor], copy.donor_params
        end, generation = copy.step, copy.generation
    stages.append(Stage(trial, 0, end, params))
    return stages[::-1]


def lineage(job: JobView) -> Lineage | None:
    if not (job.sweep.pbt and job.best):
        return None
    stages = stages_of(job.state, job.best)
    charts = [
        _chart(job, stages, metric, [stage.curve(metric) for stage in stages])
        for metric in (job.state.metric, _RATE)
    ]
    for key, dimension in job.sweep.space.items():
        if all(type(stage.params.get(key)) in (int, float) for stage in stages):
            levels = [stage.level(key) for stage in stages]
            charts.append(_chart(job, stages, key, levels, log=dimension.is_log))
    copies = sum(len(trial.copies) for trial in job.state.searched)
    return Lineage(stages, list(job.sweep.space), [chart for chart in charts if chart], copies)


def _chart(
    job: JobView, stages: list[Stage], name: str, curves: list[list[Pair]], log: bool = False
) -> Chart | None:
    pairs = [pair for curve in curves for pair in curve]
    if not pairs:
        return None
    values = [value for _, value in pairs]
    y = Axis.over("", values, log=log)
    if name == job.state.metric:
        y = Axis.of_scores("", values, job.state.mode)
    chart = Chart(Axis.over(job.unit, (0, stages[-1].end), whole=True), y, caption=name)
    for stage in stages[1:]:
        chart.upright(stage.start, f"Trial {stage.trial.key} goes on from here")
    chart.line(pairs, "winner", name)
    chart.dot(*pairs[-1], "winner", name)
    return chart
