"""The gradient of one batch, summed over its micro-batches and workers."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from orchestrator.errors import InputError
from orchestrator.task import Number, Step
from orchestrator.training import scalars
from orchestrator.training.batches import rows_of
from orchestrator.training.ddp import DDPModel, Reducer, total_norm
from orchestrator.training.distributed import ProcessGroup
from orchestrator.training.evaluation import checked
from orchestrator.training.precision import Precision

LossFunction = Callable[[Any], Tensor | Step]


class Accumulated(NamedTuple):
    loss: Number
    """The mean over all workers' items."""
    correction: Number
    """The factor that makes each `grad` the gradient of that."""
    steps: list[Step]
    """This worker's: one for each micro-batch that has rows."""
    void: scalars.Flag = False
    """There were no items after all, so the gradients mean nothing."""


class GradientAccumulator:
    """Weights each micro-batch by its count, which is known only after its forward pass.

    So a loss is multiplied by count / `typical_count`, and the sum is corrected by the true total
    afterwards. That keeps gradients at the size of a mean's, which the fp16 scale relies on.
    """

    def __init__(self, model: nn.Module, precision: Precision, reducer: Reducer | None) -> None:
        """Without a `reducer`, several workers use DDP."""
        self.typical_count: float | None = None
        self._precision = precision
        self._group = ProcessGroup.current()
        self._coupled = getattr(model, "couples_rows", False)
        if reducer is None and self._group.size > 1:
            reducer = DDPModel(model, message_size=3)
        self._reducer = reducer
        self.norm = reducer.norm if reducer else total_norm
        self._flag = False
        self._flags_heard: Number = 0.0

    def average_with(self, reducer: Reducer) -> None:
        """Replaces DDP, which has given every worker rank 0's weights. All workers call this."""
        self._reducer = reducer

    def raise_flag(self) -> None:
        """Tell every worker something, with the next gradient."""
        self._flag = True

    def flag_raised(self) -> bool:
        """The same on every worker. On a GPU, asking waits for the device."""
        return bool(self._flags_heard) if self._reducer else self._flag

    def accumulate(self, loss_of: LossFunction, micro_batches: Sequence[Any]) -> Accumulated:
        parts = [part for part in micro_batches if self._coupled or rows_of(part)]
        if self._reducer:
            return self._across_workers(self._reducer, loss_of, parts)
        if len(parts) == 1:
            return self._whole(self._forward(loss_of, parts[0]))
        steps = []
        for part in parts:
            step = self._forward(loss_of, part)
            steps.append(step)
            loss = self._trainable(step)
            if loss is not None:
                self._precision.scale(loss * self._weight(step, len(parts))).backward()
        return self._accumulated(*_totals(steps), steps)

    def _whole(self, step: Step) -> Accumulated:
        """With nothing to add the gradient to, a GPU need not be asked whether there are items."""
        void = _count(step) == 0
        device_decides = isinstance(void, Tensor) and step.loss.requires_grad
        loss = step.loss if device_decides else self._trainable(step)
        if loss is not None:
            self._precision.scale(loss).backward()
        return Accumulated(_mean_loss(step), 1.0, [step], void if device_decides else False)

    def _across_workers(
        self, reducer: Reducer, loss_of: LossFunction, parts: list[Any]
    ) -> Accumulated:
        steps: list[Step] = []
        passes = reducer.passes(parts)

        def loss_of_pass(index: int) -> Tensor | None:
            step = self._forward(loss_of, passes[index]) if passes else None
            own = step if index < len(parts) else None  # Further passes only keep it in step.
            weight = self._weight(own, len(parts))
            if step is None:  # A worker without rows still takes part in the all-reduce.
                return None
            loss = None
            if own is not None:
                steps.append(own)
                loss = self._trainable(own)
            if loss is None:
                return step.loss * 0 if reducer.in_step else None
            unweighted = not isinstance(weight, Tensor) and weight == 1
            return self._precision.scale(loss if unweighted else loss * weight)

        last = max(len(passes) - 1, 0)
        for index in range(last):
            reducer.add(partial(loss_of_pass, index))
        heard = reducer.add_and_average(
            partial(loss_of_pass, last), lambda: (*_totals(steps), float(self._flag))
        )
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
            self.typical_count = sum(self._group.gather(float(count) * parts)) or 1.0
        return count * self._group.size / self.typical_count  # The reducer divides by the workers.

    def _accumulated(self, count: Number, loss_sum: Number, steps: list[Step]) -> Accumulated:
        divisor = count + (count == 0)  # 1 in place of 0, without asking a GPU
        void = count == 0 if self._reducer and self._reducer.in_step else False
        return Accumulated(loss_sum / divisor, (self.typical_count or 1.0) / divisor, steps, void)


def _count(step: Step) -> Number:
    assert step.count is not None
    return scalars.as_number(step.count)


def _mean_loss(step: Step) -> Number:
    return scalars.zero_if(_count(step) == 0, scalars.as_number(step.loss))


def _totals(steps: list[Step]) -> tuple[Number, Number]:
    """The count of all items, and the sum of their losses."""
    return sum(map(_count, steps)), sum(_mean_loss(step) * _count(step) for step in steps)
