"""Watching a step for what a compiled graph or a CUDA graph could not repeat."""

import contextlib
import dataclasses
import random
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from orchestrator.task import Position, Task
from orchestrator.training.model_state import ModelState

_FIELDS = frozenset(field.name for field in dataclasses.fields(Position))
_PLAIN = (int, float, complex, str, slice, torch.dtype, type(None))
_DATA = vars(torch._C.TensorBase)["data"]
_READING = frozenset(
    {"item", "tolist", "numpy", "data_ptr", "__array__", "__repr__", "__format__", "__contains__"}
    | {"__bool__", "__float__", "__int__", "__index__", "equal", "allclose", "is_nonzero"}
    | {"_pack_padded_sequence", "_pad_packed_sequence"}
)
_FROM_LISTS = frozenset({"tensor", "as_tensor", "asarray", "new_tensor", "new"})
_INDEXING = frozenset({"__getitem__", "__setitem__"})


class Attributes:
    """The model's state and the optimizer's settings, which a CUDA graph holds as they were."""

    def __init__(self, task: Task, optimizer: Optimizer) -> None:
        self._task = task
        self._optimizer = optimizer
        self._state = ModelState(task, optimizer)
        self._addresses = list(map(Tensor.data_ptr, self._state.tensors))
        self._settings = self._optimizer_settings()
        self.obstacle = self._state.obstacle
        """This says why a change might go unseen, if it might."""

    def changed(self) -> bool:
        if self._optimizer_settings() != self._settings:
            return True
        if self._state.is_untouched():
            return False
        state = ModelState(self._task, self._optimizer)
        if not state.equals(self._state) or state.obstacle != self.obstacle:
            return True
        self._state = state
        return list(map(Tensor.data_ptr, state.tensors)) != self._addresses

    def _optimizer_settings(self) -> list[Any]:
        settings = []
        for group in self._optimizer.param_groups:
            for key, value in group.items():
                if key not in ("lr", "params"):
                    settings.append(id(value) if isinstance(value, Tensor) else value)
        return settings


class Watch(TorchFunctionMode):
    """Watches one update, and notes each call into torch that its forward passes make."""

    def __init__(self, task: Task, on_cpu: bool = False) -> None:
        super().__init__()
        self._task = task
        self._on_cpu = on_cpu
        self.calls: list[Any] = []
        self.obstacle: str | None = None
        """This says what the update did that a graph cannot."""

    @contextlib.contextmanager
    def update(self, attributes: Attributes) -> Iterator[None]:
        generators = _host_generators()
        with _noting_waits() as waits:
            yield
        if _host_generators() != generators:
            self._note("the model draws random numbers on the CPU")
        if attributes.changed():
            self._note("the model changes its own attributes in a step")
        if waits:
            self._note(f"the step waits for the GPU, at {waits[0]}")

    @contextlib.contextmanager
    def forward(self) -> Iterator[None]:
        watch, position = self, self._task.position

        class Watched(Position):
            def __getattribute__(self, name: str) -> Any:
                if name in _FIELDS:
                    watch._note("the model reads its position in the run")
                return super().__getattribute__(name)

        vars(self._task)["position"] = Watched(**vars(position))
        try:
            with self:
                yield
        finally:
            vars(self._task)["position"] = position

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__set__" and getattr(func, "__self__", None) is _DATA:
            self._note("the model assigns to the `data` of a tensor")
        if self._on_cpu and _reads_values(name, args, kwargs or {}):  # On a GPU, the wait shows it.
            self._note("the model reads the value of a tensor in Python")
        self.calls.append((name, self._outline([args, list((kwargs or {}).values())])))
        return func(*args, **(kwargs or {}))

    def _outline(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if value.is_cpu and not self._on_cpu:
                self._note("the model computes with tensors on the CPU")
            return value.shape, value.dtype
        if isinstance(value, list | tuple):
            return [self._outline(member) for member in value]
        return repr(value) if isinstance(value, _PLAIN) else type(value)

    def _note(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle


def _reads_values(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Whether a call takes numbers out of a tensor, which a trace would then hold as constants."""
    given = [*args, *kwargs.values()]
    if name in _FROM_LISTS:
        return any(_holds_a_tensor(value) for value in given if isinstance(value, list | tuple))
    if name in _INDEXING:
        indices = args[1] if isinstance(args[1], tuple) else [args[1]]
        return any(_holds_a_tensor(index) for index in indices if isinstance(index, list | tuple))
    if name == "tensor_split":
        return _holds_a_tensor(given[1:])
    return name in _READING


def _holds_a_tensor(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_a_tensor, value))
    return isinstance(value, Tensor)


def _host_generators() -> tuple[Any, ...]:
    numpy: Any = np.random.get_state()
    return random.getstate(), numpy[1].tobytes(), numpy[2:], torch.get_rng_state().tolist()


@contextlib.contextmanager
def sync_debug_mode(mode: str) -> Iterator[None]:
    if not torch.cuda.is_initialized():
        yield
        return
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # It says that it is a prototype.
        torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextlib.contextmanager
def _noting_waits() -> Iterator[list[str]]:
    """The list gets the lines at which the host waits for the GPU."""
    places: list[str] = []
    not_the_model = (str(Path(torch.__file__).parent), __file__, warnings.__file__)

    def note(message: Any, *_: Any) -> None:
        if "called a synchronizing" in str(message):
            stack = [
                f for f in traceback.extract_stack() if not f.filename.startswith(not_the_model)
            ]
            places.append(f"{stack[-1].filename}:{stack[-1].lineno}")

    with warnings.catch_warnings(action="always"), sync_debug_mode("warn"):
        warnings.showwarning = note  # type: ignore[assignment]
        yield places
