"""Configurations that were trained more than once: their means, and which of them differ."""

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

from orchestrator.runs.state import JobState
from orchestrator.runs.trial_state import TrialState

SIGNIFICANCE = 0.05
_WORST_FIRST = ("failed", "diverged", "running", "pending", "stopped")

Spread = dict[str, float | None]
"""`mean`, and `std`, the sample standard deviation. One run has none."""


class Run(Protocol):
    @property
    def trial(self) -> int | str: ...

    @property
    def status(self) -> str: ...

    @property
    def metrics(self) -> dict[str, float]: ...


@dataclass(frozen=True)
class Group:
    """One configuration, with its runs on several seeds or folds."""

    name: str
    """This is the variant's name, or else one such as `trial 3`."""
    configuration: int
    """The number of its first trial."""
    params: dict[str, Any]
    trials: list[int | str]
    status: str
    """`completed` if every run is. Otherwise the worst that happened to one."""
    counted: int
    """How many of the runs `metrics` rests on. One that was cut short joins no other in a mean."""
    metrics: dict[str, Spread]
    """A metric that one of the counted runs lacks has no mean."""
    tied_with: list[str] | None = None
    """The groups whose scores the seeds cannot tell from its own. None if that was not tested."""


def group_of(state: JobState, first: TrialState, runs: Sequence[Run]) -> Group:
    statuses = {run.status for run in runs}
    if len(runs) < state.seeds and first.status == "completed":
        statuses.add("pending")
    counted = [run for run in runs if run.status == "completed"]
    if not counted and len(runs) == 1 and first.score(state.metric) is not None:
        counted = list(runs)
    names = dict.fromkeys(name for run in counted for name in run.metrics)
    return Group(
        name=first.variant or f"trial {first.number}",
        configuration=first.number,
        params=first.params,
        trials=[run.trial for run in runs],
        status=next((status for status in _WORST_FIRST if status in statuses), "completed"),
        counted=len(counted),
        metrics={name: spread([run.metrics.get(name) for run in counted]) for name in names},
    )


def spread(values: Sequence[float | None]) -> Spread:
    finite = [value for value in values if value is not None and math.isfinite(value)]
    if len(finite) < len(values):
        return {"mean": None, "std": None}
    std = statistics.stdev(finite) if len(finite) > 1 else None
    return {"mean": float(statistics.mean(finite)), "std": std}


def differ(one: Spread, runs: int, other: Spread, other_runs: int) -> bool:
    """Whether Welch's t-test tells two means apart."""
    from scipy.stats import ttest_ind_from_stats

    if not one["std"] and not other["std"]:
        return one["mean"] != other["mean"]
    samples = (one["mean"], one["std"], runs, other["mean"], other["std"], other_runs)
    return bool(ttest_ind_from_stats(*samples, equal_var=False).pvalue < SIGNIFICANCE)


def best_first(state: JobState) -> list[TrialState]:
    """Rank every configuration by its first trial. Those that `confirm` has ranked lead."""
    confirmed = state.confirmation["ranking"] if state.confirmation else []
    order = [state.trials[str(entry["trial"])] for entry in confirmed]
    order += [*state.ranked(), *state.searched]
    return list({trial.key: trial for trial in order}.values())


def leading(state: JobState, groups: Sequence[Group]) -> list[Group]:
    """Pick the groups to compare: each variant's best in the order written, or all, best first."""
    by_number = {group.configuration: group for group in groups}
    ranked = [by_number[trial.number] for trial in best_first(state)]
    if not state.variants:
        return ranked
    best: dict[str, Group] = {}
    for group in ranked:
        best.setdefault(group.name, group)
    return [best[name] for name in dict.fromkeys(group.name for group in groups)]


def ties(state: JobState, groups: Sequence[Group], metric: str) -> dict[int, list[str]]:
    """Map each configuration that can be tested to the names that it cannot be told apart from.

    Variants are compared with each other, and other configurations with the best. Folds share
    most of their rows, so they are no samples for this test.
    """
    tested = []
    for group in leading(state, groups):
        seeds = len(state.runs_of(state.trials[str(group.configuration)]))
        if seeds > 1 and group.metrics.get(metric, {}).get("std") is not None:
            tested.append(group)
    pairs = [(tested[0], other) for other in tested[1:]]
    if state.variants:
        pairs = list(itertools.combinations(tested, 2))
    found: dict[int, list[str]] = {group.configuration: [] for group in tested}
    for one, other in pairs:
        if not differ(one.metrics[metric], one.counted, other.metrics[metric], other.counted):
            found[one.configuration].append(other.name)
            found[other.configuration].append(one.name)
    return found


def with_ties(state: JobState, groups: Sequence[Group]) -> list[Group]:
    found: Mapping[int, list[str]] = ties(state, groups, state.metric)
    return [replace(group, tied_with=found.get(group.configuration)) for group in groups]
