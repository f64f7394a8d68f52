"""What a sweep's scores say of whether each swept key has an effect."""

from collections import defaultdict
from typing import Any

from orchestrator.config.effect import goes_to_users_code
from orchestrator.config.experiment import Experiment
from orchestrator.runs.state import JobState, TrialState

Curve = list[tuple[str, int, float]]


def keys_that_changed_no_score(state: JobState) -> list[str]:
    """Trials that differ in it have the same curves, and none that differ in it alone do not."""
    curves = _curves(state)
    twins: defaultdict[Any, list[TrialState]] = defaultdict(list)
    for key, curve in curves.items():
        twins[tuple(point for point in curve if point[1] == curve[0][1])].append(state.trials[key])
    suspects: set[str] = set()
    for trials in twins.values():
        longest = max(trials, key=lambda trial: len(curves[trial.key]))
        for trial in (trial for trial in trials if _agree(trial, longest, curves)):
            shared = trial.draw.keys() & longest.draw.keys()
            suspects |= {key for key in shared if trial.draw[key] != longest.draw[key]}
    return sorted(key for key in suspects if not _shown_to_matter(state, key, curves))


def untried_rivals(state: JobState, experiment: Experiment, winner: TrialState) -> dict[str, Any]:
    """For each key of the user's code that the scores leave in doubt, a sound trial's value."""
    keys = [key for key in winner.draw if goes_to_users_code(experiment, key)]
    curves = _curves(state) if keys else {}
    idle = keys_that_changed_no_score(state) if keys else []
    rivals: dict[str, Any] = {}
    for key in (k for k in keys if k not in idle and not _shown_to_matter(state, k, curves)):
        others = [d[key] for name in curves if key in (d := state.trials[name].draw)]
        furthest = max(others, key=lambda value: abs(value - winner.draw[key]), default=None)
        if furthest not in (None, winner.draw[key]):
            rivals |= experiment.sweep.values_of({key: furthest})
    return rivals


def _curves(state: JobState) -> dict[str, Curve]:
    sound = (t for t in state.searched if t.status in ("completed", "stopped") and t.verdicts)
    curves = {
        t.key: [
            (p.metric, p.step, p.value)
            for p in t.points
            if p.metric.startswith("val/") or p.metric == state.metric
        ]
        for t in sound
    }
    return {key: curve for key, curve in curves.items() if curve}


def _agree(one: TrialState, other: TrialState, curves: dict[str, Curve]) -> bool:
    """As far as a scheduler let the shorter one come."""
    shorter, longer = sorted((one, other), key=lambda trial: len(curves[trial.key]))
    length = len(curves[shorter.key]) if shorter.status == "stopped" else None
    same_plan = one.total_steps == other.total_steps
    return same_plan and curves[shorter.key] == curves[longer.key][:length]


def _shown_to_matter(state: JobState, key: str, curves: dict[str, Curve]) -> bool:
    first: dict[str, TrialState] = {}
    for trial in (state.trials[name] for name in curves):
        others = repr({name: value for name, value in trial.draw.items() if name != key})
        if not _agree(first.setdefault(others, trial), trial, curves):
            return True
    return False
