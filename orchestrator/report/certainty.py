"""How sure the ranking is."""

import math
from collections.abc import Mapping
from statistics import NormalDist

from orchestrator.checkpoint.model_folder import members, read_description
from orchestrator.errors import InputError
from orchestrator.report.ablation import notes
from orchestrator.report.job import JobView
from orchestrator.runs import layout
from orchestrator.runs.display import show
from orchestrator.runs.result import groups_of
from orchestrator.runs.trial_state import TrialState

_Z = NormalDist().inv_cdf(0.975)


def certainty(job: JobView) -> list[str]:
    """Say how sure the result is, in sentences of which the weightiest comes first."""
    if not job.best:
        return []
    if job.state.compares_means:
        ranking = notes(job.state, groups_of(job.state))
    elif job.state.confirmation:
        ranking = _confirmed(job)
    else:
        ranking = _unconfirmed(job, job.best)
    sampling = [] if _is_grouped(job, job.best) else _sampling(job.best.metrics)
    return [*ranking, *sampling, *_optimism(job, job.best)]


def wilson(share: float, count: float) -> tuple[float, float]:
    """Return Wilson's 95% interval of a proportion."""
    centre = share + _Z**2 / (2 * count)
    half = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2))
    return (centre - half) / (1 + _Z**2 / count), (centre + half) / (1 + _Z**2 / count)


def _confirmed(job: JobView) -> list[str]:
    assert job.state.confirmation
    first, *rest = job.state.confirmation["ranking"]
    who, seeds = f"Trial {first['trial']}", f"{len(first['scores'])} fresh seeds"
    if first["mean"] is None:
        return [f"Not confirmed: on {seeds}, each of the leaders had a run that gave no score."]
    if job.state.runs_program and not first["std"]:
        return [f"Not confirmed: {seeds} gave the very same score. Seed the code with trial.seed."]
    if tied := job.state.confirmation["tied_with"]:
        others = " and ".join(f"trial {number}" for number in tied)
        return [f"{who} has the best mean on {seeds}, but cannot be told apart from {others}."]
    if any(entry["mean"] is not None for entry in rest):
        return [f"{who} beats the other leaders on {seeds} (Welch's t-test, p < 0.05)."]
    return [f"{who} is the only one with a score on each of {seeds}."]


def _unconfirmed(job: JobView, best: TrialState) -> list[str]:
    if not job.is_sweep:
        return ["This is one run on one seed. Another seed gives another score."]
    rivals = [trial for trial in job.state.contenders() if trial.number != best.number]
    if not rivals:
        return ["No other trial has a score to compare it with."]
    metric, rival = job.state.metric, rivals[0]
    gap = abs(best.metrics[metric] - rival.metrics[metric])
    lead = f"leads trial {rival.key} by {gap:.2g}" if gap else f"ties with trial {rival.key}"
    advice = "Its runs on fresh seeds are not complete."
    if job.sweep.pbt:
        advice = "Members share their ancestors, so run the sweep on another seed to see more."
    elif not job.sweep.confirm:
        advice = "Set sweep.confirm to train the leaders again on fresh seeds."
    return [f"Not confirmed: trial {best.key} {lead} in {metric}, on one seed each. {advice}"]


def _is_grouped(job: JobView, best: TrialState) -> bool:
    """The rows of one entity are not independent, so an interval by rows would be too narrow."""
    try:
        model = read_description(members(job.folder(best) / layout.BEST)[0])
    except InputError:
        return False
    return bool(model.get("preprocessing", {}).get("settings", {}).get("group"))


def _sampling(metrics: Mapping[str, float]) -> list[str]:
    accuracy, rows = metrics.get("val/accuracy", math.nan), metrics.get("val/rows")
    if not rows or not 0 <= accuracy <= 1:
        return []
    low, high = wilson(accuracy, rows)
    return [
        f"On {show(rows)} validation rows, an accuracy of {accuracy:.1%} stands for "
        f"{low:.1%} to {high:.1%} (95% interval)."
    ]


def _optimism(job: JobView, best: TrialState) -> list[str]:
    if leaks := [data["leak"] for data in job.state.data.values() if data.get("leak")]:
        return leaks[:1]
    if job.state.tested.get(best.key) and job.state.format < 3:  # whose rows were drawn singly
        return ["The test scores had no part in the choice."]
    if job.state.tested.get(best.key):
        return ["The test scores had no part in the choice, so they are the fair estimate."]
    if job.state.runs_program and any(name.startswith("test") for name in job.scores):
        return [f"{job.state.metric} chose this model, so that score flatters it."]
    if job.state.runs_program or any(name.startswith("val/") for name in best.metrics):
        return ["Validation scores chose this model, so they flatter it. A test split would not."]
    return ["There is no validation data, so nothing here says how it does on new rows."]
