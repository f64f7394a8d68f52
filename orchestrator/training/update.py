"""One update: accumulate the gradients, unscale and clip them, step the optimizer, move the EMA.

`DeviceStep` is that sequence, and the classes after it are its parts. `updater.py` sets the
learning rates beforehand.

On a GPU the host decides nothing here and waits for nothing, provided that `OptimizerStep` is
`on_device`, and that there is one micro-batch or the counts are not tensors.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from orchestrator.errors import InputError
from orchestrator.task import Number, Step
from orchestrator.training import scalars
from orchestrator.training.batches import rows_of
from orchestrator.training.ddp import DDPModel, Reducer, total_norm
from orchestrator.training.distributed import ProcessGroup
from orchestrator.training.ema import ModelEMA
from orchestrator.training.evaluation import checked
from orchestrator.training.optimizer_formulas import OptimizerFormula
from orchestrator.training.precision import Precision
from orchestrator.training.scalars import Flag, not_finite, on_host, variable
from orchestrator.training.sparse import densify_gradients

LossFunction = Callable[[Any], Tensor | Step]

# Under fp16 a run has diverged after this many skipped updates, or losses that are not finite, in
# a row. A dynamic scale falls from its start to 1 in 16 skips, and no scale cures such a loss.
MOST_SKIPS = 30
MOST_BAD_LOSSES = 3
_CLIP_EPSILON = 1e-6
_MESSAGE_SIZE = 3
"""A worker sends its item count, its loss sum and its interrupt flag along with its gradient."""


class Stepped(NamedTuple):
    """What a device step did. The fields are those of `Update`."""

    loss: Number
    grad_norm: Number
    skipped: Flag
    steps: list[Step]


@dataclass
class DeviceStep:
    """The same code runs eagerly, is traced for the compiler, and is captured in a CUDA graph."""

    gradients: "GradientAccumulator"
    precision: Precision
    clip: Number | None
    divergence: "Divergence"
    optimizer: Optimizer
    optimizer_step: "OptimizerStep | OptimizerFormula"
    ema: ModelEMA | None
    compiled_descent: Callable[[Number], float | None] | None = None
    """It does what `descend` does and returns the norm, or else does nothing and returns None."""

    @property
    def parameters(self) -> list[Tensor]:
        return [p for group in self.optimizer.param_groups for p in group["params"]]

    def __call__(self, loss_of: LossFunction, micro_batches: Sequence[Any]) -> Stepped:
        for parameter in self.parameters:
            parameter.grad = None
        loss, correction, steps, is_empty = self.gradients.accumulate(loss_of, micro_batches)

        norm: Number | None = None
        if self.compiled_descent:
            norm = self.compiled_descent(correction)
        if norm is None:
            norm, skipped = self.descend(loss, correction, is_empty)
        else:
            skipped = self.divergence.check(loss, norm)

        if self.ema:
            self.ema.update(skipped)
        return Stepped(loss, norm, skipped, steps)

    def descend(self, loss: Number, correction: Number, is_empty: Flag) -> tuple[Number, Flag]:
        """Clip the gradients and step the optimizer. Return the norm, and whether it skipped."""
        norm = scalars.zero_if(is_empty, self._unscale_and_clip(correction))
        skipped = self.divergence.check(loss, norm)
        if isinstance(skipped, Tensor) and not self.optimizer_step.on_device:
            skipped = bool(skipped)
        if is_empty is False:
            self.optimizer_step(skipped)
        else:
            self.optimizer_step(is_empty | skipped)
        return norm, skipped

    def _unscale_and_clip(self, correction: Number) -> Number:
        """Leave the clipped gradient of the mean loss, and return its norm before clipping."""
        grads = [p.grad for p in self.parameters if p.grad is not None]
        if not grads:
            return 0.0
        if any(grad.is_sparse for grad in grads):
            densify_gradients(self.optimizer)
            grads = [p.grad for p in self.parameters if p.grad is not None]
        self.precision.unscale(self.optimizer)

        dense = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
        norm = scalars.as_number(self.gradients.norm(dense)) * correction
        factor = correction
        if self.clip is not None:
            factor = factor * scalars.at_most(self.clip / (norm + _CLIP_EPSILON), 1.0)
        if isinstance(factor, Tensor) or factor != 1.0:
            torch._foreach_mul_(grads, factor)
        return norm


class Accumulated(NamedTuple):
    loss: Number
    """The loss is the mean over all workers' items."""
    correction: Number
    """This factor makes each `grad` the gradient of that mean."""
    steps: list[Step]
    """This worker has a step for each of its micro-batches that has rows."""
    is_empty: Flag = False
    """There were no items after all, so the gradients mean nothing."""


