"""How values are written, and which metrics count as scores, in every view of a job."""

import json
import re
from collections.abc import Mapping
from typing import Any

_LARGEST_WRITTEN_IN_FULL = 1e9
_HELD_OUT = re.compile(r"(val|valid|validation|eval|test)[/_]")
_NO_SCORE = re.compile(r"/rows$|_runtime$|_per_second$")


def show(value: Any) -> str:
    if isinstance(value, str):
        return value
    if not isinstance(value, float):
        return json.dumps(value, ensure_ascii=False)
    if value.is_integer() and abs(value) < _LARGEST_WRITTEN_IN_FULL:
        return str(int(value))
    return f"{value:.4g}"


def is_count_or_speed(metric: str) -> bool:
    return bool(_NO_SCORE.search(metric))


def held_out_names(metrics: Mapping[str, float]) -> list[str]:
    """Return the names of the validation and test scores."""
    return [name for name in metrics if _HELD_OUT.match(name) and not is_count_or_speed(name)]


def held_out(metrics: Mapping[str, float], first: str) -> dict[str, float]:
    """Return the validation and test scores with the deciding one first, or else the loss."""
    names = [name for name in (first, *held_out_names(metrics)) if name in metrics]
    if not names and "train/loss" in metrics:
        names = ["train/loss"]
    return {name: metrics[name] for name in names}
