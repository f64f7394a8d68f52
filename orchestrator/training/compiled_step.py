"""What is compiled on a CPU: the whole update or its two halves, and validation.

Each traces the code that also runs eagerly. Each is used only while `ModelState` says that the
model is the one that was traced, and raises `NotCompiled`, with nothing done, once it is not.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from orchestrator.datainfo import LABEL_MASK
from orchestrator.task import Batch, Number, Step, Task
from orchestrator.training import scalars
from orchestrator.training.batches import WatchedBatch, label_mask, rows_of
from orchestrator.training.capturable import Watch
from orchestrator.training.evaluation import checked
from orchestrator.training.graph_passes import NotCompiled, marker_rates
from orchestrator.training.inductor import Computation, Kernel, kernel_for
from orchestrator.training.model_state import ModelState
from orchestrator.training.model_walk import describe_tensor
from orchestrator.training.module_task import ModuleTask
from orchestrator.training.objective import Objective
from orchestrator.training.optimizer_formulas import OptimizerFormula, has_formula, has_state
from orchestrator.training.precision import Precision
from orchestrator.training.update import DeviceStep, Divergence, Stepped

CHANGES_ITSELF = "it changes its own attributes, or other Python values, in a step"
WAS_CHANGED = "the model, the optimizer or a value that they read has changed"
_MOST_SHAPES = 4
_LEAST_OPERATIONS_TO_VALIDATE = 60
"""With fewer, a validation spends its time on the metrics, which are not compiled."""

_Function = Callable[[Batch], tuple[list[Tensor], Any]]


class _Kernels:
    """One function of a task, compiled for each shape of batch."""

    def __init__(
        self,
        task: Task,
        settings: Sequence[Any],
        optimizer: Optimizer | None = None,
        others: Sequence[Tensor] = (),
        least_operations: int = 0,
    ) -> None:
        """`settings` and the tensors in `others` are all that it reads besides the model."""
        self._task = task
        self._optimizer = optimizer
        self._others = list(others)
        self._settings = repr(settings)
        self._least_operations = least_operations
        self._by_shape: dict[Any, Kernel] = {}
        self.state = ModelState(task, optimizer)
        if self.state.obstacle:
            raise NotCompiled(self.state.obstacle)
        _refuse_shared_memory(self.state.tensors)

    def run(self, function: _Function, batch: Batch) -> tuple[list[Tensor], Any]:
        """Call `refresh` first."""
        shapes = tuple([(name, value.shape, value.dtype) for name, value in batch.items()])
        kernel = self._by_shape.get(shapes)
        if kernel is None:
            kernel = self.compile(function, batch)
            self._by_shape[shapes] = kernel
        rows = [value.contiguous() for value in batch.values()]
        inputs = self.state.tensors + self._others + rows
        try:
            return kernel(inputs, self.state.dropout_rates), kernel.layout
        except RuntimeError as error:  # such as a bad index, which the eager step explains better
            raise NotCompiled(f"its compiled step failed ({error})") from None

    def refresh(self) -> bool:
        """Return whether a value was replaced. The kernels take an equal one or a like tensor."""
        if self.state.is_untouched():
            return False
        state = ModelState(self._task, self._optimizer)
        if state.obstacle or state.description != self.state.description:
            raise NotCompiled(WAS_CHANGED)
        _refuse_shared_memory(state.tensors)
        self.state = state
        return True

    def compile(self, function: _Function, batch: Batch) -> Kernel:
        if len(self._by_shape) >= _MOST_SHAPES:
            raise NotCompiled("its batches have many shapes")
        if any(value.layout != torch.strided or value.requires_grad for value in batch.values()):
            raise NotCompiled("a batch has a tensor that is sparse or needs a gradient")
        contiguous = torch.contiguous_format
        example = {name: value.clone(memory_format=contiguous) for name, value in batch.items()}
        further = [*self._others, *example.values()]
        losses = self._task.loss_kind(batch) if isinstance(self._task, ModuleTask) else None
        description = [function.__qualname__, self._settings, repr([losses, *example])]
        description += [*self.state.description, *map(describe_tensor, further)]
        computation = Computation(
            lambda: self._watched(function, example),
            self.state.tensors + further,
            len(self.state.dropouts),
            self._least_operations,
        )
        return kernel_for(description, computation)

    def _watched(self, function: _Function, batch: Batch) -> tuple[list[Tensor], Any]:
        """Runs the function, and refuses it if it does anything that a graph would leave out."""
        watch = Watch(self._task, on_cpu=True)
        asked: set[str] = set()
        restore = self.state.restorer()
        try:
            with scalars.as_tensors(), _marked_dropout(self.state), watch.forward():
                results = function(WatchedBatch(batch, asked))
            if not ModelState(self._task, self._optimizer).equals(self.state):
                raise NotCompiled(CHANGES_ITSELF)
        except Exception:
            if not watch.obstacle:
                raise
        finally:
            restore()
        if watch.obstacle:
            raise NotCompiled(watch.obstacle)
        objective = self._task.objective
        has_mask = (
            isinstance(objective, Objective) and label_mask(batch, objective.info) is not None
        )
        if self._task.training and has_mask and LABEL_MASK not in asked:
            raise NotCompiled("its loss leaves out the windows in which a target is missing")
        return results


def _refuse_shared_memory(tensors: Sequence[Tensor]) -> None:
    """A graph takes its inputs to share no memory, and its description does not say if they do."""
    storages = [tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.numel()]
    if len(set(storages)) < len(storages):
        raise NotCompiled("two of its tensors share their memory")


@contextlib.contextmanager
def _marked_dropout(state: ModelState) -> Iterator[None]:
    for layer, marker in zip(state.dropouts, marker_rates(len(state.dropouts)), strict=True):
        layer.p = marker
    try:
        yield
    finally:
        for layer, rate in zip(state.dropouts, state.dropout_rates, strict=True):
            layer.p = rate


def _pack(step: Step, *further: Number) -> tuple[Tensor, list[str]]:
    """Return all the numbers of a step in one tensor, and the names of its metrics."""
    assert step.count is not None
    numbers = [*further, step.loss, step.count]
    for metric in step.metrics.values():
        value, count = metric if isinstance(metric, tuple) else (metric, step.count)
        numbers += [value, count]
    tensors = [
        number.detach().double().reshape(())
        if isinstance(number, Tensor)
        else torch.full((), number, dtype=torch.float64)
        for number in numbers
    ]
    return torch.stack(tensors), list(step.metrics)


def _unpack(numbers: list[Any], names: list[str]) -> Step:
    """Rebuild a step from its packed numbers. Its loss is a float."""
    metrics = {name: (numbers[2 + 2 * i], numbers[3 + 2 * i]) for i, name in enumerate(names)}
    return Step(numbers[0], metrics, numbers[1])


def _refuse_other_gradients(state: ModelState, parameters: Sequence[Tensor]) -> None:
    known = set(map(id, parameters))
    if any(tensor.requires_grad and id(tensor) not in known for tensor in state.tensors):
        raise NotCompiled("a tensor that needs a gradient is not among the trained parameters")


class _OptimizerKernels:
    """A function that steps the optimizer. Its rates and other numbers are inputs of the graph."""

    def __init__(
        self, task: Task, device_step: DeviceStep, settings: Sequence[Any], others: Sequence[Tensor]
    ) -> None:
        self._device_step = device_step
        optimizer = device_step.optimizer
        self._formula = OptimizerFormula(optimizer)
        self._structure = self._formula.structure()
        self._numbers = np.zeros(2 + len(self._formula.numbers()))
        self._numbers_tensor = torch.from_numpy(self._numbers)
        settings = [*settings, type(optimizer).__name__, self._structure]
        settings += [device_step.precision.name, device_step.clip is not None]
        self.kernels = _Kernels(task, settings, optimizer, [self._numbers_tensor, *others])

    def refresh(self) -> None:
        """Raise `NotCompiled` if the graph no longer holds."""
        optimizer = self._device_step.optimizer
        if not has_formula(optimizer) or self._formula.structure() != self._structure:
            raise NotCompiled(WAS_CHANGED)
        if self.kernels.refresh():  # The optimizer may have other tensors.
            self._formula = OptimizerFormula(optimizer)

    def is_in_step(self) -> bool:
        return self._formula.is_in_step()

    def run(self, function: _Function, batch: Batch, extra_number: Any) -> tuple[list[Tensor], Any]:
        """Call `refresh` first. The function gets `extra_number` from `traceable_step`."""
        self._numbers[:] = [self._device_step.clip or 0.0, extra_number, *self._formula.numbers()]
        return self.kernels.run(function, batch)

    def traceable_step(self) -> tuple[DeviceStep, Tensor]:
        """Return the device step without its EMA, and with inputs of the graph for its numbers."""
        eager = self._device_step
        is_double = any(parameter.dtype == torch.float64 for parameter in eager.parameters)
        numbers = self._numbers_tensor if is_double else self._numbers_tensor.float()
        clip, extra_number, *optimizer_numbers = numbers.unbind()
        self._formula.traced_numbers = iter(optimizer_numbers)
        traceable = dataclasses.replace(
            eager,
            clip=None if eager.clip is None else clip,
            divergence=Divergence(False, numbers.device),  # The host judges, after the call.
            optimizer_step=self._formula,
            ema=None,
        )
        return traceable, extra_number


class CompiledUpdate:
    """The device step as one call: forward, backward, clipping, the optimizer and the EMA."""

    def __init__(self, task: Task, device_step: DeviceStep, keep_gradients: bool) -> None:
        """`keep_gradients` leaves them in `grad`, for the user's code to see."""
        self._task = task
        self._device_step = device_step
        self._keep_gradients = keep_gradients
        self._parameters = device_step.parameters
        ema = device_step.ema
        averages = [*ema.model.parameters(), *ema.model.buffers()] if ema else []
        settings = [ema is not None, keep_gradients]
        self._kernels = _OptimizerKernels(task, device_step, settings, averages)
        _refuse_other_gradients(self._kernels.kernels.state, self._parameters)

    def refresh(self) -> None:
        """Raise `NotCompiled` if the graph no longer holds."""
        self._kernels.refresh()
        if not self._kernels.is_in_step():
            raise NotCompiled("some parameters are left out of some updates")

    def __call__(self, batch: Batch) -> Stepped:
        self.refresh()
        ema = self._device_step.ema
        ema_weight = ema.next_weight() if ema else 0.0
        results, (names, with_gradient) = self._kernels.run(self._update, batch, ema_weight)
        loss, norm, *numbers = results[0].tolist()
        for index, gradient in zip(with_gradient, results[1:], strict=True):
            self._parameters[index].grad = gradient
        self._device_step.divergence.check(loss, norm)
        if ema:
            ema.updates += 1
        return Stepped(loss, norm, False, [_unpack(numbers, names)])

    def build_ahead(self, batch: Batch) -> None:
        """Compile for batches of this shape, and make no update."""
        self._kernels.kernels.compile(self._update, batch)

    def _update(self, batch: Batch) -> tuple[list[Tensor], Any]:
        eager, parameters = self._device_step, self._parameters
        traced, ema_weight = self._kernels.traceable_step()
        try:
            loss, norm, _, (step,) = traced(self._task.step, [batch])
            gradients = {i: p.grad for i, p in enumerate(parameters) if p.grad is not None}
        finally:
            for parameter in parameters:
                parameter.grad = None
        if any(gradient.is_sparse or gradient.is_complex() for gradient in gradients.values()):
            raise NotCompiled("it has sparse or complex gradients")
        if eager.ema:
            eager.ema.move(ema_weight)
        if not self._keep_gradients:
            gradients = {}
        packed, names = _pack(step, loss, norm)
        return [packed, *gradients.values()], (names, list(gradients))