class GradientAccumulator:
    """Sums the gradient of a batch over its micro-batches and workers.

    A micro-batch is weighted by its count, which is known only after its forward pass. So a loss is
    multiplied by count / `typical_count`, and the sum is corrected by the true total afterwards.
    That keeps gradients at the size of a mean's, which the fp16 scale relies on.
    """

    def __init__(self, model: nn.Module, precision: Precision, reducer: Reducer | None) -> None:
        """Without a `reducer`, several workers use DDP."""
        self.typical_count: float | None = None
        self._precision = precision
        self._group = ProcessGroup.current()
        self._couples_rows = getattr(model, "couples_rows", False)
        if reducer is None and self._group.size > 1:
            reducer = DDPModel(model, message_size=_MESSAGE_SIZE)
        self._reducer = reducer
        self.norm = reducer.norm if reducer else total_norm
        self._wants_interrupt = False
        self._interrupts_received: Number = 0.0

    def accumulate(self, loss_of: LossFunction, micro_batches: Sequence[Any]) -> Accumulated:
        parts = [part for part in micro_batches if self._couples_rows or rows_of(part)]
        if self._reducer:
            return self._accumulate_across_workers(self._reducer, loss_of, parts)
        if len(parts) == 1:
            return self._backward_whole_batch(self._forward(loss_of, parts[0]))
        steps = []
        for part in parts:
            step = self._forward(loss_of, part)
            steps.append(step)
            loss = self._loss_to_backpropagate(step)
            if loss is not None:
                self._precision.scale(loss * self._weight(step, len(parts))).backward()
        count, loss_sum = _totals(steps)
        return self._result(count, loss_sum, steps)

    def average_with(self, reducer: Reducer) -> None:
        """Replace DDP, which has given every worker rank 0's weights. All workers call this."""
        self._reducer = reducer

    def request_interrupt(self) -> None:
        """Ask all workers to stop. The request travels with the next gradient."""
        self._wants_interrupt = True

    def interrupt_requested(self) -> bool:
        """The answer is the same on every worker. On a GPU, asking waits for the device."""
        if self._reducer:
            return bool(self._interrupts_received)
        return self._wants_interrupt

    def _backward_whole_batch(self, step: Step) -> Accumulated:
        """With nothing to add the gradient to, a GPU need not be asked whether there are items."""
        is_empty = _count(step) == 0
        loss: Tensor | None = step.loss
        device_decides = isinstance(is_empty, Tensor) and step.loss.requires_grad
        if not device_decides:
            loss = self._loss_to_backpropagate(step)
            is_empty = False
        if loss is not None:
            self._precision.scale(loss).backward()
        return Accumulated(_mean_loss(step), 1.0, [step], is_empty)

    def _accumulate_across_workers(
        self, reducer: Reducer, loss_of: LossFunction, parts: list[Any]
    ) -> Accumulated:
        steps: list[Step] = []
        passes = reducer.passes(parts)

        def loss_of_pass(index: int) -> Tensor | None:
            if not passes:
                self._weight(None, len(parts))  # A worker without rows still joins the collectives.
                return None
            step = self._forward(loss_of, passes[index])
            is_padding = index >= len(parts)  # Such a pass only keeps this worker in step.
            weight = self._weight(None if is_padding else step, len(parts))
            loss = None
            if not is_padding:
                steps.append(step)
                loss = self._loss_to_backpropagate(step)
            if loss is None:
                return step.loss * 0 if reducer.in_step else None
            if isinstance(weight, Tensor) or weight != 1:
                loss = loss * weight
            return self._precision.scale(loss)

        def message() -> tuple[Number, Number, float]:
            count, loss_sum = _totals(steps)
            return count, loss_sum, float(self._wants_interrupt)

        last = max(len(passes) - 1, 0)
        for index in range(last):
            reducer.add(partial(loss_of_pass, index))
        mean_message = reducer.add_and_average(partial(loss_of_pass, last), message)
        means = mean_message.tolist() if mean_message.is_cpu else mean_message.unbind()
        count, loss_sum, interrupts = (mean * self._group.size for mean in means)
        self._interrupts_received = self._interrupts_received + interrupts
        return self._result(count, loss_sum, steps)

    def _forward(self, loss_of: LossFunction, part: Any) -> Step:
        with self._precision.autocast():
            result = loss_of(part)
        if isinstance(result, Tensor):
            result = Step(result)
        return checked(result, rows_of(part))

    def _loss_to_backpropagate(self, step: Step) -> Tensor | None:
        """Return the step's loss, or None if that is a mean of no items, which may be NaN."""
        if _count(step) == 0:  # This waits for a GPU, if the count is a tensor there.
            if self._couples_rows and step.loss.requires_grad:
                return step.loss
            return None
        if not step.loss.requires_grad:
            raise InputError(
                "model: its loss depends on no trainable parameter. "
                "Look for a detach(), a no_grad() or too wide a train.freeze."
            )
        return step.loss

    def _weight(self, step: Step | None, parts: int) -> Number:
        count = _count(step) if step else 0.0
        if self.typical_count is None:
            self.typical_count = sum(self._group.gather(float(count) * parts)) or 1.0
        return count * self._group.size / self.typical_count  # The reducer divides by the workers.

    def _result(self, count: Number, loss_sum: Number, steps: list[Step]) -> Accumulated:
        divisor = count + (count == 0)  # This puts 1 in place of 0 without asking a GPU.
        is_empty: Flag = False
        if self._reducer and self._reducer.in_step:
            is_empty = count == 0
        loss = loss_sum / divisor
        correction = (self.typical_count or 1.0) / divisor
        return Accumulated(loss, correction, steps, is_empty)


