"""Ranking the leading settings by their runs on fresh seeds."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

SIGNIFICANCE = 0.05


def rank(scores: Mapping[int, Sequence[float | None]], mode: str) -> dict[str, Any]:
    """From each trial's scores, where None is a run that diverged or failed.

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
    whole = [score for score in runs if score is not None]
    known = len(whole) == len(runs)
    return {
        "trial": trial,
        "scores": list(runs),
        "mean": statistics.fmean(whole) if known else None,
        "std": statistics.stdev(whole) if known else None,
    }


def _differ(a: Mapping[str, Any], b: Mapping[str, Any]) -> bool:
    from scipy.stats import ttest_ind_from_stats

    if not a["std"] and not b["std"]:
        return bool(a["mean"] != b["mean"])
    samples = [value for e in (a, b) for value in (e["mean"], e["std"], len(e["scores"]))]
    return bool(ttest_ind_from_stats(*samples, equal_var=False).pvalue < SIGNIFICANCE)
