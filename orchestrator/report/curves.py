"""Learning curves of trials and of means over seeds, and what early stopping has saved."""

import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from orchestrator.report.ablation import Ablation
from orchestrator.report.chart import MOST_POINTS, Axis, Chart, Pair
from orchestrator.report.job import JobView
from orchestrator.runs.groups import Group, spread
from orchestrator.runs.trial_state import TrialState

_POINTS_IN_ALL = 60_000
_FEWEST_POINTS = 10
_MOST_METRICS = 5
_COLOURS = 8
_MOST_CHARTS = 4


@dataclass(frozen=True)
class Savings:
    by: str
    stopped: int
    done: int
    saved: int
    """The number of updates that the stopped trials had left."""
    stops: list[tuple[int, int]]
    """A number of validations, and how many trials were stopped after it."""

    @property
    def share(self) -> float:
        return self.saved / max(1, self.done + self.saved)


def savings(job: JobView) -> Savings | None:
    """Count the updates that the scheduler saved, but not patience, a failure or divergence."""
    budget = job.sweep.time_budget
    causes = {"ASHA": job.sweep.asha, "the scheduler": job.sweep.tune_scheduler is not None}
    causes["the time budget"] = bool(budget and job.state.seconds > budget)
    done = sum(trial.steps for trial in job.order)
    if not done or not any(causes.values()):
        return None
    stopped = [
        trial for trial in job.order if trial.status == "stopped" and not trial.stop_requested
    ]
    longest = max(trial.steps for trial in job.order)  # for code that does not tell its length
    return Savings(
        by=" and ".join(name for name, acted in causes.items() if acted),
        stopped=len(stopped),
        done=done,
        saved=sum((trial.total_steps or longest) - trial.steps for trial in stopped),
        stops=sorted(Counter(len(trial.verdicts) for trial in stopped).items()),
    )