class CompiledGradient:
    """Forward and backward as one call, for micro-batches, DDP and optimizers without a formula."""

    def __init__(self, task: Task, precision: Precision) -> None:
        self._task = task
        self._precision = precision
        self._parameters = [p for p in task.parameters() if p.requires_grad]
        self._kernels = _Kernels(task, [precision.name])
        _refuse_other_gradients(self._kernels.state, self._parameters)

    def refresh(self) -> None:
        """Raise `NotCompiled` if the graph no longer holds."""
        self._kernels.refresh()

    def __call__(self, batch: Batch) -> Step:
        """Stand in for the task's `step`. The loss's backward pass only hands out the gradients."""
        self.refresh()
        with self._outside_autocast():
            results, (names, used) = self._kernels.run(self._gradient, batch)
        step = _unpack(results[0].tolist(), names)
        parameters = [self._parameters[index] for index in used]
        step.loss = _KnownGradient.apply(results[1], results[2:], *parameters)  # type: ignore[no-untyped-call]
        return step

    def _outside_autocast(self) -> contextlib.AbstractContextManager[Any]:
        if self._precision.name == "fp32":
            return contextlib.nullcontext()
        return torch.autocast("cpu", enabled=False)

    def _gradient(self, batch: Batch) -> tuple[list[Tensor], Any]:
        with self._precision.autocast():
            step = checked(self._task.step(batch), rows_of(batch))
        found = torch.autograd.grad(step.loss, self._parameters, allow_unused=True)
        gradients = {index: grad for index, grad in enumerate(found) if grad is not None}
        if any(gradient.is_sparse for gradient in gradients.values()):
            raise NotCompiled("it has sparse gradients")
        packed, names = _pack(step)
        results = [packed, step.loss.detach().clone(), *(g.clone() for g in gradients.values())]
        return results, (names, list(gradients))


