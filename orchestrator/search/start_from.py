"""`sweep.start_from`: the settings to try first, and what earlier sweeps have found."""

import math
from collections.abc import Mapping
from typing import Any

from orchestrator.config import tree
from orchestrator.config.direction import infer_mode
from orchestrator.config.experiment import Experiment
from orchestrator.config.resolved import given_modes, resolved
from orchestrator.config.space import (
    Dimension,
    Draw,
    Space,
    active_values,
    condition_holds,
    fits,
    keys_in_order,
    places_allowed_by,
)
from orchestrator.config.sweep import SWEEPABLE
from orchestrator.errors import InputError, suggest
from orchestrator.runs.journal import read_state
from orchestrator.runs.state import JobState
from orchestrator.runs.trial_state import TrialState
from orchestrator.search.comparable import judged_alike
from orchestrator.storage import Folder

_KEY = "sweep.start_from"


def read_start(experiment: Experiment, skip: int = 0) -> dict[str, list[Any]]:
    """Return `JobState.first_draws` and `inherited`, so that a resume needs no earlier folder.

    The first `skip` entries of `start_from` are left out, since the job has read them before.
    """
    sweep, space = experiment.sweep, experiment.sweep.space
    folders = [entry for entry in sweep.start_from if isinstance(entry, str)]
    read_folders = sum(isinstance(entry, str) for entry in sweep.start_from[:skip])
    first = [_given_draw(experiment, n) for n in range(skip - read_folders, len(sweep.given))]
    inherited: list[dict[str, Any]] = []
    for source, folder in enumerate(folders[read_folders:], read_folders + 1):
        earlier = _earlier_sweep(folder, experiment)
        diverged = [trial for trial in earlier.searched if trial.status == "diverged"]
        draws = _translated(earlier, [*earlier.ranked(), *diverged], experiment)
        if not any(draw for _, draw in draws):
            raise InputError(f"{_KEY}: no trial of {folder} has a score and values of sweep.space.")
        inherited += _inherited_scores(earlier, draws, experiment, source)
        best = _best_draw_within(space, draws)
        if best and best not in first:
            first.append(best)
    return {"first_draws": first, "inherited": inherited}


def _inherited_scores(
    earlier: JobState, draws: list[tuple[TrialState, Draw]], experiment: Experiment, source: int
) -> list[dict[str, Any]]:
    """Return the draws and scores of the earlier trials that were judged as this sweep's are."""
    before = Experiment._checked(earlier.settings)
    inherited = []
    for trial, draw in draws:
        if not judged_alike(before._with(chosen_for(before, earlier, trial)), experiment):
            continue
        metrics = {}
        if trial.status != "diverged":
            means = earlier.mean_metrics(trial)
            scored = means.keys() & given_modes(experiment, "sweep")
            metrics = {name: means[name] for name in scored}
        inherited.append({"draw": draw, "metrics": metrics, "source": source})
    return inherited


def _best_draw_within(space: Space, ranked: list[tuple[TrialState, Draw]]) -> Draw | None:
    for trial, draw in ranked:
        if trial.status != "diverged" and draw and fits(space, draw):
            return draw
    return None


def start_draw(state: JobState, number: int) -> Draw | None:
    """Return the part of a trial's draw that `start_from` fixes, or None if the trial is drawn."""
    for start in state.further_starts:
        if start["trial"] == number:
            return dict(start["draw"])
    return state.first_draws[number] if number < len(state.first_draws) else None


def unswept_for(experiment: Experiment, state: JobState, number: int) -> dict[str, Any]:
    """Return the settings outside the space that `start_from` gives a trial."""
    if state.kind != "sweep":
        return {}
    further = {s["entry"]: s["trial"] for s in state.further_starts if s["entry"] is not None}
    for entry, trial in further.items():
        if trial == number:
            return experiment.sweep.given_for(entry)[1]
    # The entries that the job began with belong to its first trials.
    return {} if number in further else experiment.sweep.given_for(number)[1]


def chosen_for(experiment: Experiment, state: JobState, trial: TrialState) -> dict[str, Any]:
    """Return all the settings in which a trial differs from its experiment."""
    sweep, unswept = experiment.sweep, unswept_for(experiment, state, trial.number)
    return sweep.values_of(trial.draw) | unswept | sweep.variant_values(trial.variant)