def sweep_curves(job: JobView, trials: Sequence[TrialState] | None = None) -> Chart | None:
    """Chart the trials by validation, as ASHA counts, since their updates may differ."""
    metric = job.state.metric
    drawn = job.layered if trials is None else trials
    curves = []
    for trial in drawn:
        if curve := _by_validation(trial, metric):
            curves.append((trial, curve))
    if not job.is_sweep or not curves:
        return None
    longest = max(curve[-1][0] for _, curve in curves)
    scores = (score for _, curve in curves for _, score in curve)
    chart = Chart(
        Axis.over("validation", (1, longest), whole=True),
        Axis.of_scores(metric, scores, job.state.mode),
    )
    for rung in _rungs(job, longest):
        chart.upright(rung, f"ASHA compares trials at validation {rung}")
    most = min(MOST_POINTS, max(_FEWEST_POINTS, _POINTS_IN_ALL // len(curves)))
    for trial, curve in curves:
        style, tip = job.style(trial), job.tip(trial)
        chart.line(curve, style, tip, most)
        chart.dot(*curve[-1], style, tip)
    return chart


def trial_curves(job: JobView) -> list[Chart]:
    """Draw the main trial's metrics by update, in training and in validation."""
    trial = job.main_trial
    if trial is None:
        return []
    series = {}
    for name, splits in _series(trial, job.state.metric).items():
        if named := {split: pairs for split, pairs in splits.items() if split}:
            series[name] = named
    validated = [name for name in series if "val" in series[name] and name != "rows"]
    wanted = dict.fromkeys([_split_and_name(job.state.metric, "")[1], "loss", *validated])
    names = [name for name in wanted if name in series][:_MOST_METRICS]
    if len({rate for _, rate in series.get("lr", {}).get("train", ())}) > 1:
        names.append("lr")
    return [_metric_chart(name, series[name], trial, job.unit) for name in names]


def all_curves(job: JobView, trial: TrialState) -> list[Chart]:
    """Draw a trial's validation metrics, the deciding one first, and all others that change."""
    series = _series(trial, job.state.metric)
    deciding = _split_and_name(job.state.metric, "")[1]
    validated = [name for name in series if "val" in series[name]]
    charts = []
    for name in dict.fromkeys([deciding, "loss", *validated, *series]):
        values = {value for pairs in series.get(name, {}).values() for _, value in pairs}
        if name != "rows" and (len(values) > 1 or name in validated):
            charts.append(_metric_chart(name, series[name], trial, job.unit))
    return charts


def _series(trial: TrialState, deciding: str) -> dict[str, dict[str, list[Pair]]]:
    """Group a trial's points by metric and split. A metric with no split has the split ""."""
    series: dict[str, dict[str, list[Pair]]] = {}
    for point in trial.points:
        split, name = _split_and_name(point.metric, deciding)
        if split != "test" and math.isfinite(point.value):
            series.setdefault(name, {}).setdefault(split, []).append((point.step, point.value))
    return series


def _split_and_name(metric: str, deciding: str) -> tuple[str, str]:
    """Split a name such as `val/loss`, or `eval_loss` from code that trains by itself."""
    found = re.fullmatch(r"(train|val|valid|validation|eval|test)[/_](.+)", metric)
    if not found:
        split = "val" if metric == deciding else ""
        return split, metric
    prefix, name = found.groups()
    split = prefix if prefix in ("train", "test") else "val"
    return split, name


def _metric_chart(name: str, splits: dict[str, list[Pair]], trial: TrialState, unit: str) -> Chart:
    steps, values = zip(*(pair for pairs in splits.values() for pair in pairs), strict=True)
    y = Axis.of_scores("", values, "min") if name == "loss" else Axis.over("", values)
    chart = Chart(Axis.over(unit, (0, *steps), whole=True), y, caption=name)
    if trial.best_step is not None:
        chart.upright(trial.best_step, f"The best model, at {unit} {trial.best_step}")
    for split, pairs in sorted(splits.items()):
        style, tip = (split, f"{split}/{name}") if split else ("train", name)
        chart.line(pairs, style, tip)
        if len(pairs) == 1:
            chart.dot(*pairs[0], style, tip)
    return chart


def _by_validation(trial: TrialState, metric: str) -> list[Pair]:
    counts = {step: count for count, step in enumerate(sorted(trial.verdicts), 1)}
    return [
        (counts[point.step], point.value)
        for point in trial.points
        if point.metric == metric and point.step in counts and math.isfinite(point.value)
    ]


def _rungs(job: JobView, longest: float) -> list[int]:
    if not (asha := job.sweep.asha):
        return []
    grace = job.state.grace if asha.grace == "auto" else asha.grace
    if grace is None:
        return []
    count = math.log(longest / grace) / math.log(asha.reduction_factor)
    rungs = {math.ceil(grace * asha.reduction_factor**k) for k in range(math.ceil(count))}
    return sorted(rung for rung in rungs if rung < longest)


class Bands(NamedTuple):
    charts: list[Chart]
    legend: list[tuple[str, str]]
    """The style and the name of each configuration."""


class _Point(NamedTuple):
    validation: int
    mean: float
    std: float


def bands(job: JobView, table: Ablation | None) -> Bands | None:
    """Draw a chart for each of the table's metrics that has a course over the validations."""
    if not table:
        return None
    styles = [f"group{index % _COLOURS}" for index in range(len(table.groups))]
    charts = []
    for metric in table.metrics:
        curves = [_mean_curve(job, group, metric) for group in table.groups]
        if any(curves) and not metric.startswith("test"):
            charts.append(_band_chart(metric, curves, styles, table.groups))
    legend = [(style, group.name) for style, group in zip(styles, table.groups, strict=True)]
    return Bands(charts[:_MOST_CHARTS], legend) if charts else None


def _mean_curve(job: JobView, group: Group, metric: str) -> list[_Point]:
    """Average the runs up to the end of the shortest, so that each point has the same runs."""
    runs = job.state.runs_of(job.state.trials[str(group.configuration)])
    whole = [run for run in runs if run.status == "completed"] or runs[:1]
    curves = [[metrics[metric] for _, metrics in run.validations(metric)] for run in whole]
    points = []
    for validation, scores in enumerate(zip(*curves, strict=False), 1):
        found = spread(scores)
        if found["mean"] is not None and math.isfinite(found["std"] or 0.0):
            points.append(_Point(validation, found["mean"], found["std"] or 0.0))
    return points


def _band_chart(
    metric: str, curves: list[list[_Point]], styles: list[str], groups: list[Group]
) -> Chart:
    points = [point for curve in curves for point in curve]
    edges = [point.mean + sign * point.std for point in points for sign in (-1, 1)]
    x = Axis.over("validation", [1, *(point.validation for point in points)], whole=True)
    chart = Chart(x, Axis.over("", edges), caption=metric)
    for curve, style, group in zip(curves, styles, groups, strict=True):
        if any(point.std for point in curve):
            chart.band([(at, mean - std, mean + std) for at, mean, std in curve], style, group.name)
        chart.line([(at, mean) for at, mean, _ in curve], style, group.name)
        if curve:
            chart.dot(curve[-1].validation, curve[-1].mean, style, group.name)
    return chart
