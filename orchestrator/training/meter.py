"""Means of losses and metrics over batches and workers, each weighted by its count."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from orchestrator.errors import InputError
from orchestrator.task import Number, Step

Totals = Mapping[str, Sequence[float]]
"""Each name has the weighted sum and the sum of the weights."""

_MOST_PENDING = 4096


class Meter:
    """Leaves values on their device until it is read, so that adding one never waits for a GPU."""

    def __init__(self, totals: Totals | None = None) -> None:
        self._totals = {name: list(pair) for name, pair in (totals or {}).items()}
        self._pending: list[tuple[str, Number, Number, Number]] = []

    def add(self, step: Step, if_finite: Number = 0.0) -> None:
        """`step.count` must be filled in. The step is left out unless `if_finite` is finite."""
        assert step.count is not None
        loss = step.loss.detach() if isinstance(step.loss, Tensor) else step.loss
        self._pending.append(("loss", loss, step.count, if_finite))
        for name, metric in step.metrics.items():
            value, count = metric if isinstance(metric, tuple) else (metric, step.count)
            if isinstance(value, Tensor):
                if value.numel() != 1:
                    raise InputError(
                        f"model: the metric {name!r} should be one number, "
                        f"but has shape {list(value.shape)}."
                    )
                value = value.detach() if value.requires_grad else value
            self._pending.append((name, value, count, if_finite))
        if len(self._pending) > _MOST_PENDING:
            self.totals()

    def totals(self) -> Totals:
        numbers = iter(_to_floats([number for entry in self._pending for number in entry[1:]]))
        for name, *_ in self._pending:
            value, count, if_finite = next(numbers), next(numbers), next(numbers)
            if count and math.isfinite(if_finite):  # The mean of nothing may be NaN.
                total = self._totals.setdefault(name, [0.0, 0.0])
                total[0] += value * count
                total[1] += count
        self._pending.clear()
        return self._totals


def merge(parts: Iterable[Totals]) -> Totals:
    merged: dict[str, Sequence[float]] = {}
    for part in parts:
        for name, (weighted, count) in part.items():
            before = merged.get(name, (0.0, 0.0))
            merged[name] = [before[0] + weighted, before[1] + count]
    return merged


def means(parts: Iterable[Totals]) -> dict[str, float]:
    return {name: weighted / count for name, (weighted, count) in merge(parts).items()}


def _to_floats(values: list[Number]) -> list[float]:
    """Whatever is on an accelerator comes over in one transfer."""
    if set(map(type, values)) <= {float, int}:  # as after compiled updates
        return list(map(float, values))
    remote = {i: v for i, v in enumerate(values) if isinstance(v, Tensor) and not v.is_cpu}
    if remote:
        fetched = torch.stack([_scalar(value) for value in remote.values()]).tolist()
        for index, value in zip(remote, fetched, strict=True):
            values[index] = value
    return [float(value) for value in values]


def _scalar(value: Tensor) -> Tensor:
    return value if value.dtype == torch.float32 and not value.ndim else value.float().reshape(())
