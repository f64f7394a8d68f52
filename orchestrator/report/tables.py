"""The leaderboard, and the trials that went wrong."""

import math
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from orchestrator.failure import without_command
from orchestrator.redact import redact
from orchestrator.report.job import JobView
from orchestrator.report.summary import held_out_names
from orchestrator.runs.display import show
from orchestrator.runs.trial_state import TrialState

_MOST_METRICS = 4
_LONGEST_ERROR = 6000
_CAUSES = {
    "input": "bad input",
    "code": "an error in the code",
    "machine": "a fault of the machine",
}


class Cell(NamedTuple):
    text: str
    number: float | None = None
    """What a numeric cell is sorted by, with all its digits."""


class Row(NamedTuple):
    trial: TrialState
    rank: int | None
    style: str
    cells: list[Cell]


class Leaderboard(NamedTuple):
    columns: list[str]
    rows: list[Row]


@dataclass
class Trouble:
    """Trials whose messages differ in their numbers at most. `text` is that of the first."""

    what: str
    text: str
    trials: list[str] = field(default_factory=list)


def held_out(metrics: dict[str, float], first: str) -> dict[str, float]:
    """The validation and test metrics, after the deciding one."""
    names = [n for n in (first, *held_out_names(metrics)) if n in metrics] or ["train/loss"]
    return {name: metrics[name] for name in names if name in metrics}


def leaderboard(job: JobView) -> Leaderboard:
    metric, keys = job.state.metric, list(job.sweep.space)
    others = held_out(job.ranked[0].metrics, metric) if job.ranked else {}
    metrics = list(dict.fromkeys([*job.state.objectives, *others]))
    metrics = metrics[: max(_MOST_METRICS, len(job.state.objectives))]
    rows = []
    for rank, trial in enumerate(job.order, 1):
        scored = rank <= len(job.ranked)
        cells = [_cell(trial.metrics.get(name, "") if scored else "") for name in metrics]
        cells += [_cell(trial.params.get(key, "")) for key in keys]
        rows.append(Row(trial, rank if scored else None, job.style(trial), cells))
    return Leaderboard([*metrics, *keys], rows)


def troubles(job: JobView) -> list[Trouble]:
    """The commonest first."""
    found: dict[tuple[str, str], Trouble] = {}
    for trial in job.state.trials.values():
        if met := _trouble(trial):
            what, text = met
            kind = (what, re.sub(r"\d+", "0", without_command(text)))
            found.setdefault(kind, Trouble(what, _shortened(text))).trials.append(trial.key)
    return sorted(found.values(), key=lambda trouble: -len(trouble.trials))


def _trouble(trial: TrialState) -> tuple[str, str] | None:
    if trial.status == "failed":
        return f"Failed through {_CAUSES[trial.cause or 'code']}", trial.error or ""
    if trial.status == "diverged":
        return "Diverged", trial.reason or "The loss was no longer finite."
    if trial.status == "pending" and trial.reason:
        return "Paused", trial.reason
    return None


def _shortened(text: str) -> str:
    text, half = redact(text), _LONGEST_ERROR // 2
    return text if len(text) <= _LONGEST_ERROR else f"{text[:half]}\n…\n{text[-half:]}"


def _cell(value: Any) -> Cell:
    numeric = type(value) in (int, float) and math.isfinite(value)
    return Cell(show(value), value if numeric else None)
