"""Finding all that a model's step can read, by following the names in its bytecode.

What cannot be watched, such as an iterator, a clock or a file, is an obstacle.
"""

import argparse
import builtins
import dataclasses
import enum
import functools
import operator
import sys
import types
import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules
from torch.optim import Optimizer

from orchestrator.config.section import Section
from orchestrator.datainfo import DataInfo
from orchestrator.task import Task
from orchestrator.training.model_code import (
    describe_constant,
    is_known_to_library,
    is_library,
    is_replacement,
    is_shipped,
    read_code,
)

_CONSTANTS = (
    *(int, float, complex, str, bytes, range, slice, types.NoneType, types.EllipsisType),
    *(enum.Enum, np.generic, np.dtype, np.ufunc, DataInfo, Section),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_IMPURE_BUILTINS = frozenset(
    {"print", "open", "input", "eval", "exec", "globals", "id", "hash", "breakpoint", "__import__"}
)
# These reach past a recording, in torch or in NumPy.
_IMPURE_NAMES = frozenset(
    {"random", "manual_seed", "initial_seed", "get_rank", "load", "loadtxt", "save"}
    | {"numpy", "tolist", "data_ptr", "grad", "__globals__"}
)
_COMPUTED_NAMES = frozenset({"getattr", "hasattr", "vars", "__dict__", "attrgetter"})
_NOT_IN_A_STEP = frozenset(
    {"__init__", "__repr__", "__str__", "__getstate__", "__setstate__", "reset_parameters"}
)
_OF_ANY_TASK = frozenset(dir(Task))
_HOOKS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")
_OF_EVERY_LAYER = frozenset(
    {"training", "_parameters", "_buffers", "_modules", *(f"_{name}" for name in _HOOKS)}
)
_UNREAD_BY_LAYERS = frozenset(vars(nn.Module())) - _OF_EVERY_LAYER
# The trainer's notes about the steps so far, which change no step.
_BOOKKEEPING = frozenset({"_losses", "remark", "trained", "weighted_rows", "metrics"})
_MOST_VALUES = 50_000
_DROPOUT_LAYERS = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)
REPLACEABLE = (vars(nn.functional), vars(torch), vars(Tensor))
"""Where a program may put a function of its own in the place of torch's."""


gradient_settings = operator.attrgetter(
    "requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks"
)


@dataclasses.dataclass
class Attributes:
    """Those of a function or a closure's cell, to be read like a dictionary."""

    owner: Any

    def __getitem__(self, name: str) -> Any:
        return getattr(self.owner, name)


class _Namespace(NamedTuple):
    """An object, a class or a module, of which only the names that some code mentions are read."""

    members: Mapping[str, Any]
    followed: set[str]


