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
"""The same for the median of the best trials. Also the margin that a narrower range leaves."""
_WIDER = 0.5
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
        share, edge = self.share(value), 0 if self.dimension.choice else edge
        if share <= edge and self.bounds[0] != 0:
            return "lower"
        return "upper" if share >= 1 - edge else None

    @property
    def winners_side(self) -> str | None:
        return self.side(self.best[0], EDGE) if self.of_winner else None

    @property
    def edge(self) -> str | None:
        several = self.best[2:] and self.side(statistics.median(self.best), _NEAR)
        return self.winners_side or several or None


def _ranges(job: JobView) -> list[_Range]:
    if not job.best or len(job.ranked) < 2:
        return []
    count = max(3, len(job.ranked) // 10) if len(job.ranked) >= _ENOUGH_TO_NARROW else 1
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
    return None if dimension.places and not dimension.places[2:] else dimension.bounds


def edge_warnings(job: JobView) -> list[str]:
    """Nothing is said of a lower bound of 0, or of two values, which are both edges."""
    found = []
    for own in _ranges(job):
        if own.of_winner and own.dimension.place_of(own.best[0]) is None:
            found.append(
                f"The best {own.key}, {show(own.best[0])}, is from before a resume took it out of "
                "the search space."
            )
            continue
        if not own.edge:
            continue
        where = f"The best {own.key}, {show(own.best[0])}, lies at"
        if not own.winners_side:
            where = f"The {own.key} of most of the {len(own.best)} best trials lies near"
        found.append(
            f"{where} the {own.edge} edge of its range, {show(own.bounds[0])} to "
            f"{show(own.bounds[1])}. A better value may lie beyond it."
        )
    return found


def write_next(job: JobView) -> str | None:
    """Writes `next.yaml` for a sweep that has a winner, and returns its space as YAML."""
    if not (job.is_sweep and job.state.winner and job.sweep.space):
        return None
    settings, experiment = dict(job.state.settings), Experiment._checked(job.state.settings)
    space = {key: d.model_dump(mode="json") for key, d in job.sweep.space.items()}
    space |= settings.get("sweep", {}).get("space", {})
    space = {key: without_retired(written) for key, written in space.items()}
    parents = {name for dimension in job.sweep.space.values() for name in dimension.when or ()}
    for own in (own for own in _ranges(job) if own.key not in parents):
        values = _next_values(own, narrows=len(job.ranked) >= _ENOUGH_TO_NARROW)
        with contextlib.suppress(InputError):  # The setting has a limit there.
            chosen = job.sweep.values_of(job.best.draw) if job.best else {}
            for value in values:
                experiment._with(chosen | {own.key: value})
            space[own.key] = space[own.key] | {own.dimension.kind: values}
    sweep = settings.get("sweep", {}) | {"space": space}
    if job.sweep.search != "grid" and not job.sweep.variants:
        sweep["start_from"] = ["." if job.run.local else str(job.run)]
    text = yaml_io.dump(settings | {"sweep": sweep})
    write_editable(job.run, layout.NEXT, (_HEADING + text).encode(errors="replace"))
    return "\n".join(f"{key}: {yaml_io.dump(d, inline=True).strip()}" for key, d in space.items())


def _next_values(own: _Range, narrows: bool) -> list[Any]:
    """Return a key's choices, or its bounds, for the next sweep."""
    if choice := own.dimension.offered:
        if own.best[0] not in choice:  # A resume has removed it.
            return sorted({*choice, own.best[0]})
        if not own.edge:
            return choice
        last, before = sorted(set(choice), reverse=own.edge == "upper")[:2]
        further = _within_reach(
            last * last / before if last * before > 0 else 2 * last - before, own
        )
        whole = all(type(value) is int for value in choice)
        value = max(round(further), min(own.bounds[0], 1)) if whole else float(f"{further:.3g}")
        return sorted({*choice, value})
    shares = [own.share(value) for value in own.best]
    low, high = own.bounds
    # A share lies outside [0, 1] if a resume has narrowed the range since that trial.
    if own.edge == "lower" or min(shares) < 0:
        low = _rounded(own, min(-_WIDER, min(shares) - _NEAR))
    elif narrows and min(shares) > _NEAR:
        low = _rounded(own, min(shares) - _NEAR)
    if own.edge == "upper" or max(shares) > 1:
        high = _rounded(own, max(1 + _WIDER, max(shares) + _NEAR))
    elif narrows and max(shares) < 1 - _NEAR:
        high = _rounded(own, max(shares) + _NEAR)
    is_sound = low < high and low <= min(own.best) and max(own.best) <= high
    return [low, high] if is_sound else list(own.bounds)


def _rounded(own: _Range, share: float) -> float:
    value = _within_reach(own.at(share), own)
    if own.dimension.is_whole:
        whole = math.floor(value) if value < min(own.best) else math.ceil(value)
        return max(whole, min(own.bounds[0], 1))
    return float(f"{value:.3g}")


def _within_reach(value: float, own: _Range) -> float:
    """What was positive stays so, and what was a fraction stays one."""
    low, high = min(own.bounds[0], *own.best), max(own.bounds[1], *own.best)
    if value <= 0 <= low:
        return low / 2
    return min(value, (1 + high) / 2) if 0 <= low < high <= 1 else value