def _given_draw(experiment: Experiment, number: int) -> Draw:
    """Convert an entry to a draw, with the values that its keys' conditions need.

    Any other key is drawn later.
    """
    space = experiment.sweep.space
    swept, others = experiment.sweep.given_for(number)
    known = [key for key in tree.flatten(resolved(experiment)) if tree.split(key)[0] in SWEEPABLE]
    unknown = [key for key in others if key not in known]
    if unknown:
        key = unknown[0]
        hint = suggest(key, [*space, *known])
        raise InputError(f"{_KEY}: {key} is neither in sweep.space nor a trial's setting. {hint}")
    try:
        experiment._with(others)
    except InputError as error:
        raise InputError(f"{_KEY}: {error}") from None
    draw: Draw = {}
    for key, value in swept.items():
        if (place := space[key].place_of(value)) is None:
            allowed = space[key].offered or list(space[key].bounds or ())
            raise InputError(f"{_KEY}: {key}={value!r} is not in its {space[key].kind}, {allowed}.")
        draw[key] = place
    for key in reversed(keys_in_order(space)):
        if key not in draw:
            continue
        for name, wanted in (space[key].when or {}).items():
            allowed = places_allowed_by(space[name], wanted)
            if draw.setdefault(name, allowed[0]) not in allowed:
                raise InputError(f"{_KEY}: {key} is set only when {name} is {wanted}.")
    return draw


def _earlier_sweep(folder: str, experiment: Experiment) -> JobState:
    try:
        earlier = read_state(Folder.at(folder))
    except InputError as error:
        raise InputError(f"{_KEY}: {error}") from None
    metric, mode = next(iter(given_modes(experiment, "sweep").items()))
    mode = mode or infer_mode(metric)
    if earlier.metric != metric or mode not in (None, earlier.mode):
        raise InputError(
            f"{_KEY}: {folder} was ranked by {earlier.metric} ({earlier.mode}), and this sweep is "
            f"by {metric} ({mode}), so its scores say nothing here."
        )
    return earlier


def _translated(
    earlier: JobState, trials: list[TrialState], experiment: Experiment
) -> list[tuple[TrialState, Draw]]:
    """Convert an earlier sweep's trials to draws of this space. An unswept key has its value.

    Trials with a choice that has been dropped since are left out, unless no others remain.
    """
    before = Experiment._checked(earlier.settings)
    space, now = experiment.sweep.space, resolved(experiment)
    held = [
        key
        for key, dimension in before.sweep.space.items()
        if dimension.choice and key not in space
    ]
    fixed, exact, near = resolved(before), [], []
    for trial in trials:
        chosen = chosen_for(before, earlier, trial)
        # The defaults of a section that is chosen whole are not those of the file's.
        settings = tree.assign_all({k: v for k, v in fixed.items() if k not in chosen}, chosen)
        values = active_values(space, {key: _value(settings, chosen, key) for key in space})
        places = {key: space[key].place_of(value, bounded=False) for key, value in values.items()}
        lost = [key for key, place in places.items() if place is None and key in chosen]
        places |= {key: _nearest(space[key], values[key]) for key in lost}
        if all(places[key] is not None for key in lost):
            near.append((trial, {k: place for k, place in places.items() if place is not None}))
            same = all(condition_holds(_value(now, {}, k), chosen[k]) for k in held if k in chosen)
            if same and not lost:
                exact.append(near[-1])
    return exact or near


def _nearest(dimension: Dimension, value: Any) -> float | None:
    """Return the nearest of numeric choices, by their ratio if all are positive."""
    choices = dimension.offered
    if not choices or any(type(number) not in (int, float) for number in (value, *choices)):
        return None
    by_ratio = min(value, *choices) > 0
    distances = [
        abs(math.log(choice / value) if by_ratio else choice - value) for choice in choices
    ]
    return dimension.place_of(choices[distances.index(min(distances))])


def _value(settings: Any, chosen: Mapping[str, Any], key: str) -> Any:
    if key in chosen:
        return chosen[key]
    for step in tree.split(key):
        settings = settings.get(step) if isinstance(settings, Mapping) else None
    return settings["name"] if isinstance(settings, Mapping) and "name" in settings else settings