class Walk:
    def __init__(self) -> None:
        self.description: list[str] = []
        self.tensors: list[Tensor] = []
        self.dropouts: list[Any] = []
        self.obstacle: str | None = None
        self.has_users_code = False
        self.names = {"step", "forward"}
        self._names_in_stock_layers: set[str] = set()
        self._library_classes: set[type] = set()
        self._added_methods: list[tuple[Mapping[str, Any], str]] = []
        """Transformers, for one, gives `nn.Module` a method. It counts if some code names it."""
        self.containers: list[Any] = []
        self.keys: list[Any] = []
        self.values: list[Any] = []
        self.sized: list[Any] = []
        """Containers whose length is watched too."""
        self.ordered: list[dict[Any, Any]] = []
        """Dictionaries whose order is watched too, such as a `Sequential`'s layers."""
        self.objects: list[Any] = []
        """Objects whose class is watched too."""
        self._seen: dict[int, int] = {}
        self.classes: dict[type, Mapping[str, Any]] = {}
        self._namespaces: list[_Namespace] = []

    def follow_task(self, task: Task) -> None:
        self._visit(task)
        for name in _HOOKS:
            self._visit(getattr(all_modules, f"_global_{name}"))
        for members in REPLACEABLE:
            self._follow_replacements(members)
        while self._follow_mentioned_names():
            pass
        for members in REPLACEABLE:  # A callback may replace one of these later.
            for name in members.keys() & (self.names | self._names_in_stock_layers):
                if isinstance(members[name], types.FunctionType | types.BuiltinFunctionType):
                    self._watch(members, name)
        if "p" in self.names or self.names & _COMPUTED_NAMES:  # Then the rates were described.
            self.dropouts = []
        for name in sorted(self.names & _IMPURE_NAMES):
            self.refuse(f"its code uses `{name}`")

    def follow_optimizer(self, optimizer: Optimizer) -> None:
        """Its tensors and switches. Its numbers may change freely."""
        self.sized += [optimizer.param_groups]
        self._watch(vars(optimizer), "state")
        self._watch(vars(optimizer), "param_groups")
        for index, group in enumerate(optimizer.param_groups):
            self._watch(optimizer.param_groups, index)
            switches = [key for key, value in group.items() if isinstance(value, bool)]
            self._follow(group, ["params", *sorted(switches)])
            for parameter in group["params"]:
                state = optimizer.state.get(parameter)
                self.description.append(f"state: {state is not None}")
                if state is not None:
                    self.sized.append(state)
                    self._follow(state, sorted(state))

    def _follow_replacements(self, members: Mapping[str, Any]) -> None:
        names = [name for name, value in list(members.items()) if is_replacement(value)]
        self._follow(members, sorted(names))

    def _follow_mentioned_names(self) -> bool:
        """Says whether there were any that had not been followed."""
        found = False
        for members, name in list(self._added_methods):
            if name in self.names:
                self._added_methods.remove((members, name))
                self._follow(members, [name])
                found = True
        for members, followed in list(self._namespaces):
            names = members.keys() & self.names
            if self.names & _COMPUTED_NAMES:
                names |= {name for name in members if not name.startswith("__")}
            names -= followed
            followed |= names
            self._follow(members, sorted(names))
            found = found or bool(names)
        return found

    def refuse(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

    def _watch(self, container: Any, key: Any) -> Any:
        self.containers.append(container)
        self.keys.append(key)
        self.values.append(container[key])
        return self.values[-1]

    def _follow(self, container: Any, keys: Iterable[Any]) -> None:
        for key in keys:
            if len(self.values) > _MOST_VALUES:
                self.refuse("it can read too many Python values to watch")
                return
            self._visit(key)
            self._visit(self._watch(container, key))

    def _visit(self, value: Any) -> None:
        if isinstance(value, _CONSTANTS) or type(value) is frozenset:
            self.description.append(describe_constant(value))
            return
        if type(value) is tuple:
            self._visit_all(value)
            return
        if id(value) in self._seen:
            self.description.append(f"@{self._seen[id(value)]}")
            return
        self._seen[id(value)] = len(self._seen)
        if isinstance(value, nn.Module):
            self._visit_object(value)
        elif isinstance(value, Tensor):
            self._visit_tensor(value)
        elif isinstance(value, dict | list | tuple):
            self._visit_container(value)
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, type):
            self._visit_class(value, is_called=True)
        elif isinstance(value, types.ModuleType):
            self._visit_module(value)
        elif isinstance(value, types.BuiltinFunctionType):
            self._visit_builtin(value)
        elif (parts := _wrapped_in(value)) is not None:
            self._visit_all([type(value).__name__, *parts])
        else:
            self._visit_object(value)

    def _visit_all(self, values: Iterable[Any]) -> None:
        self.description.append("(")
        for value in values:
            self._visit(value)
        self.description.append(")")

    def _visit_tensor(self, tensor: Tensor) -> None:
        is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
        if not is_plain or tensor.is_quantized or tensor.is_nested:
            self.refuse("it has a tensor that is sparse or of a class of its own")
            return
        if any(gradient_settings(tensor)[1:]):
            self.refuse("a tensor has a hook")
        self.tensors.append(tensor)
        self.description.append(describe_tensor(tensor))
        if vars(tensor):
            self._namespaces.append(_Namespace(vars(tensor), set()))

    def _visit_container(self, container: Any) -> None:
        self._visit_class(type(container), is_called=False)
        if isinstance(container, tuple):
            self._visit_all(container)
            return
        self.sized.append(container)
        if isinstance(container, dict) and len(container) > 1:
            self.ordered.append(container)
        self.description.append(f"{len(container)} members")
        keys = list(container) if isinstance(container, dict) else range(len(container))
        self._follow(container, keys)
        if not is_library(type(container).__module__) and hasattr(container, "__dict__"):
            self._visit_object(container)

    def _visit_function(self, function: types.FunctionType) -> None:
        module = function.__globals__.get("__name__")
        self.description.append(function.__qualname__)
        if is_library(module):
            self.description.append(str(module))
        elif self._may_read(module):
            self._read_function(function)
        # A decorator of a library may hold a function of the user's.
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if name != "__class__" and _is_filled(cell):
                self._follow(Attributes(cell), ["cell_contents"])

    def _read_function(self, function: types.FunctionType) -> None:
        code = read_code(function.__code__)
        self.description.append(code.digest)
        self.names |= code.names
        if function.__defaults__ or function.__kwdefaults__:
            self._follow(Attributes(function), ["__defaults__", "__kwdefaults__"])
        if vars(function):
            self._namespaces.append(_Namespace(vars(function), set()))
        if code.assigns_a_global:
            self.refuse("its code assigns to a global")
        for module in sorted(code.imports):
            if not is_library(module):
                self.refuse(f"its code imports {module}")
        for name in sorted(code.globals):
            if name in function.__globals__:
                self._follow(function.__globals__, [name])
            elif name in _IMPURE_BUILTINS or not hasattr(builtins, name):
                self.refuse(f"its code uses `{name}`")

    def _may_read(self, module: str | None) -> bool:
        """For code outside the libraries. That of Python's own modules deals with the world."""
        self.has_users_code |= not is_shipped(module)
        package = str(module).partition(".")[0]
        if package in sys.stdlib_module_names or package == "numpy":
            self.refuse(f"its code uses `{module}`")
            return False
        return True

    def _visit_builtin(self, function: Any) -> None:
        owner = function.__self__
        self.description.append(f"{function.__module__}.{function.__qualname__}")
        if owner is not None and not isinstance(owner, types.ModuleType):
            self._visit(owner)
        elif not is_library(function.__module__) or function.__name__ in _IMPURE_BUILTINS:
            self.refuse(f"its code uses `{function.__name__}`")

    def _visit_module(self, module: types.ModuleType) -> None:
        if is_library(module.__name__):
            self.description.append(module.__name__)
        elif self._may_read(module.__name__):
            self.sized.append(vars(module))
            self._namespaces.append(_Namespace(vars(module), set()))

    def _visit_class(self, kind: type, is_called: bool) -> None:
        """The constructor counts only for a class that a step may call."""
        for base in kind.__mro__[:-1]:
            self.description.append(base.__qualname__)
            if base in (types.SimpleNamespace, argparse.Namespace):
                return
            members = self.classes.get(base, vars(base))
            if is_library(base.__module__):
                self.description.append(base.__module__)
                self._visit_library_class(base, members)
                continue
            if not self._may_read(base.__module__):
                return
            if base not in self.classes:
                self.classes[base] = members
                self.sized.append(members)
                self._namespaces.append(_Namespace(members, set()))
                self._follow(members, sorted(_called_by_libraries(base) - _NOT_IN_A_STEP))
            if is_called and "__init__" in members:
                self._follow(members, ["__init__"])

    def _visit_library_class(self, kind: type, members: Mapping[str, Any]) -> None:
        """Its code is not read, unless a method has been replaced."""
        if kind in self._library_classes:
            return
        self._library_classes.add(kind)
        self.classes[kind] = members
        for name in sorted(name for name, value in members.items() if is_replacement(value)):
            if is_known_to_library(kind, name):
                self._follow(members, [name])
            else:
                self._added_methods.append((members, name))
        if "forward" in members:
            self._follow(members, ["forward"])
            if isinstance(members["forward"], types.FunctionType):
                self._names_in_stock_layers.update(members["forward"].__code__.co_names)

    def _visit_object(self, value: Any) -> None:
        kind = type(value)
        if kind.__module__ == "typing":
            return
        members = getattr(value, "__dict__", None)
        if not isinstance(members, dict) or isinstance(value, torch.jit.ScriptFunction):
            self.refuse(f"it reads a {kind.__name__}, whose changes cannot be seen")
            return
        self._visit_class(kind, is_called=False)
        self.sized.append(members)
        self.objects.append(value)
        skipped = {"position"} if isinstance(value, Task) else set()
        if kind.__module__.startswith("orchestrator.training."):
            skipped |= _BOOKKEEPING
        if isinstance(value, nn.Module):
            skipped |= _UNREAD_BY_LAYERS
        if _has_library_methods(kind):
            always = members.keys() - skipped
        else:
            always = members.keys() & _OF_EVERY_LAYER
            if isinstance(value, Task):
                always |= members.keys() & {"objective"}
        if kind in _DROPOUT_LAYERS and isinstance(value.p, float) and 0 < value.p < 1:
            always.remove("p")
            self._watch(members, "p")
            self.dropouts.append(value)
        self._namespaces.append(_Namespace(members, skipped | always))
        self._follow(members, sorted(always))