class CompiledDescent:
    """Clipping and the optimizer as one call, after the workers have averaged their gradients.

    Workers must round alike, or their weights would drift apart. So whether an update uses this
    follows from the optimizer and the gradients alone, which are the same on all of them.
    """

    def __init__(self, device_step: DeviceStep) -> None:
        self._device_step = device_step
        self._kernels: _OptimizerKernels | None = None
        self._has_failed = False

    def __call__(self, correction: Number) -> float | None:
        """Returns the gradient's norm, or None if this update has to be eager."""
        optimizer = self._device_step.optimizer
        if self._has_failed or not has_formula(optimizer) or not has_state(optimizer):
            return None
        gradients = {}
        for index, parameter in enumerate(self._device_step.parameters):
            gradient = parameter.grad
            if gradient is None or gradient.is_sparse or not gradient.is_contiguous():
                return None
            gradients[str(index)] = gradient
        try:
            kernels = self._current_kernels()
            if not kernels.is_in_step():
                return None
            (norm,), _ = kernels.run(self._descend, gradients, correction)
        except NotCompiled:
            self._has_failed = True
            return None
        return norm.item()

    def _current_kernels(self) -> _OptimizerKernels:
        if self._kernels:
            with contextlib.suppress(NotCompiled):
                self._kernels.refresh()
                return self._kernels
        self._kernels = _OptimizerKernels(Task(), self._device_step, [], [])
        return self._kernels

    def _descend(self, gradients: Batch) -> tuple[list[Tensor], Any]:
        assert self._kernels is not None
        if any(gradient.is_complex() for gradient in gradients.values()):
            raise NotCompiled("it has complex gradients")
        traced, correction = self._kernels.traceable_step()
        parameters = traced.parameters
        real_gradients = [parameter.grad for parameter in parameters]
        try:
            for parameter, gradient in zip(parameters, gradients.values(), strict=True):
                parameter.grad = gradient
            norm, _ = traced.descend(0.0, correction, False)
        finally:
            for parameter, real in zip(parameters, real_gradients, strict=True):
                parameter.grad = real
        assert isinstance(norm, Tensor)
        return [norm], None


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, weight: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None  # so that autograd need not copy them
        if weight.item() != 1:
            gradients = torch._foreach_mul(gradients, weight.item())
        return None, None, *gradients


