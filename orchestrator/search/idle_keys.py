"""What a sweep's scores say of whether each swept key has an effect."""

import itertools
from collections.abc import Set
from typing import Any

from orchestrator.config.effect import goes_to_users_code
from orchestrator.config.experiment import Experiment
from orchestrator.runs.state import JobState
from orchestrator.runs.trial_state import TrialState

Curve = list[tuple[str, int, float]]
_FEWEST_DISTINCT_VALUES = 4
"""Two curves with fewer distinct values may be equal by chance."""
_ROUNDED_DIGITS = 4


def keys_that_changed_no_score(state: JobState) -> list[str]:
    """Return the swept keys for which trials that differ in nothing else have equal curves."""
    curves = _curves(state)
    # In this order a curve is followed by those that equal it or go on from it.
    order = sorted(curves, key=lambda name: (state.trials[name].total_steps or 0, curves[name]))
    suspects: set[frozenset[str]] = set()
    for one, other in itertools.pairwise(state.trials[name] for name in order):
        if _agree(one, other, curves) and not _may_tie_by_chance(one, curves[one.key]):
            shared = one.draw.keys() & other.draw.keys()
            suspects.add(frozenset(key for key in shared if one.draw[key] != other.draw[key]))
    idle: set[str] = set()
    for keys in suspects:
        if not keys <= idle and not _shown_to_matter(state, keys, curves):
            idle |= keys
    return sorted(idle)


def _may_tie_by_chance(trial: TrialState, curve: Curve) -> bool:
    """An accuracy or a rounded loss has few values, and poor trials often begin with the same."""
    if trial.status != "stopped":
        return False
    if any(
        "loss" in metric and value != round(value, _ROUNDED_DIGITS) for metric, _, value in curve
    ):
        return False
    return len({value for _, _, value in curve}) < _FEWEST_DISTINCT_VALUES


def untried_rivals(state: JobState, experiment: Experiment, winner: TrialState) -> dict[str, Any]:
    """Return another trial's value for each key of the user's code whose effect is in doubt."""
    keys = [key for key in winner.draw if goes_to_users_code(experiment, key)]
    if not keys:
        return {}
    curves, idle = _curves(state), keys_that_changed_no_score(state)
    draws = [state.trials[name].draw for name in curves]
    rivals: dict[str, Any] = {}
    for key in keys:
        if key in idle or _shown_to_matter(state, {key}, curves):
            continue
        others = [draw[key] for draw in draws if key in draw]
        furthest = max(others, key=lambda value: abs(value - winner.draw[key]), default=None)
        if furthest not in (None, winner.draw[key]):
            rivals |= experiment.sweep.values_of({key: furthest})
    return rivals


def _curves(state: JobState) -> dict[str, Curve]:
    scored = (t for t in state.searched if t.status in ("completed", "stopped") and t.verdicts)
    curves = {
        t.key: [
            (p.metric, p.step, p.value)
            for p in t.points
            if p.metric.startswith("val/") or p.metric == state.metric
        ]
        for t in scored
    }
    return {key: curve for key, curve in curves.items() if curve}


def _agree(one: TrialState, other: TrialState, curves: dict[str, Curve]) -> bool:
    """Whether two trials have the same curves, as far as a scheduler let the shorter one come."""
    shorter, longer = sorted((one, other), key=lambda trial: len(curves[trial.key]))
    length = len(curves[shorter.key]) if shorter.status == "stopped" else None
    same_plan = one.total_steps == other.total_steps
    return same_plan and curves[shorter.key] == curves[longer.key][:length]


def _shown_to_matter(state: JobState, keys: Set[str], curves: dict[str, Curve]) -> bool:
    """Whether two trials that differ in no other key have different curves."""
    first: dict[str, TrialState] = {}
    for trial in (state.trials[name] for name in curves):
        others = repr({name: value for name, value in trial.draw.items() if name not in keys})
        if not _agree(first.setdefault(others, trial), trial, curves):
            return True
    return False
