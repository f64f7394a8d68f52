"""A search space around a script's learning rate and its regularisation."""

import re
from collections.abc import Mapping
from typing import Any

_LEARNING_RATE = re.compile(r"(.*_)?(lr|learning_?rate)(_.*)?")
_SCHEDULE_WORDS = re.compile(r"min|final|end|warm|decay|sched|gamma|factor|step|scale|mult|drop")
_DECAY = re.compile(r"(.*_)?(weight_?decay|wd|l2)")
_DROPOUT = re.compile(r"(.*_)?(dropout|drop_rate)(_(p|prob|rate))?")
_NEVER_SWEPT = re.compile(r"split|frac|val|test|seed|version|time|interval|eps|thresh|limit")
_MOST_OF_A_KIND = 2
_USUAL_RATES = [1e-4, 1e-2]


def space_for(values: Mapping[str, Any]) -> dict[str, dict[str, list[float]]]:
    """Suggest ranges around a script's values, by dotted key. What is 0 stays switched off."""
    numbers = {key: v for key, v in values.items() if type(v) in (int, float) and v > 0}
    fractions = {key: value for key, value in numbers.items() if value < 1}
    space = {}
    for key in _learning_rate_keys(numbers):
        space[key] = _around(numbers[key])
    if not space:
        for key in _learning_rate_keys(
            {key: value for key, value in values.items() if value is None}
        ):
            space[key] = {"loguniform": _USUAL_RATES}
    for key in _matching_keys(_DECAY, fractions):
        space[key] = _around(fractions[key])
    for key in _matching_keys(_DROPOUT, fractions):
        space[key] = {"uniform": [0.0, min(0.9, max(0.3, round(1.5 * fractions[key], 2)))]}
    for key in _matching_keys(re.compile("momentum"), fractions):
        space[key] = {"uniform": [min(0.8, fractions[key]), max(0.98, fractions[key])]}
    if not space:
        for key, value in numbers.items():
            if isinstance(value, float) and not _NEVER_SWEPT.search(_name(key)):
                return {key: _around(value)}
    return space


def has_rate(values: Mapping[str, Any]) -> bool:
    return bool(
        _learning_rate_keys({key: v for key, v in values.items() if type(v) in (int, float)})
    )


def _name(key: str) -> str:
    return key.rpartition(".")[2].lower().replace("-", "_")


def _matching_keys(pattern: re.Pattern[str], values: Mapping[str, Any]) -> list[str]:
    return [key for key in values if pattern.fullmatch(_name(key))][:_MOST_OF_A_KIND]


def _learning_rate_keys(values: Mapping[str, Any]) -> list[str]:
    """Find the learning rates: not `min_lr` or `lr_decay`, and `head_lr` only if no `lr` exists."""
    keys = [key for key in values if not _SCHEDULE_WORDS.search(_name(key))]
    rates = {key: values[key] for key in keys if _LEARNING_RATE.fullmatch(_name(key))}
    return _matching_keys(re.compile("lr|learning_?rate"), rates) or _matching_keys(
        _LEARNING_RATE, rates
    )


def _around(value: float) -> dict[str, list[float]]:
    return {"loguniform": [float(f"{value * factor:.3g}") for factor in (0.1, 10)]}
