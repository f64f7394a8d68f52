"""The best model beside its baselines, as the console and the page show it."""

from collections.abc import Mapping
from typing import NamedTuple

from orchestrator.runs.baselines import TITLES, Baselines, baselines_of, direction
from orchestrator.runs.state import JobState


class Row(NamedTuple):
    title: str
    metrics: Mapping[str, float]
    better: list[str]
    """The metrics in which it beats the best model."""
    is_model: bool = False


class Comparison(NamedTuple):
    columns: list[str]
    rows: list[Row]
    """The best model has one only if it can be compared."""
    verdict: list[str]
    beaten: bool
    notes: list[str]


def comparison(state: JobState) -> Comparison | None:
    if not (best := state.best) or not (found := baselines_of(state)):
        return None
    rows = [
        Row(TITLES[name], metrics, found.better.get(name, []))
        for name, metrics in found.metrics.items()
    ]
    if not found.comparable:
        names = dict.fromkeys(name for row in rows for name in row.metrics)
        return Comparison(
            [n for n in names if not n.endswith("/rows")], rows, [], False, found.notes
        )
    who = "winner" if state.kind == "sweep" else "trained model"
    model = Row(who, best.metrics | state.tested[best.key], [], is_model=True)
    verdict = _verdict(state, found, who)
    return Comparison(found.comparable, [model, *rows], verdict, bool(found.better), found.notes)


def _verdict(state: JobState, found: Baselines, who: str) -> list[str]:
    if not found.better:
        judged = any(direction(state, name) for name in found.comparable)
        return [f"No baseline here beats the {who}."] if judged else []
    sentences = []
    for name, metrics in sorted(found.better.items(), key=lambda entry: -len(entry[1])):
        beats = "beat" if name == "boosted_trees" else "beats"
        every = len(metrics) > 1 and metrics == found.comparable
        where = "every metric" if every else ", ".join(metrics)
        sentences.append(f"The {TITLES[name]} {beats} the {who} in {where}.")
    return sentences
