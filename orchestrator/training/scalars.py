"""The numbers of an update: floats where reading one is free, and else tensors on the device.

Augmented assignment suits both. It changes a tensor in place, as a CUDA graph needs.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from orchestrator.task import Number

Flag = Tensor | bool

HOST = ("cpu",)
_tracing = ContextVar("tracing", default=False)


@contextmanager
def as_tensors() -> Iterator[None]:
    """Inside, no number is read from its tensor, even on a CPU. A trace needs that."""
    token = _tracing.set(True)
    try:
        yield
    finally:
        _tracing.reset(token)


def on_host(device: torch.device) -> bool:
    return device.type in HOST


def as_number(value: Number) -> Number:
    if not isinstance(value, Tensor):
        return value
    if on_host(value.device) and not _tracing.get():
        return value.item()
    return value.detach().reshape(())


def variable(value: int | bool, device: torch.device) -> Any:
    """Return a counter or a flag that an update can change without waiting for the device."""
    return value if on_host(device) else torch.tensor(value, device=device)


def not_finite(value: Number) -> Flag:
    return (value * 0).isnan() if isinstance(value, Tensor) else not math.isfinite(value)


def zero_if(flag: Flag, value: Number) -> Number:
    """Return 0 if the flag is set, even where the value is NaN."""
    if isinstance(flag, Tensor):
        return torch.where(flag, 0.0, value)
    return 0.0 if flag else value


def at_most(value: Number, limit: float) -> Number:
    return value.clamp(max=limit) if isinstance(value, Tensor) else min(value, limit)
