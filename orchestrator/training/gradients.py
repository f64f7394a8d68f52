"""The gradient of one batch, summed over its micro-batches and workers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator.errors import InputError
from orchestrator.task import Number, Step
from orchestrator.training.batches import rows_of
from orchestrator.training.ddp import DDPModel
from orchestrator.training.distributed import ProcessGroup
from orchestrator.training.evaluation import checked
from orchestrator.training.precision import Precision

LossFunction = Callable[[Any], Tensor | Step]


Accumulated = tuple[Number, Number, list[Step]]
"""The mean loss over all workers' items, the factor that makes each `grad` its gradient, and this
worker's steps: one for each micro-batch that has rows."""


class GradientAccumulator:
    """Weights each micro-batch by its count, which is known only after its forward pass.

    So a loss is multiplied by count / `typical_count`, and the sum is corrected by the true total
    afterwards. That keeps gradients at the size of a mean's, which the fp16 scale relies on.
    """

    def __init__(self, model: nn.Module, precision: Precision) -> None:
        self.typical_count: float | None = None
        self._precision = precision
        self._group = ProcessGroup.current()
        self._coupled = getattr(model, "couples_rows", False)
        self.ddp = DDPModel(model, message_size=3) if self._group.size > 1 else None
        self._flag = False
        self._flags_heard: Number = 0.0

    def raise_flag(self) -> None:
        """Tell every worker something, with the next gradient."""
        self._flag = True

    def flag_raised(self) -> bool:
        """The same on every worker. On a GPU, asking waits for the device."""
        return bool(self._flags_heard) if self.ddp else self._flag

    def accumulate(self, loss_of: LossFunction, micro_batches: Sequence[Any]) -> Accumulated:
        parts = [part for part in micro_batches if self._coupled or rows_of(part)]
        if self.ddp:
            return self._across_workers(self.ddp, loss_of, parts)
        steps = []
        for part in parts:
            steps.append(step := self._forward(loss_of, part))
            if (loss := self._trainable(step)) is not None:
                if len(parts) > 1:
                    loss = loss * self._weight(step, len(parts))
                self._precision.scale(loss).backward()
        if len(steps) == 1:
            return _mean_loss(steps[0]), 1.0, steps
        return self._accumulated(*_totals(steps), steps)

    def _across_workers(
        self, ddp: DDPModel, loss_of: LossFunction, parts: list[Any]
    ) -> Accumulated:
        steps: list[Step] = []

        def next_loss() -> Tensor | None:
            if not parts:  # A worker without rows still takes part in the all-reduce.
                self._weight(None, 0)
                return None
            steps.append(step := self._forward(loss_of, parts[len(steps)]))
            loss, weight = self._trainable(step), self._weight(step, len(parts))
            if loss is None:
                return None
            unweighted = not isinstance(weight, Tensor) and weight == 1
            return self._precision.scale(loss if unweighted else loss * weight)

        for _ in parts[1:]:
            ddp.add(next_loss)
        heard = ddp.add_and_average(next_loss, lambda: (*_totals(steps), float(self._flag)))
        averages = heard.tolist() if heard.is_cpu else heard.unbind()
        count, loss_sum, flags = (average * self._group.size for average in averages)
        self._flags_heard = self._flags_heard + flags
        return self._accumulated(count, loss_sum, steps)

    def _forward(self, loss_of: LossFunction, part: Any) -> Step:
        with self._precision.autocast():
            result = loss_of(part)
        return checked(Step(result) if isinstance(result, Tensor) else result, rows_of(part))

    def _trainable(self, step: Step) -> Tensor | None:
        """The loss to backpropagate. A mean of no items has none, and may be NaN."""
        if _count(step) == 0:  # which waits for a GPU, if the count is a tensor there
            return step.loss if self._coupled and step.loss.requires_grad else None
        if not step.loss.requires_grad:
            raise InputError(
                "model: its loss depends on no trainable parameter. "
                "Look for a detach(), a no_grad() or too wide a train.freeze."
            )
        return step.loss

    def _weight(self, step: Step | None, parts: int) -> Number:
        count = _count(step) if step else 0.0
        if self.typical_count is None:
            self.typical_count = max(sum(self._group.gather(float(count) * parts)), 1.0)
        return count * self._group.size / self.typical_count  # DDP divides by the workers.

    def _accumulated(self, count: Number, loss_sum: Number, steps: list[Step]) -> Accumulated:
        divisor = count + (count == 0)
        return loss_sum / divisor, (self.typical_count or 1.0) / divisor, steps


def as_number(value: Number) -> Number:
    """A float where that is free, which is quicker to work with than a tensor; else a tensor."""
    if not isinstance(value, Tensor):
        return value
    return value.item() if value.is_cpu else value.detach().reshape(())


def _count(step: Step) -> Number:
    assert step.count is not None
    return as_number(step.count)


def _mean_loss(step: Step) -> Number:
    loss, count = as_number(step.loss), _count(step)
    if isinstance(count, Tensor):
        return torch.where(count > 0, loss, 0.0)
    return loss if count else 0.0


def _totals(steps: list[Step]) -> tuple[Number, Number]:
    """The count of all items, and the sum of their losses."""
    return sum(map(_count, steps)), sum(_mean_loss(step) * _count(step) for step in steps)
