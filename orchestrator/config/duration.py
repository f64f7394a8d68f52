"""Lengths of training: updates (`100`), epochs (`20ep`) or a part of the run (`5%`)."""

import re
from typing import Annotated, Any

from pydantic import PlainValidator

_WITH_UNIT = re.compile(r"(\d+\.?\d*|\.\d+)\s*(ep|%)")


def _check_duration(value: Any) -> int | str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, str) and value.isdecimal():
        value = int(value)
    if type(value) is int and value >= 0:
        return value
    if isinstance(value, str) and (match := _WITH_UNIT.fullmatch(value)):
        if match[2] == "%" and float(match[1]) > 100:
            raise ValueError("should be at most 100% of the run")
        return value
    raise ValueError("should be a number of updates, epochs such as 2ep, or a share such as 5%")


def _check_interval(value: Any) -> int | str:
    duration = _check_duration(value)
    if not _split(duration)[0]:
        raise ValueError("should be greater than 0")
    return duration


def _split(duration: int | str) -> tuple[float, str]:
    match = _WITH_UNIT.fullmatch(str(duration))
    return (float(match[1]), match[2]) if match else (float(duration), "")


Duration = Annotated[int | str, PlainValidator(_check_duration, json_schema_input_type=int | str)]
Interval = Annotated[int | str, PlainValidator(_check_interval, json_schema_input_type=int | str)]
"""A duration above zero."""


def in_updates(duration: int | str, *, epoch: int | None, total: int) -> int:
    """A duration in updates, given those of an epoch and of the run. Only zero rounds to zero."""
    amount, unit = _split(duration)
    if unit == "ep":
        if epoch is None:
            raise ValueError(f"{duration} needs the number of updates in an epoch")
        amount *= epoch
    elif unit == "%":
        amount *= total / 100
    return max(round(amount), 1) if amount else 0
