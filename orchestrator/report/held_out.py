"""Telling validation and test scores from the other metrics."""

import re
from collections.abc import Mapping

_HELD_OUT = re.compile(r"(val|valid|validation|eval|test)[/_]")
_NO_SCORE = re.compile(r"/rows$|_runtime$|_per_second$")


def held_out_names(metrics: Mapping[str, float]) -> list[str]:
    return [n for n in metrics if _HELD_OUT.match(n) and not _NO_SCORE.search(n)]


def held_out(metrics: Mapping[str, float], first: str) -> dict[str, float]:
    """Return the validation and test metrics, with the deciding one first."""
    names = [n for n in (first, *held_out_names(metrics)) if n in metrics] or ["train/loss"]
    return {name: metrics[name] for name in names if name in metrics}