def _count(step: Step) -> Number:
    assert step.count is not None
    return scalars.as_number(step.count)


def _mean_loss(step: Step) -> Number:
    return scalars.zero_if(_count(step) == 0, scalars.as_number(step.loss))


def _totals(steps: list[Step]) -> tuple[Number, Number]:
    """Return the count of all items, and the sum of their losses."""
    count = sum(map(_count, steps))
    loss_sum = sum(_mean_loss(step) * _count(step) for step in steps)
    return count, loss_sum


class Divergence:
    """Decides which updates to skip and when to stop. It keeps count, as a GPU is seldom asked."""

    def __init__(
        self, scales_loss: bool, device: torch.device, counts: Sequence[int] = (0, 0)
    ) -> None:
        skips, bad_losses = counts
        self._scales_loss = scales_loss
        self._skips = variable(skips, device)
        self._bad_losses = variable(bad_losses, device)
        self._not_finite = variable(False, device)
        self._overflowed = variable(False, device)

    def check(self, loss: Number, norm: Number) -> Flag:
        """Record an update's loss and gradient norm, and return whether to skip it."""
        is_bad = not_finite(loss + norm)
        if not self._scales_loss:
            self._not_finite |= is_bad
            return False
        # Multiplying by a flag resets a count without a branch, which a graph could not hold.
        self._skips += 1
        self._skips *= is_bad
        self._bad_losses += 1
        self._bad_losses *= not_finite(loss)
        self._not_finite |= self._bad_losses >= MOST_BAD_LOSSES
        self._overflowed |= self._skips >= MOST_SKIPS
        return is_bad

    def reason(self) -> str | None:
        if self._not_finite:
            return "The training loss or its gradient is not finite."
        if self._scales_loss and self._overflowed:
            return f"The fp16 gradients overflowed in {MOST_SKIPS} updates in a row."
        return None

    def counts(self) -> list[int]:
        return [int(self._skips), int(self._bad_losses)]


class OptimizerStep:
    """Steps the optimizer. A fused one can take its rates, and the order to skip, on the GPU."""

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self._optimizer = optimizer
        self._device = device
        self._rates: list[Tensor] = []
        self.for_graphs = False
        """Unless this is set, the host has the rates, and waits to learn whether to skip."""

    @property
    def on_device(self) -> bool:
        """Whether nothing in a step is up to the host."""
        optimizer = self._optimizer
        if not self.for_graphs or on_host(self._device) or self._device.type == "mps":
            return False
        if type(optimizer) not in (Adam, AdamW, SGD):
            return False
        for group in optimizer.param_groups:
            if not group["fused"]:
                return False
            # A skipped first step would leave fused SGD with a momentum that was never set.
            if group.get("momentum") and not all(map(optimizer.state.get, group["params"])):
                return False
        return True

    def send_rates(self) -> None:
        """Copy the learning rates to the device. Call this before each step, outside any graph."""
        groups = self._optimizer.param_groups if self.on_device else []
        if len(self._rates) != len(groups):
            self._rates = [
                torch.zeros((), dtype=torch.float32, device=self._device) for _ in groups
            ]
        for rate, group in zip(self._rates, groups, strict=True):
            rate.fill_(group["lr"])

    def __call__(self, skip: Flag) -> None:
        if self._rates:
            if skip is not True:
                self._step_on_device(skip)
        elif not skip:
            self._optimizer.step()

    def _step_on_device(self, skip: Flag) -> None:
        optimizer: Any = self._optimizer
        groups = optimizer.param_groups
        saved_groups = [dict(group) for group in groups]
        capturing = self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        for group, rate in zip(groups, self._rates, strict=True):
            group["lr"] = rate
            if "capturable" in group:
                group["capturable"] = capturing
        # This is how GradScaler tells a fused optimizer to skip.
        optimizer.found_inf = skip.float() if isinstance(skip, Tensor) else None
        try:
            optimizer.step()
        finally:
            del optimizer.found_inf
            for group, saved in zip(groups, saved_groups, strict=True):
                group.update(saved)
