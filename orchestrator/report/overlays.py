"""The curves of several jobs, with one chart for each metric."""

import math

from orchestrator.report.axes import Axis
from orchestrator.report.chart import Chart, Pair
from orchestrator.report.comparison import Comparison
from orchestrator.report.job import JobView
from orchestrator.runs.display import show

_MOST_CHARTS = 9


def overlaid_curves(comparison: Comparison) -> list[Chart]:
    """Job i has the style `run<i>`. A dot marks its best model."""
    held_out = [name for name in comparison.metrics if not name.startswith("test")]
    names = dict.fromkeys([*held_out[:1], "train/loss", *held_out])
    charts = [_chart(comparison, name) for name in names]
    return [chart for chart in charts if chart][:_MOST_CHARTS]


def _chart(comparison: Comparison, metric: str) -> Chart | None:
    curves = [_curve(job, metric) for job in comparison.jobs]
    if not any(curves):
        return None
    steps, values = zip(*(pair for curve in curves for pair in curve), strict=True)
    # As it leaves out wild scores, the scale of a loss could lose a whole run that is poor.
    lowest = [min(value for _, value in curve) for curve in curves if curve]
    y = Axis.of_scores("", values, "min") if "loss" in metric else Axis.over("", values)
    if any(y.place(value) in (0, 100) for value in lowest):
        y = Axis.over("", values, log=min(values) > 0)
    chart = Chart(Axis.over("step", (0, *steps), whole=True), y, metric + " (log)" * y.log)
    drawn = zip(comparison.jobs, comparison.labels, curves, strict=True)
    for index, (job, label, curve) in enumerate(drawn):
        chart.line(curve, f"run{index}", label)
        for step, value in curve:
            if len(curve) == 1 or (job.best and step == job.best.best_step):
                chart.dot(step, value, f"run{index}", f"{label}: {show(value)} at step {step}")
    return chart


def _curve(job: JobView, metric: str) -> list[Pair]:
    """A single run is drawn even if it has diverged or failed."""
    trial = job.best if job.is_sweep else next(iter(job.order), None)
    points = trial.points if trial else []
    return [(p.step, p.value) for p in points if p.metric == metric and math.isfinite(p.value)]
