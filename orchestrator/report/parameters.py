"""The score against each key of the search space."""

import math
from typing import Any

from orchestrator.redact import redact
from orchestrator.report.axes import Axis
from orchestrator.report.chart import Chart
from orchestrator.report.job import JobView
from orchestrator.runs.display import show

_LABEL_LETTERS = 42
"""What fits below the narrowest chart."""
_GOLDEN = (math.sqrt(5) - 1) / 2


def parameter_charts(job: JobView) -> list[Chart]:
    """Trials that diverged have no score, and are put on the bad edge."""
    metric, mode = job.state.metric, job.state.mode
    if not job.ranked:
        return []
    scores = {trial.key: job.state.mean_metrics(trial)[metric] for trial in job.ranked}
    y = Axis.of_scores(metric, scores.values(), mode)
    worst = math.inf if mode == "min" else -math.inf
    shown = [t for t in job.layered if t.key in scores or t.status == "diverged"]
    charts = []
    for key, dimension in job.sweep.space.items():
        trials = [trial for trial in shown if key in trial.draw]
        choices = dimension.written_choices(job.state.written_choices.get(key))
        order = _order_of(choices)
        if choices:
            x = Axis.of_names("", _labels([choices[place] for place in order]))
        else:  # A resume may have narrowed the range.
            values = [*dimension.extremes(), *(trial.draw[key] for trial in trials)]
            x = Axis.over("", values, log=dimension.is_log, whole=dimension.is_whole)
        chart = Chart(x, y, caption=key)
        for trial in trials:
            place = trial.draw[key]
            if choices:  # Spread sideways, trials with the same choice hide each other less.
                place = order.index(int(place)) + (trial.number * _GOLDEN % 1 - 0.5) * 0.4
            tip = f"{job.tip(trial)} at {show(trial.params[key])}"
            chart.dot(place, scores.get(trial.key, worst), job.style(trial), tip)
        charts.append(chart)
    return charts


def _order_of(choices: list[Any]) -> list[int]:
    """List the choices' indices from left to right. Numbers ascend, whenever they were added."""
    if all(type(choice) in (int, float) for choice in choices):
        return sorted(range(len(choices)), key=choices.__getitem__)
    return list(range(len(choices)))


def _labels(choices: list[Any]) -> list[str]:
    """Short enough to stand side by side. Of very many, only some are named."""
    every = math.ceil(len(choices) / 8)
    width = _LABEL_LETTERS // math.ceil(len(choices) / every)
    names = [c.get("name", c) if isinstance(c, dict) else c for c in choices]
    texts = [redact(show(name)) for name in names]
    cut = [text if len(text) <= width else f"{text[: width - 1]}…" for text in texts]
    return ["" if index % every else text for index, text in enumerate(cut)]
