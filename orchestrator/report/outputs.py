"""The winner's outputs: a confusion matrix or charts of its predictions, and its pictures."""

import re
from base64 import b64encode
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from orchestrator.errors import InputError
from orchestrator.report.chart import Axis, Chart, Pair
from orchestrator.report.job import JobView
from orchestrator.runs import layout
from orchestrator.runs.trial_state import TrialState

MOST_BYTES = 2_000_000
"""All embedded files together may be this large."""

# A browser runs no script in an SVG file that is shown as an image.
_TYPES = {
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".jpeg": "image/jpeg",
    ".gif": "image/gif",
    ".webp": "image/webp",
    ".svg": "image/svg+xml",
    ".mp4": "video/mp4",
    ".webm": "video/webm",
}
_STEP = re.compile(r"-(\d{8,})(?=\.\w+$)")


class Matrix(NamedTuple):
    classes: list[str]
    counts: list[list[int]]
    """The counts are indexed by the true class, and then by the predicted one."""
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
    charts = []
    for name in windows[0]["true"]:
        charts += [_forecast(name, number, window) for number, window in enumerate(windows, 1)]
    return Outputs(
        "Forecasts",
        f"For {part} validation windows, evenly spaced, in the data's units.",
        charts=charts,
        legend={"train": "true", "val": "forecast"},
    )


def _scatter(name: str, pairs: list[list[Any]]) -> Chart:
    known = [pair for pair in pairs if None not in pair]
    values = [value for pair in known for value in pair]
    chart = Chart(Axis.over("true", values), Axis.over("predicted", values), caption=name)
    chart.line([(chart.x.low, chart.x.low), (chart.x.high, chart.x.high)], "guide")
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


class Picture(NamedTuple):
    name: str
    source: str | None
    """The picture as a data URI, or None if it is too large to embed."""


def pictures(job: JobView) -> list[Picture]:
    if not job.best:
        return []
    found, room = [], MOST_BYTES
    for name in _chosen_pictures(job.best):
        try:
            content = job.folder(job.best).read(name)
        except FileNotFoundError:
            continue
        if len(content) > room:
            found.append(Picture(name, None))
            continue
        room -= len(content)
        found.append(
            Picture(name, f"data:{_media_type(name)};base64,{b64encode(content).decode()}")
        )
    return found


def _chosen_pictures(trial: TrialState) -> list[str]:
    """Choose one version of each picture: the best model's, or else the latest."""
    versions: dict[str, list[str]] = {}
    for name in filter(_media_type, trial.artifacts):
        versions.setdefault(_STEP.sub("", name), []).append(name)
    best = f"-{trial.best_step or 0:08d}."
    return [next((n for n in names if best in n), names[-1]) for names in versions.values()]


def _media_type(name: str) -> str | None:
    return _TYPES.get(PurePosixPath(name).suffix.lower())
