"""A job's best model beside its baselines."""

from dataclasses import dataclass

from orchestrator.config.direction import infer_mode
from orchestrator.runs.state import JobState

TITLES = {
    "commonest_class": "commonest class",
    "mean": "mean",
    "linear": "linear model",
    "boosted_trees": "boosted trees",
    "last_value": "last value",
    "last_season": "last season",
}


@dataclass(frozen=True)
class Baselines:
    metrics: dict[str, dict[str, float]]
    """These are each baseline's scores, on the best model's own validation and test rows."""
    comparable: list[str]
    """The metrics that are known to mean the same for that model, the deciding one first."""
    better: dict[str, list[str]]
    """Each baseline that beats it, with the metrics in which it does."""
    notes: list[str]


def baselines_of(state: JobState) -> Baselines | None:
    if not (best := state.best) or not (record := state.baselines.get(best.baselines or "")):
        return None
    scores, notes = record["scores"], list(record["notes"])
    if not record["whole"]:
        notes.append("`orchestrator resume` on the run folder tries again.")
    own = best.metrics | state.tested.get(best.key, {})
    names = dict.fromkeys(name for metrics in scores.values() for name in metrics)
    shared = [name for name in names if name in own and not name.endswith("/rows")]
    unlike = state.own_metrics.get(best.key) if best.key in state.tested else None
    comparable = [n for n in shared if unlike is not None and n.partition("/")[2] not in unlike]
    comparable.sort(key=lambda name: name != state.metric)
    if scores and best.key not in state.tested:
        notes.append("The model is compared with the baselines when the job ends.")
    elif scores and not comparable:
        notes.append(
            "Not compared: none of the model's metrics is known to be defined as these are."
        )
    elif apart := [name for name in shared if name not in comparable]:
        notes.append(f"Not compared, as the model has its own definition: {', '.join(apart)}.")
    beaten = {
        baseline: [n for n in comparable if n in theirs and _beats(state, n, theirs[n], own[n])]
        for baseline, theirs in scores.items()
    }
    return Baselines(scores, comparable, {k: v for k, v in beaten.items() if v}, notes)


def direction(state: JobState, metric: str) -> str | None:
    """`min` or `max`, if it is known. A test metric goes the way of its validation."""
    validated = f"val/{metric.removeprefix('test/')}"
    return state.objectives.get(metric) or state.objectives.get(validated) or infer_mode(metric)


def _beats(state: JobState, metric: str, theirs: float, ours: float) -> bool:
    """A difference that four digits do not show is a tie."""
    mode = direction(state, metric)
    if not mode or f"{theirs:.4g}" == f"{ours:.4g}":
        return False
    return theirs < ours if mode == "min" else theirs > ours
