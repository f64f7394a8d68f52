"""`train.compile: cuda_graphs`: the device step is captured for each shape of batch, and replayed.

A replay runs the very kernels of the eager step. So it makes no difference to the weights from
which update on it is used, and a resume stays exact.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from orchestrator.task import Batch, Step, Task
from orchestrator.training.capturable import Attributes, Watch, sync_debug_mode
from orchestrator.training.update import DeviceStep, Stepped

MOST_SHAPES = 32
"""Batches of further shapes run without a graph."""
_MOST_CHANGES = 10
"""After so many changes to the model with no replay between them, graphs are given up."""
_WATCHED_UPDATES = 2

Context = Callable[[], AbstractContextManager[Any]]
BatchStep = Callable[[Batch, Context], Stepped]
"""Runs the device step on a batch, with each forward pass inside the context."""


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    """Return the process's one side stream, since cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)


class GraphedStep:
    """A shape's first batch runs as usual. Two more are watched, and the fourth is captured."""

    def __init__(
        self,
        task: Task,
        device_step: DeviceStep,
        device: torch.device,
        notice: Callable[[str], None],
    ) -> None:
        self._task = task
        self._device_step = device_step
        self._notice = notice
        self._stream = _stream(device)
        self._changes = 0
        self._given_up = False
        self._forget()

    def __call__(self, step: BatchStep, batch: Batch) -> Stepped:
        if not self._given_up and self._attributes.changed():
            self._forget()
            self._changes += 1
            if self._changes > _MOST_CHANGES:
                self._give_up("the model's attributes or the optimizer's keep changing")
        shapes = tuple((name, value.shape, value.dtype) for name, value in batch.items())
        if self._given_up or (shapes not in self._watches and len(self._watches) >= MOST_SHAPES):
            return _run_eagerly(step, batch)
        graph = self._graphs.get(shapes)
        if graph:
            self._changes = 0
            return graph.replay(batch)
        with self._on_side_stream():
            return self._prepare(step, batch, shapes)

    def _prepare(self, step: BatchStep, batch: Batch, shapes: Any) -> Stepped:
        if shapes not in self._watches:
            self._watches[shapes] = []
            return _run_eagerly(step, batch)
        watches = self._watches[shapes]
        if len(watches) < _WATCHED_UPDATES:
            watch = Watch(self._task)
            watches.append(watch)
            with watch.update(self._attributes):
                result = _detached(step(batch, watch.forward))
            if watch.obstacle or watch.calls != watches[0].calls:
                self._give_up(watch.obstacle or "the model's calls differ from update to update")
            return result
        if self._attributes.obstacle:
            self._give_up(self._attributes.obstacle)
            return _run_eagerly(step, batch)
        if not self._device_step.optimizer_step.on_device:  # as a checkpoint may have left it
            self._give_up("the optimizer's step is not all on the GPU")
            return _run_eagerly(step, batch)
        try:
            graph = self._graphs[shapes] = _Graph(step, batch, self._device_step, self._pool)
        except _NotCaptured as error:
            self._give_up(f"capturing the step failed: {error}")
            return _run_eagerly(step, batch)
        return graph.replay(batch)

    @contextlib.contextmanager
    def _on_side_stream(self) -> Iterator[None]:
        usual = torch.cuda.current_stream()
        self._stream.wait_stream(usual)
        with torch.cuda.stream(self._stream):
            yield
        usual.wait_stream(self._stream)

    def _forget(self) -> None:
        self._attributes = Attributes(self._task, self._device_step.optimizer)
        self._watches: dict[Any, list[Watch]] = {}
        self._graphs: dict[Any, _Graph] = {}
        self._pool = torch.cuda.graph_pool_handle()

    def _give_up(self, why: str) -> None:
        self._notice(f"train.compile: the model runs without CUDA graphs, as {why}.")
        self._given_up = True
        self._forget()


class _NotCaptured(Exception):
    """The capture was ended in good order, so the device can go on."""


class _Graph:
    def __init__(self, step: BatchStep, batch: Batch, device_step: DeviceStep, pool: Any) -> None:
        self._inputs = {name: value.clone() for name, value in batch.items()}
        self._graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        tensors: list[Tensor] = []
        failure = None
        with torch.cuda.graph(self._graph, pool, stream, capture_error_mode="thread_local"):
            try:
                with sync_debug_mode("error"):  # before CUDA sees a wait, and spoils the capture
                    self._result = _run_eagerly(step, self._inputs)
                _mapped(self._result, tensors.append)
                self._numbers = torch.stack([tensor.float().reshape(()) for tensor in tensors])
            except (torch.OutOfMemoryError, torch.AcceleratorError):
                raise
            except RuntimeError as error:
                failure = str(error).splitlines()[0]
        if failure:
            raise _NotCaptured(failure)
        self._gradients = [(parameter, parameter.grad) for parameter in device_step.parameters]

    def replay(self, batch: Batch) -> Stepped:
        for name, value in batch.items():
            self._inputs[name].copy_(value)
        self._graph.replay()
        for parameter, gradient in self._gradients:  # for callbacks to see
            parameter.grad = gradient
        numbers = iter(self._numbers.clone().unbind())  # The next replay overwrites them.
        return _mapped(self._result, lambda _: next(numbers))


def _run_eagerly(step: BatchStep, batch: Batch) -> Stepped:
    return _detached(step(batch, contextlib.nullcontext))


def _detached(result: Stepped) -> Stepped:
    """An autograd graph that lived on would tie the next backward pass to this one's stream."""
    return _mapped(result, Tensor.detach)


def _mapped(result: Stepped, change: Callable[[Tensor], Any]) -> Stepped:
    def each(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(each, value))
        return change(value) if isinstance(value, Tensor) else value

    steps = [
        Step(each(step.loss), {k: each(v) for k, v in step.metrics.items()}, each(step.count))
        for step in result.steps
    ]
    return Stepped(each(result.loss), each(result.grad_norm), each(result.skipped), steps)
