"""The gradient of one batch, summed over its micro-batches and workers."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from orchestrator.errors import InputError
from orchestrator.task import Number, Step
from orchestrator.training.batches import rows_of
from orchestrator.training.devices import device_of
from orchestrator.training.evaluation import checked
from orchestrator.training.group import Group
from orchestrator.training.precision import Precision
from orchestrator.training.weights import persistent_buffers

LossFunction = Callable[[Any], Tensor | Step]


class Summed(NamedTuple):
    loss: Number
    """The mean over all workers' items."""
    correction: Number
    """What turns the parameters' `grad` into the gradient of that mean."""
    steps: list[Step]
    """This worker's, one for each micro-batch that has rows."""


class _Tallied(nn.Module):
    """What DDP wraps: the model, and one more parameter whose gradient is a message.

    Each worker backpropagates its count, its loss and a flag into `tally`. DDP's all-reduce then
    brings their means to every worker along with the gradients, in no collective of their own.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.tally = nn.Parameter(torch.zeros(3, device=device_of(model)))
        self.model = model

    def forward(self, loss: Callable[[], Tensor | None]) -> tuple[Tensor | None, Tensor]:
        return loss(), self.tally.view(3)


class Gradients:
    """Weights each micro-batch by its count, which is known only after its forward pass.

    So a loss is multiplied by count / `typical_count`, and the sum is corrected by the true total
    afterwards. That keeps gradients at the size of a mean's, which the fp16 scale relies on.
    """

    def __init__(self, model: nn.Module, precision: Precision) -> None:
        self.typical_count: float | None = None
        self._precision = precision
        self._device = device_of(model)
        self._workers = Group.current().size
        self._coupled = getattr(model, "couples_rows", False)
        self._ddp = _distribute(model) if self._workers > 1 else None
        self._flag = False
        self._flags_heard: Number = 0.0

    def raise_flag(self) -> None:
        """Tell every worker something, with the next gradient."""
        self._flag = True

    def flag_raised(self) -> bool:
        """The same on every worker. On a GPU, asking waits for the device."""
        return bool(self._flags_heard) if self._ddp else self._flag

    def accumulate(self, loss_of: LossFunction, micro_batches: Sequence[Any]) -> Summed:
        parts = [part for part in micro_batches if self._coupled or rows_of(part)]
        if self._ddp:
            return self._across_workers(self._ddp, loss_of, parts)
        steps = []
        for part in parts:
            steps.append(step := self._forward(loss_of, part))
            if (loss := self._trainable(step)) is not None:
                if len(parts) > 1:
                    loss = loss * self._weight(step, len(parts))
                self._precision.scale(loss).backward()
        if len(steps) == 1:
            return Summed(_mean_loss(steps[0]), 1.0, steps)
        return self._summed(*_totals(steps), steps)

    def _across_workers(
        self, ddp: DistributedDataParallel, loss_of: LossFunction, parts: list[Any]
    ) -> Summed:
        steps: list[Step] = []

        def weighted_loss() -> Tensor | None:
            if not parts:  # A worker without rows still takes part in the all-reduce.
                self._weight(None, 0)
                return None
            steps.append(step := self._forward(loss_of, parts[len(steps)]))
            loss, weight = self._trainable(step), self._weight(step, len(parts))
            return None if loss is None else self._precision.scale(loss * weight)

        passes = max(len(parts), 1)
        for index in range(passes):
            last = index == passes - 1
            with nullcontext() if last else ddp.no_sync():
                loss, tally = ddp(weighted_loss)
                roots: list[tuple[Tensor, Tensor | None]] = [] if loss is None else [(loss, None)]
                if last:
                    roots.append((tally, self._vector(*_totals(steps), float(self._flag))))
                if roots:
                    torch.autograd.backward(*zip(*roots, strict=True))
        heard = ddp.module.tally.grad * self._workers
        ddp.module.tally.grad = None
        count, loss_sum, flags = heard.tolist() if heard.is_cpu else heard.unbind()
        self._flags_heard = self._flags_heard + flags
        return self._summed(count, loss_sum, steps)

    def _forward(self, loss_of: LossFunction, part: Any) -> Step:
        with self._precision.autocast():
            result = loss_of(part)
        return checked(Step(result) if isinstance(result, Tensor) else result, rows_of(part))

    def _trainable(self, step: Step) -> Tensor | None:
        """The loss to backpropagate. A mean of no items has none, and may be NaN."""
        count = _count(step)
        if not isinstance(count, Tensor) and count == 0:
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
            estimate = self._vector(count * parts)
            if self._ddp:
                dist.all_reduce(estimate)
            self.typical_count = max(estimate.item(), 1.0)
        return count * (self._workers / self.typical_count)  # DDP divides by the workers.

    def _summed(self, count: Number, loss_sum: Number, steps: list[Step]) -> Summed:
        divisor = count + (count == 0)
        return Summed(loss_sum / divisor, (self.typical_count or 1.0) / divisor, steps)

    def _vector(self, *values: Number) -> Tensor:
        if self._device.type == "cpu":
            return torch.tensor(values, dtype=torch.float32)
        # Filled on the device: a copy from the host's memory would wait for it.
        return torch.stack([torch.zeros((), device=self._device) + v for v in values]).float()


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


def _distribute(model: nn.Module) -> DistributedDataParallel:
    tallied = _Tallied(model)
    # A buffer that is not saved is a cache or a worker's own state, and must not be overwritten.
    private = {name for name, _ in tallied.named_buffers()} - set(persistent_buffers(tallied))
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(tallied, private)
    return DistributedDataParallel(tallied, find_unused_parameters=True)
