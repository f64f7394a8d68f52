"""Whether each range was wide enough, and the space to try next."""

import contextlib
import math
import statistics
from dataclasses import dataclass
from typing import Any

from orchestrator.config import yaml_io
from orchestrator.config.experiment import Experiment
from orchestrator.config.space import Dimension, without_retired
from orchestrator.errors import InputError
from orchestrator.report.job import JobView
from orchestrator.runs import layout
from orchestrator.runs.display import show
from orchestrator.runs.editable import write_editable
from orchestrator.runs.trial_state import TrialState

EDGE = 0.05
"""The share of a range, at each end, that counts as its edge."""
_NEAR = 0.15
"""The edge for the median of the best trials, and the margin that a narrower range leaves."""
_WIDER = 0.5
_FEWEST_LEADERS = 3
_ENOUGH_TO_NARROW = 12
_HEADING = "# A sweep to run after this one, with ranges that follow its best trials.\n"


@dataclass(frozen=True)
class _Range:
    """A numeric key, and the values that the best trials have for it: the winner's first."""

    key: str
    dimension: Dimension
    bounds: tuple[float, float]
    best: list[float]
    of_winner: bool

    def share(self, value: float) -> float:
        scale = math.log if self.dimension.is_log else float
        low, high = map(scale, self.bounds)
        return (scale(value) - low) / (high - low)

    def at(self, share: float) -> float:
        low, high = self.bounds
        return low * (high / low) ** share if self.dimension.is_log else low + share * (high - low)

    def side(self, value: float, edge: float) -> str | None:
        """Name the edge that a value lies at, if any. Among choices, only the outermost do."""
        if self.dimension.choice:
            edge = 0
        share = self.share(value)
        if share <= edge and self.bounds[0] != 0:
            return "lower"
        return "upper" if share >= 1 - edge else None

    @property
    def winners_side(self) -> str | None:
        return self.side(self.best[0], EDGE) if self.of_winner else None

    @property
    def edge(self) -> str | None:
        if self.winners_side:
            return self.winners_side
        if len(self.best) < _FEWEST_LEADERS:
            return None
        return self.side(statistics.median(self.best), _NEAR)


