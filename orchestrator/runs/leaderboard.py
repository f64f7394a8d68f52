"""A job's trials by rank. The console, the report, a notebook and the dashboard draw this table."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from orchestrator.runs.display import held_out, show
from orchestrator.runs.state import JobState
from orchestrator.runs.trial_state import TrialState

_MOST_METRICS = 4
_VARIANT = "variant"


class Cell(NamedTuple):
    text: str
    number: float | None = None
    """What a numeric cell is sorted by, with all its digits."""


class Row(NamedTuple):
    trial: TrialState
    rank: int | None
    """The rank is None for a trial without a score, and for a run that confirms another."""
    metrics: dict[str, float]
    """The metrics that rank the trial: means with `sweep.seeds`, and none without a score."""

    def metric(self, name: str) -> Cell:
        return _cell(self.metrics.get(name, ""))

    def param(self, key: str) -> Cell:
        return _cell(self.trial.variant if key == _VARIANT else self.trial.params.get(key, ""))


@dataclass(frozen=True)
class Leaderboard:
    metrics: list[str]
    """The objectives, and then a few other validation metrics."""
    keys: list[str]
    """The settings that the trials were given."""
    rows: list[Row]
    """The ranked trials first, and then the others in the order of their creation."""

    @property
    def columns(self) -> list[str]:
        return [*self.metrics, *self.keys]

    def cells(self, row: Row) -> list[Cell]:
        return [*map(row.metric, self.metrics), *map(row.param, self.keys)]


def leaderboard(state: JobState) -> Leaderboard:
    ranked = state.ranked()
    rows = [Row(trial, rank, state.mean_metrics(trial)) for rank, trial in enumerate(ranked, 1)]
    ranked_keys = {trial.key for trial in ranked}
    for key, trial in state.trials.items():
        if key not in ranked_keys:
            has_score = trial.score(state.metric) is not None
            rows.append(Row(trial, None, trial.metrics if has_score else {}))

    others = held_out(ranked[0].metrics, state.metric) if ranked else {}
    metrics = list(dict.fromkeys([*state.objectives, *others]))
    most = max(_MOST_METRICS, len(state.objectives))
    keys = list(dict.fromkeys(key for trial in state.searched for key in trial.params))
    if state.variants:
        keys.insert(0, _VARIANT)
    return Leaderboard(metrics[:most], keys, rows)


def _cell(value: Any) -> Cell:
    numeric = type(value) in (int, float) and math.isfinite(value)
    return Cell(show(value), value if numeric else None)
