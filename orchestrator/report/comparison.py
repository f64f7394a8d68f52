"""Several jobs side by side: their scores, their curves, and what differs between them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from rich.console import Group, RenderableType
from rich.table import Table

from orchestrator.config import tree
from orchestrator.config.direction import infer_mode
from orchestrator.config.effect import LOSS_SETTINGS, PROBLEM_SETTINGS
from orchestrator.config.experiment import Experiment
from orchestrator.config.resolved import resolved
from orchestrator.redact import masked
from orchestrator.report.chart import Axis, Chart, Pair
from orchestrator.report.job import JobView
from orchestrator.report.text import clock, near, plain, tally
from orchestrator.runs.display import held_out_names, show
from orchestrator.runs.journal import current_state
from orchestrator.runs.state import repeat_seed
from orchestrator.runs.trial_state import TrialState
from orchestrator.storage import Folder

ABSENT = "–"
_DIGITS_OF_A_FLOAT = 17
_MOST_CHARTS = 9


class Row(NamedTuple):
    name: str
    cells: list[str]
    """There is one cell for each job."""
    best: tuple[int, ...] = ()
    """The cells that hold the best score."""


@dataclass(frozen=True)
class Comparison:
    """The jobs that are compared. A sweep is represented by its best trial."""

    jobs: list[JobView]

    @classmethod
    def of(cls, runs: Sequence[Folder]) -> Self:
        return cls([JobView(current_state(run), run) for run in runs])

    @property
    def labels(self) -> list[str]:
        names = [job.run.name for job in self.jobs]
        return names if len(set(names)) == len(names) else [near(job.run) for job in self.jobs]

    @property
    def metrics(self) -> list[str]:
        """The jobs' objectives, and then the other validation and test metrics."""
        names = [name for job in self.jobs for name in job.state.objectives]
        names += [name for job in self.jobs for name in held_out_names(job.scores)]
        return list(dict.fromkeys(names))

    def mode(self, metric: str) -> str | None:
        """Return a metric's direction, or None if its name leaves it open or the jobs disagree."""
        names = (metric, f"val/{metric.removeprefix('test/')}")
        ranked_by = [pair for job in self.jobs for pair in job.state.objectives.items()]
        modes = {mode for name, mode in ranked_by if name in names}
        if not modes:
            return infer_mode(metric)
        return modes.pop() if len(modes) == 1 else None

    def outcomes(self) -> list[Row]:
        states = [job.state for job in self.jobs]
        return [
            Row("status", [state.status for state in states]),
            Row("progress", [tally(state) for state in states]),
            Row("time", [clock(state.seconds) for state in states]),
            Row("best model", [_best_model(job) for job in self.jobs]),
        ]

    def scores(self) -> list[Row]:
        """No score is marked as the best where the runs define it differently."""
        differing = [row.name for row in self.settings()]
        other_losses = any(name.startswith(LOSS_SETTINGS) for name in differing)
        other_problems = any(name in PROBLEM_SETTINGS for name in differing)
        rows = []
        for metric in self.metrics:
            # Further digits are float32's noise: 51 of 60 may be 0.85 or 0.84999999.
            exact = (job.scores.get(metric) for job in self.jobs)
            values = [None if value is None else float(f"{value:.6g}") for value in exact]
            known = {value for value in values if value is not None and math.isfinite(value)}
            if not known:
                continue
            is_incomparable = other_problems or (metric.endswith("/loss") and other_losses)
            mode = None if is_incomparable else self.mode(metric)
            best: tuple[int, ...] = ()
            if mode and len(known) > 1:
                top = min(known) if mode == "min" else max(known)
                best = tuple(index for index, value in enumerate(values) if value == top)
            rows.append(Row(metric, _distinct_cells(values), best))
        return rows

    def settings(self) -> list[Row]:
        """Return the settings that differ, with defaults. Only sweeps have a `sweep` section."""
        searches = [_search(job) if job.is_sweep else None for job in self.jobs]
        rows = _differing([_settings(job) for job in self.jobs]) + _differing(searches)
        sections = list(Experiment.model_fields)
        return sorted(rows, key=lambda row: sections.index(row.name.partition(".")[0]))

    def circumstances(self) -> list[Row]:
        """Return what else differs, and may explain a difference in the scores."""
        return _differing([_circumstances(job) for job in self.jobs])


def as_table(comparison: Comparison) -> RenderableType:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for label in ("", *comparison.labels):
        table.add_column(plain(label), overflow="fold")
    settings = comparison.settings()
    parts = {
        "": comparison.outcomes(),
        "Scores": comparison.scores(),
        "Settings that differ": settings,
        "Data and versions": comparison.circumstances(),
    }
    for title, rows in parts.items():
        if title and rows:
            table.add_row()
            table.add_row(plain(title, "bold"))
        for name, cells, best in rows:
            styled = (plain(c, "bold green" if i in best else "") for i, c in enumerate(cells))
            table.add_row(plain(name), *styled)
    return table if settings else Group(table, "", "No setting differs.")