def _ranges(job: JobView) -> list[_Range]:
    if not job.best or len(job.ranked) < 2:
        return []
    count = (
        max(_FEWEST_LEADERS, len(job.ranked) // 10) if len(job.ranked) >= _ENOUGH_TO_NARROW else 1
    )
    others = [trial for trial in job.ranked if trial.number != job.best.number]
    leaders: list[TrialState] = [job.best, *others][:count]
    if len(job.state.objectives) > 1:
        leaders += [trial for trial in job.state.pareto() if trial not in leaders]
    found = []
    for key, dimension in job.sweep.space.items():
        values = [trial.params[key] for trial in leaders if key in trial.draw]
        if values and (bounds := _bounds(dimension)):
            found.append(_Range(key, dimension, bounds, values, key in job.best.draw))
    return found


def _bounds(dimension: Dimension) -> tuple[float, float] | None:
    if choice := dimension.offered:
        numeric = all(type(value) in (int, float) for value in choice)
        return (min(choice), max(choice)) if numeric and len(set(choice)) > 2 else None
    if dimension.places and not dimension.places[2:]:  # Two values are both edges.
        return None
    return dimension.bounds


def edge_warnings(job: JobView) -> list[str]:
    """Warn of best values at an edge, except at a lower bound of 0 or among only two values."""
    found = []
    for swept in _ranges(job):
        if swept.of_winner and swept.dimension.place_of(swept.best[0]) is None:
            found.append(
                f"The best {swept.key}, {show(swept.best[0])}, is from before a resume took it out "
                "of the search space."
            )
            continue
        if not swept.edge:
            continue
        where = f"The best {swept.key}, {show(swept.best[0])}, lies at"
        if not swept.winners_side:
            where = f"The {swept.key} of most of the {len(swept.best)} best trials lies near"
        found.append(
            f"{where} the {swept.edge} edge of its range, {show(swept.bounds[0])} to "
            f"{show(swept.bounds[1])}. A better value may lie beyond it."
        )
    return found


def write_next(job: JobView) -> str | None:
    """Write `next.yaml` for a sweep that has a winner, and return its space as YAML."""
    if not (job.is_sweep and job.state.winner and job.sweep.space):
        return None
    settings, experiment = dict(job.state.settings), Experiment._checked(job.state.settings)
    space = {key: d.model_dump(mode="json") for key, d in job.sweep.space.items()}
    space |= settings.get("sweep", {}).get("space", {})
    space = {key: without_retired(written) for key, written in space.items()}
    parents = {name for dimension in job.sweep.space.values() for name in dimension.when or ()}
    for swept in _ranges(job):
        if swept.key in parents:
            continue
        values = _next_values(swept, narrows=len(job.ranked) >= _ENOUGH_TO_NARROW)
        with contextlib.suppress(InputError):  # The setting has a limit there.
            chosen = job.sweep.values_of(job.best.draw) if job.best else {}
            for value in values:
                experiment._with(chosen | {swept.key: value})
            space[swept.key] = space[swept.key] | {swept.dimension.kind: values}
    sweep = settings.get("sweep", {}) | {"space": space}
    if job.sweep.search != "grid" and not job.sweep.variants:
        sweep["start_from"] = ["." if job.run.local else str(job.run)]
    text = yaml_io.dump(settings | {"sweep": sweep})
    write_editable(job.run, layout.NEXT, (_HEADING + text).encode(errors="replace"))
    return "\n".join(f"{key}: {yaml_io.dump(d, inline=True).strip()}" for key, d in space.items())


def _next_values(swept: _Range, narrows: bool) -> list[Any]:
    """Return a key's choices, or its bounds, for the next sweep."""
    if choice := swept.dimension.offered:
        return _next_choices(swept, choice)
    return _next_bounds(swept, narrows)


def _next_choices(swept: _Range, choice: list[Any]) -> list[Any]:
    """Add a choice beyond the edge at which the best trials lie."""
    if swept.best[0] not in choice:  # A resume has removed it.
        return sorted({*choice, swept.best[0]})
    if not swept.edge:
        return choice
    last, before = sorted(set(choice), reverse=swept.edge == "upper")[:2]
    have_same_sign = last * before > 0
    further = last * last / before if have_same_sign else 2 * last - before
    further = _within_reach(further, swept)
    if all(type(value) is int for value in choice):
        added = max(round(further), min(swept.bounds[0], 1))
    else:
        added = float(f"{further:.3g}")
    return sorted({*choice, added})


def _next_bounds(swept: _Range, narrows: bool) -> list[Any]:
    """Widen a range where the best trials lie at its edge, and if it `narrows`, cut the rest."""
    shares = [swept.share(value) for value in swept.best]
    low, high = swept.bounds
    # A share lies outside [0, 1] if a resume has narrowed the range since that trial.
    if swept.edge == "lower" or min(shares) < 0:
        low = _rounded(swept, min(-_WIDER, min(shares) - _NEAR))
    elif narrows and min(shares) > _NEAR:
        low = _rounded(swept, min(shares) - _NEAR)
    if swept.edge == "upper" or max(shares) > 1:
        high = _rounded(swept, max(1 + _WIDER, max(shares) + _NEAR))
    elif narrows and max(shares) < 1 - _NEAR:
        high = _rounded(swept, max(shares) + _NEAR)
    is_sound = low < high and low <= min(swept.best) and max(swept.best) <= high
    return [low, high] if is_sound else list(swept.bounds)


def _rounded(swept: _Range, share: float) -> float:
    value = _within_reach(swept.at(share), swept)
    if swept.dimension.is_whole:
        whole = math.floor(value) if value < min(swept.best) else math.ceil(value)
        return max(whole, min(swept.bounds[0], 1))
    return float(f"{value:.3g}")


def _within_reach(value: float, swept: _Range) -> float:
    """Limit a new bound, so that a positive setting stays positive, and a fraction below 1."""
    low, high = min(swept.bounds[0], *swept.best), max(swept.bounds[1], *swept.best)
    if value <= 0 <= low:
        return low / 2
    return min(value, (1 + high) / 2) if 0 <= low < high <= 1 else value
