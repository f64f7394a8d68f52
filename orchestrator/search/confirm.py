"""Ranking the leading settings by their runs on fresh seeds."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from orchestrator.runs.groups import differ, spread


def rank(scores: Mapping[int, Sequence[float | None]], mode: str) -> dict[str, Any]:
    """Rank trials by their scores on fresh seeds, where None is a run that diverged or failed.

    The search's own score is left out: it is the luckiest of many, and so too good. A setting
    that lost a run has no mean and comes last. `tied_with` lists the trials that Welch's t-test
    cannot tell from the first.
    """
    ranking = [_entry(trial, runs) for trial, runs in scores.items()]
    sign = 1 if mode == "min" else -1
    ranking.sort(key=lambda entry: math.inf if entry["mean"] is None else sign * entry["mean"])
    first, *rest = ranking
    tied = [e["trial"] for e in rest if e["mean"] is not None and not _differ(first, e)]
    return {"ranking": ranking, "tied_with": tied}


def _entry(trial: int, runs: Sequence[float | None]) -> dict[str, Any]:
    return {"trial": trial, "scores": list(runs), **spread(runs)}


def _differ(one: dict[str, Any], other: dict[str, Any]) -> bool:
    return differ(one, len(one["scores"]), other, len(other["scores"]))