def _best_model(job: JobView) -> str:
    if not job.best or job.best.best_step is None:
        return ABSENT
    step = f"step {job.best.best_step}"
    return f"trial {job.best.key}, {step}" if job.is_sweep else step


def settings_of(job: JobView, trial: TrialState | None) -> tree.Tree:
    """Return the settings that a trial runs with, including defaults and without secrets."""
    experiment = Experiment._checked(job.state.settings)
    if job.is_sweep and trial:
        experiment = experiment._with(trial.params | job.sweep.values_of(trial.draw))
    settings: tree.Tree = masked(resolved(experiment))
    settings["seed"] = repeat_seed(experiment.seed, trial.repeat if trial else 0)
    del settings["sweep"]
    return settings


def _settings(job: JobView) -> tree.Tree:
    flat = tree.flatten(settings_of(job, job.best))
    if job.is_sweep and not job.best:  # No trial stands for it, so these have no one value.
        flat |= dict.fromkeys(job.sweep.space, "swept")
    return flat


def _search(job: JobView) -> tree.Tree:
    sweep = resolved(Experiment._checked(job.state.settings))["sweep"]
    return tree.flatten(masked({"sweep": sweep}))


def _circumstances(job: JobView) -> dict[str, Any]:
    found = {name.replace("_", " "): value for name, value in job.state.provenance.items()}
    if len(job.state.data) == 1:
        [data] = job.state.data.values()
        found |= {f"{split} rows": rows for split, rows in data["rows"].items()}
        found["data fingerprint"] = data["fingerprint"][:12]
    return found


def _differing(columns: Sequence[Mapping[str, Any] | None]) -> list[Row]:
    """Return a row for each key whose values differ. A column that is None takes no part."""
    rows = []
    for key in dict.fromkeys(key for column in columns for key in column or ()):
        first, *others = [column.get(key) for column in columns if column is not None]
        if any(other != first for other in others):
            rows.append(Row(key, _distinct_cells([(column or {}).get(key) for column in columns])))
    return rows


def _distinct_cells(values: Sequence[Any]) -> list[str]:
    """Format values, with more digits if the usual four would make two look the same."""
    cells = [ABSENT if value is None else show(value) for value in values]
    numbers = {value for value in values if isinstance(value, float)}
    if len(set(map(show, numbers))) == len(numbers):
        return cells
    for digits in range(5, _DIGITS_OF_A_FLOAT + 1):
        if len({f"{number:.{digits}g}" for number in numbers}) == len(numbers):
            break
    pairs = zip(values, cells, strict=True)
    return [f"{value:.{digits}g}" if isinstance(value, float) else cell for value, cell in pairs]


def overlaid_curves(comparison: Comparison) -> list[Chart]:
    """Draw a chart for each metric. Job i has the style `run<i>`, and a dot at its best model."""
    held_out = [name for name in comparison.metrics if not name.startswith("test")]
    names = dict.fromkeys([*held_out[:1], "train/loss", *held_out])
    charts = [_overlaid_chart(comparison, name) for name in names]
    return [chart for chart in charts if chart][:_MOST_CHARTS]


def _overlaid_chart(comparison: Comparison, metric: str) -> Chart | None:
    curves = [_curve(job, metric) for job in comparison.jobs]
    if not any(curves):
        return None
    steps, values = zip(*(pair for curve in curves for pair in curve), strict=True)
    # As it leaves out wild scores, the scale of a loss could lose a whole run that is poor.
    lowest = [min(value for _, value in curve) for curve in curves if curve]
    y = Axis.of_scores("", values, "min") if "loss" in metric else Axis.over("", values)
    if any(y.position(value) in (0, 100) for value in lowest):
        y = Axis.over("", values, log=min(values) > 0)
    caption = f"{metric} (log)" if y.log else metric
    chart = Chart(Axis.over("step", (0, *steps), whole=True), y, caption)
    drawn = zip(comparison.jobs, comparison.labels, curves, strict=True)
    for index, (job, label, curve) in enumerate(drawn):
        chart.line(curve, f"run{index}", label)
        for step, value in curve:
            if len(curve) == 1 or (job.best and step == job.best.best_step):
                chart.dot(step, value, f"run{index}", f"{label}: {show(value)} at step {step}")
    return chart


def _curve(job: JobView, metric: str) -> list[Pair]:
    trial = job.main_trial
    points = trial.points if trial else []
    return [(p.step, p.value) for p in points if p.metric == metric and math.isfinite(p.value)]