class CompiledValidation:
    """The forward pass of a task whose step only scores its outputs. The scoring stays eager."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._kernels = _Kernels(task, [], least_operations=_LEAST_OPERATIONS_TO_VALIDATE)

    def __call__(self, batch: Batch) -> Step:
        self._kernels.refresh()
        (outputs,), _ = self._kernels.run(self._outputs, batch)
        return self._task.score(outputs, batch)

    def _outputs(self, batch: Batch) -> tuple[list[Tensor], Any]:
        """Runs the step with a stand-in for the objective, whose score it must return untouched."""
        given = dict(batch)
        loss = torch.zeros(())
        score = Step(loss)
        scored = []

        def stand_in(outputs: Tensor, scored_batch: Batch) -> Step:
            is_as_given = scored_batch.keys() == given.keys() and all(
                scored_batch[name] is tensor for name, tensor in given.items()
            )
            if not is_as_given:
                raise NotCompiled("its step changes the batch that it scores")
            scored.append(outputs.clone())
            return score

        objective = self._task.objective
        self._task.objective = stand_in
        try:
            step = self._task.step(batch)
        finally:
            self._task.objective = objective
        if len(scored) != 1 or step is not score:
            raise NotCompiled("its step does more than score its outputs")
        has_other_loss = step.loss is not loss or loss._version > 0  # as after `step.loss += …`
        if has_other_loss or step.metrics or step.observed or step.count is not None:
            raise NotCompiled("its step adds to the score of its outputs")
        return scored, None
