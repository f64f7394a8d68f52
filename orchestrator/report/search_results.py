"""What a search has found: the score against each key, their importance, and the Pareto front."""

import importlib
import logging
import math
import threading
import warnings
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestrator.config.space import Dimension
from orchestrator.environment import log_level
from orchestrator.redact import redact
from orchestrator.report.chart import LOG_RATIO, Axis, Chart
from orchestrator.report.job import JobView
from orchestrator.runs.display import show
from orchestrator.runs.trial_state import TrialState

_LABEL_LETTERS = 42
"""What fits below the narrowest chart."""
_MOST_LABELS = 8
_JITTER_WIDTH = 0.4
_GOLDEN = (math.sqrt(5) - 1) / 2
FEWEST_TRIALS = 12
_ROUGH_BELOW = 50
_FEWEST_GOOD = 5


def parameter_charts(job: JobView) -> list[Chart]:
    """Chart the score against each key. Trials that diverged are put on the bad edge."""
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
            x = Axis.of_names("", _labels([choices[index] for index in order]))
        else:  # A resume may have narrowed the range.
            values = [*dimension.extremes(), *(trial.draw[key] for trial in trials)]
            x = Axis.over("", values, log=dimension.is_log, whole=dimension.is_whole)
        chart = Chart(x, y, caption=key)
        for trial in trials:
            value = trial.draw[key]
            if choices:  # Spread sideways, trials with the same choice hide each other less.
                value = order.index(int(value)) + _jitter(trial.number)
            tip = f"{job.tip(trial)} at {show(trial.params[key])}"
            chart.dot(value, scores.get(trial.key, worst), job.style(trial), tip)
        charts.append(chart)
    return charts


def _jitter(number: int) -> float:
    """Return a trial's sideways offset. Multiples of the golden ratio spread evenly."""
    return (number * _GOLDEN % 1 - 0.5) * _JITTER_WIDTH


def _order_of(choices: list[Any]) -> list[int]:
    """List the choices' indices from left to right. Numbers ascend, whenever they were added."""
    if all(type(choice) in (int, float) for choice in choices):
        return sorted(range(len(choices)), key=choices.__getitem__)
    return list(range(len(choices)))


def _labels(choices: list[Any]) -> list[str]:
    """Return labels short enough to stand side by side. Of very many, only some are named."""
    every = math.ceil(len(choices) / _MOST_LABELS)
    width = _LABEL_LETTERS // math.ceil(len(choices) / every)
    names = [c.get("name", c) if isinstance(c, dict) else c for c in choices]
    texts = [redact(show(name)) for name in names]
    cut = [text if len(text) <= width else f"{text[: width - 1]}…" for text in texts]
    return ["" if index % every else text for index, text in enumerate(cut)]


@dataclass(frozen=True)
class Importance:
    note: str
    shares: dict[str, float] = field(default_factory=dict)
    """Each key's share of the importance. They add up to 1, and the largest comes first."""


def warm_up(trials: int) -> None:
    """Import Optuna's evaluators, and so scikit-learn, in a thread while a job winds down."""
    if trials >= FEWEST_TRIALS:
        threading.Thread(target=importlib.import_module, args=["optuna.importance"]).start()


def importance(job: JobView) -> Importance:
    """Estimate importance from the ranks of the ended trials. One that diverged ranks last."""
    metric = job.state.metric
    sign = 1 if job.state.mode == "min" else -1
    scored = [t for t in job.ranked if t.status in ("completed", "stopped")]
    costs = [sign * job.state.mean_metrics(trial)[metric] for trial in scored]
    ranks = {cost: rank for rank, cost in enumerate(sorted(set(costs)))}
    results = [(t.draw, ranks[cost]) for t, cost in zip(scored, costs, strict=True)]
    results += [(t.draw, len(ranks)) for t in job.order if t.status == "diverged"]
    count = len(results)
    varied = [key for key in job.sweep.space if len({draw.get(key) for draw, _ in results}) > 1]
    if count >= 2 and len(varied) < 2:
        return Importance("Importance compares parameters, and fewer than two were varied.")
    if count < FEWEST_TRIALS:
        return Importance(
            f"Too few trials to tell: {count} have a result, and it takes {FEWEST_TRIALS}."
        )
    wanted = max(_FEWEST_GOOD, count // 10)
    good = sum(rank <= results[wanted - 1][1] for _, rank in results)
    if good == count:
        return Importance("Too many trials have the same score to tell what sets the best apart.")
    note = f"How much each parameter sets the best {good} of {count:,} trials apart (PED-ANOVA)."
    rough = " With so few trials this is a rough guide." if count < _ROUGH_BELOW else ""
    return Importance(note + rough, _ped_anova(job.sweep.space, results, (good - 0.5) / count))


def _ped_anova(
    space: dict[str, Dimension], results: list[tuple[dict[str, float], int]], quantile: float
) -> dict[str, float]:
    import optuna

    distributions = {
        key: _distribution(dimension, [draw[key] for draw, _ in results if key in draw])
        for key, dimension in space.items()
    }
    with log_level("optuna", logging.WARNING):
        study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    study.add_trials(
        optuna.trial.create_trial(
            params=draw, distributions={key: distributions[key] for key in draw}, value=rank
        )
        for draw, rank in results
    )
    with warnings.catch_warnings(action="ignore", category=optuna.exceptions.ExperimentalWarning):
        evaluator = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=quantile)
        return optuna.importance.get_param_importances(study, evaluator=evaluator)


def _distribution(dimension: Dimension, drawn: list[float]) -> Any:
    """Return a distribution that spans all draws, since a resume may have narrowed the range."""
    from optuna import distributions

    if dimension.choice:
        return distributions.CategoricalDistribution(range(len(dimension.choice)))
    kind = distributions.IntDistribution if dimension.is_whole else distributions.FloatDistribution
    values: list[Any] = [*dimension.extremes(), *drawn]
    return kind(min(values), max(values), log=dimension.is_log)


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
        points = {
            key: (metrics[name], metrics[first])
            for key, metrics in scores.items()
            if name in metrics
        }
        if not points:
            continue
        xs, ys = zip(*points.values(), strict=True)
        x = Axis.over(name, xs, log=0 < min(xs) < max(xs) / LOG_RATIO)
        chart = Chart(x, Axis.over(first, ys), caption=f"{first} against {name}")
        if len(others) == 1:
            on_front = sorted(points[trial.key] for trial in trials if trial.key in points)
            chart.line(on_front, "winner", "The Pareto front")
        for trial in job.layered:
            if trial.key in points:
                chart.dot(*points[trial.key], job.style(trial), job.tip(trial))
        charts.append(chart)
    return Front(trials, charts)
