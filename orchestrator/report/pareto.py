"""The Pareto front of a sweep with several metrics."""

from typing import NamedTuple

from orchestrator.report.axes import Axis
from orchestrator.report.chart import Chart
from orchestrator.report.job import JobView
from orchestrator.runs.trial_state import TrialState


class Front(NamedTuple):
    trials: list[TrialState]
    charts: list[Chart]
    """The first metric against each of the others."""


def front(job: JobView) -> Front | None:
    first, *others = job.state.objectives
    if not others or not (trials := job.state.pareto()):
        return None
    scores = {trial.key: job.state.mean_metrics(trial) for trial in job.ranked}
    charts = []
    for name in others:
        places = {key: (own[name], own[first]) for key, own in scores.items() if name in own}
        if not places:
            continue
        xs, ys = zip(*places.values(), strict=True)
        x = Axis.over(name, xs, log=0 < min(xs) < max(xs) / 20)
        chart = Chart(x, Axis.over(first, ys), caption=f"{first} against {name}")
        if len(others) == 1:
            on_it = sorted(places[trial.key] for trial in trials if trial.key in places)
            chart.line(on_it, "winner", "The Pareto front")
        for trial in (trial for trial in job.layered if trial.key in places):
            chart.dot(*places[trial.key], job.style(trial), job.tip(trial))
        charts.append(chart)
    return Front(trials, charts)
