"""How long a trial's training will take, judged by the validations so far."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from orchestrator.runs.state import JobState
from orchestrator.runs.trial_state import TrialState
from orchestrator.search.replay import Result

_FEWEST_TIMED = 3
"""A trial's pace is known after so many validations. The first includes its start."""
_LONGER_THAN_SEEN = 1.5
"""Where trials end early, as by patience, a leader may last this much longer than any has."""


@dataclass(frozen=True)
class Forecast:
    """A trial's expected durations, in seconds."""

    whole: float
    """The time from the trial's first update to its last."""
    done: float
    """The part of `whole` that it has behind it."""
    validation: float
    """The time from one validation to the next."""
    start: float
    """What it takes on top of that to start, or to start again."""


def forecast(
    trial: TrialState,
    state: JobState,
    results: Mapping[str, Sequence[Result]],
    may_end_early: bool,
    guess: float,
) -> Forecast | None:
    """Return None until enough is timed. `guess` stands in for a length that is not known yet."""
    trial_results = results.get(trial.key, [])
    if not trial_results or not trial_results[-1]["training_iteration"]:
        return None
    timed = trial_results
    if len(timed) < _FEWEST_TIMED:
        timed = [result for others in results.values() for result in others]
    if len(timed) < _FEWEST_TIMED:
        return None
    validation = statistics.median_low(result["time_this_iter_s"] for result in timed)
    # The very first also includes what a job does once, such as imports.
    firsts = [others[0]["time_this_iter_s"] for others in results.values() if others][1:]
    start = max(0, statistics.median_low(firsts or [0]) - validation)
    latest = trial_results[-1]
    per_step = validation * latest["training_iteration"] / latest["step"]

    completed = [other for other in state.searched if other.status == "completed"]
    if completed:
        whole = per_step * _expected_steps(trial, completed)
    elif not trial.total_steps:
        whole = guess
    elif may_end_early:
        whole = min(guess, per_step * trial.total_steps)
    else:
        whole = per_step * trial.total_steps
    return Forecast(whole, per_step * trial.steps, validation, start)


def _expected_steps(trial: TrialState, completed: Sequence[TrialState]) -> float:
    if not trial.total_steps:
        return max(other.steps for other in completed)
    share = max(other.steps / (other.total_steps or other.steps or 1) for other in completed)
    return trial.total_steps * min(1, _LONGER_THAN_SEEN * share)
