"""The winner's outputs on validation data, as a confusion matrix or as charts."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestrator.errors import InputError
from orchestrator.report.axes import Axis
from orchestrator.report.chart import Chart, Pair
from orchestrator.report.job import JobView
from orchestrator.runs import layout


class Matrix(NamedTuple):
    classes: list[str]
    counts: list[list[int]]
    """[true class][predicted class]"""
    named: int
    """How many of the classes are real ones. After them may come one for all the others."""


@dataclass(frozen=True)
class Outputs:
    title: str
    note: str
    matrix: Matrix | None = None
    charts: list[Chart] = field(default_factory=list)
    legend: dict[str, str] = field(default_factory=dict)


def outputs(job: JobView) -> Outputs | None:
    if not job.best or not (folder := job.folder(job.best)).exists(layout.SAMPLE_OUTPUTS):
        return None
    try:
        stored = folder.read_versioned(layout.SAMPLE_OUTPUTS, layout.SAMPLE_OUTPUTS_FORMAT)
    except InputError as error:
        return Outputs("Predictions", str(error))
    if stored.get("step") != job.best.best_step:  # a resumed run has found a better model
        return None
    rows, whole = stored["rows"], stored["of_rows"]
    part = f"all {whole:,}" if rows == whole else f"{rows:,} of the {whole:,}"
    if stored["kind"] == "confusion":
        classes, counts = stored["classes"], stored["counts"]
        matrix = Matrix([*classes, "all others"][: len(counts)], counts, len(classes))
        note = f"On {part} validation rows. Shades are shares of each true class."
        return Outputs("Confusion matrix", note, matrix)
    if stored["kind"] == "regression":
        charts = [_scatter(name, pairs) for name, pairs in stored["targets"].items()]
        note = f"On {part} validation rows, in the data's units. A perfect model lies on the line."
        return Outputs("Predicted against true", note, charts=charts)
    windows = stored["windows"]
    return Outputs(
        "Forecasts",
        f"For {part} validation windows, evenly spaced, in the data's units.",
        charts=[_forecast(n, i, w) for n in windows[0]["true"] for i, w in enumerate(windows, 1)],
        legend={"train": "true", "val": "forecast"},
    )


def _scatter(name: str, pairs: list[list[Any]]) -> Chart:
    known = [pair for pair in pairs if None not in pair]
    values = [value for pair in known for value in pair]
    chart = Chart(Axis.over("true", values), Axis.over("predicted", values), caption=name)
    chart.line([(chart.x.low,) * 2, (chart.x.high,) * 2], "guide")
    for true, predicted in known:
        chart.dot(true, predicted, "val")
    return chart


def _forecast(name: str, number: int, window: dict[str, Any]) -> Chart:
    past = window.get("past", {}).get(name, [])
    true = _timed(past + window["true"][name], 1 - len(past))
    predicted = _timed(window["predicted"][name], 1)
    x = Axis.over("steps ahead", (step for step, _ in true + predicted), whole=True)
    y = Axis.over("", (value for _, value in true + predicted))
    chart = Chart(x, y, caption=f"{name}, window {number}")
    chart.upright(0, "The last step that the model saw")
    for pairs, style in ((true, "train"), (predicted, "val")):
        chart.line(pairs, style)
        if len(pairs) == 1:
            chart.dot(*pairs[0], style)
    return chart


def _timed(values: list[float | None], first: int) -> list[Pair]:
    return [(step, value) for step, value in enumerate(values, first) if value is not None]
