"""The score against each key of the search space, and whether its range was wide enough."""

import math
from typing import Any

from orchestrator.config.space import Dimension
from orchestrator.redact import redact
from orchestrator.report.axes import Axis
from orchestrator.report.chart import Chart
from orchestrator.report.job import JobView
from orchestrator.report.summary import show

EDGE = 0.05
"""The share of a range, at each end, that counts as its edge."""

_LABEL_LETTERS = 42
"""What fits below the narrowest chart."""
_GOLDEN = (math.sqrt(5) - 1) / 2


def parameter_charts(job: JobView) -> list[Chart]:
    """Trials that diverged have no score, and are put on the bad edge."""
    metric, mode = job.state.metric, job.state.mode
    if not job.ranked:
        return []
    scores = {trial.key: trial.metrics[metric] for trial in job.ranked}
    y = Axis.of_scores(metric, scores.values(), mode)
    worst = math.inf if mode == "min" else -math.inf
    shown = [t for t in job.layered if t.key in scores or t.status == "diverged"]
    charts = []
    for key, dimension in job.sweep.space.items():
        chart = Chart(_axis(job, key, dimension), y, caption=key)
        for trial in shown:
            # Trials with the same choice are spread sideways, so that they hide each other less.
            spread = (trial.number * _GOLDEN % 1 - 0.5) * 0.4 if dimension.choice else 0
            tip = f"{job.tip(trial)} at {show(trial.params[key])}"
            chart.dot(trial.draw[key] + spread, scores.get(trial.key, worst), job.style(trial), tip)
        charts.append(chart)
    return charts


def edge_warnings(job: JobView) -> list[str]:
    """Nothing is said of a lower bound of 0, or of two values, which are both edges."""
    if not job.best or len(job.ranked) < 2:
        return []
    found = []
    for key, dimension in job.sweep.space.items():
        value = job.best.params[key]
        if (bounds := _bounds(dimension)) and (side := _side(value, bounds, dimension)):
            found.append(
                f"The best {key}, {show(value)}, lies at the {side} edge of its range, "
                f"{show(bounds[0])} to {show(bounds[1])}. A better value may lie beyond it."
            )
    return found


def _bounds(dimension: Dimension) -> tuple[float, float] | None:
    if choice := dimension.choice:
        numeric = all(type(value) in (int, float) for value in choice)
        return (min(choice), max(choice)) if numeric and len(set(choice)) > 2 else None
    if dimension.randint and dimension.randint[1] - dimension.randint[0] < 2:
        return None
    return dimension.bounds


def _side(value: float, bounds: tuple[float, float], dimension: Dimension) -> str | None:
    scale = math.log if dimension.loguniform else float
    low, high = map(scale, bounds)
    share, edge = (scale(value) - low) / (high - low), 0 if dimension.choice else EDGE
    if share <= edge and bounds[0] != 0:
        return "lower"
    return "upper" if share >= 1 - edge else None


def _axis(job: JobView, key: str, dimension: Dimension) -> Axis:
    if dimension.choice:
        choices = job.state.written_choices.get(key, dimension.choice)
        return Axis.of_names("", _labels(choices))
    log, whole = bool(dimension.loguniform), bool(dimension.randint)
    return Axis.over("", dimension.extremes(), log=log, whole=whole)


def _labels(choices: list[Any]) -> list[str]:
    """Short enough to stand side by side. Of very many, only some are named."""
    every = math.ceil(len(choices) / 8)
    width = _LABEL_LETTERS // math.ceil(len(choices) / every)
    names = [c.get("name", c) if isinstance(c, dict) else c for c in choices]
    texts = [redact(show(name)) for name in names]
    cut = [text if len(text) <= width else f"{text[: width - 1]}…" for text in texts]
    return ["" if index % every else text for index, text in enumerate(cut)]