def _has_library_methods(kind: type) -> bool:
    """Their code is not read, so they may use any attribute."""
    bases = set(kind.__mro__) - {object, nn.Module, Task, dict, list}
    return any(is_library(base.__module__) for base in bases)


def _called_by_libraries(kind: type) -> set[str]:
    """Special methods, and those that override a library's, such as a function's `backward`."""
    inherited = {
        name for base in kind.__mro__ if is_library(base.__module__) for name in vars(base)
    }
    inherited -= _OF_ANY_TASK
    names = set()
    for name, value in vars(kind).items():
        is_method = isinstance(value, types.FunctionType | staticmethod | classmethod | property)
        if is_method and (name.startswith("__") or name in inherited):
            names.add(name)
    return names


def _is_filled(cell: types.CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


def _wrapped_in(value: Any) -> list[Any] | None:
    """What a method, a property or the like holds. None for any other object."""
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, types.MethodDescriptorType):
        return [value.__objclass__, value.__name__]
    if type(value).__name__ == "_tuplegetter":  # a field of a named tuple
        return [value.__reduce__()[1][0]]
    return None


def describe_tensor(tensor: Tensor) -> str:
    return f"{tensor.dtype} {tuple(tensor.shape)} {tensor.stride()} {tensor.requires_grad}"
