"""The learning curves of configurations: each a mean over its seeds, within a band."""

import math
from typing import NamedTuple

from orchestrator.report.ablation import Ablation
from orchestrator.report.axes import Axis
from orchestrator.report.chart import Chart
from orchestrator.report.job import JobView
from orchestrator.runs.groups import Group, spread

_COLOURS = 8
_MOST_CHARTS = 4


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
            charts.append(_chart(metric, curves, styles, table.groups))
    legend = [(style, group.name) for style, group in zip(styles, table.groups, strict=True)]
    return Bands(charts[:_MOST_CHARTS], legend) if charts else None


def _mean_curve(job: JobView, group: Group, metric: str) -> list[_Point]:
    """End where the shortest run does, so that every point is a mean of the same runs."""
    runs = job.state.runs_of(job.state.trials[str(group.configuration)])
    whole = [run for run in runs if run.status == "completed"] or runs[:1]
    curves = [[metrics[metric] for _, metrics in run.validations(metric)] for run in whole]
    points = []
    for validation, scores in enumerate(zip(*curves, strict=False), 1):
        found = spread(scores)
        if found["mean"] is not None and math.isfinite(found["std"] or 0.0):
            points.append(_Point(validation, found["mean"], found["std"] or 0.0))
    return points


def _chart(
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
