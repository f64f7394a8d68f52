"""What code can change in its process, and so pass on to the code that runs there next."""

import contextlib
import gc
import logging
import operator
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import backends

from orchestrator.environment import LIBRARY_FOLDERS

Settings = dict[str, Any]
_VARIABLE = "$"


def _umask() -> int:
    os.umask(mask := os.umask(0o022))
    return mask


def _determinism() -> tuple[bool, bool]:
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled(), only_warns


def _attributes() -> Iterator[tuple[Any, str]]:
    yield from ((sys, name) for name in ("stdout", "stderr", "stdin", "argv"))
    yield from ((backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic"))
    yield from ((backends.mkldnn, name) for name in ("enabled", "deterministic"))
    yield backends.cuda.matmul, "allow_fp16_reduced_precision_reduction"
    yield backends.cuda.matmul, "allow_bf16_reduced_precision_reduction"
    # The wider first, since each of these sets the ones below it.
    cudnn: Any = backends.cudnn
    mkldnn = backends.mkldnn
    for owner in (backends, cudnn, mkldnn, backends.cuda.matmul, cudnn.conv, cudnn.rnn):
        yield owner, "fp32_precision"
    yield from ((getattr(mkldnn, name), "fp32_precision") for name in ("matmul", "conv", "rnn"))


def _readable(get: Callable[[], Any]) -> Any:
    """torch refuses to read its older precision flags once the newer ones contradict them."""
    try:
        return get()
    except RuntimeError:
        return None


_ACCESS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
    "directory": (os.getcwd, os.chdir),
    "umask": (_umask, os.umask),
    "recursion limit": (sys.getrecursionlimit, sys.setrecursionlimit),
    "gc": (gc.isenabled, lambda on: gc.enable() if on else gc.disable()),
    "logging": (lambda: logging.root.manager.disable, logging.disable),
    "numpy errors": (np.geterr, lambda how: np.seterr(**how)),
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "device": (
        torch.get_default_device,
        lambda device: torch.set_default_device(None if device.type == "cpu" else device),
    ),
    "gradients": (torch.is_grad_enabled, torch.set_grad_enabled),
    "anomalies": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "determinism": (
        _determinism,
        lambda how: torch.use_deterministic_algorithms(how[0], warn_only=how[1]),
    ),
    "fast attention": (backends.mha.get_fastpath_enabled, backends.mha.set_fastpath_enabled),
    **{
        f"{kernel} attention": (
            getattr(backends.cuda, f"{kernel}_sdp_enabled"),
            getattr(backends.cuda, f"enable_{kernel}_sdp"),
        )
        for kernel in ("flash", "mem_efficient", "math", "cudnn")
    },
    "matmul": (
        partial(_readable, torch.get_float32_matmul_precision),
        torch.set_float32_matmul_precision,
    ),
    "cudnn tf32": (
        partial(_readable, lambda: backends.cudnn.allow_tf32),
        partial(setattr, backends.cudnn, "allow_tf32"),
    ),
    **{
        f"{name} {place}": (partial(getattr, owner, name), partial(setattr, owner, name))
        for place, (owner, name) in enumerate(_attributes())
    },
}


def read_settings() -> Settings:
    variables = {_VARIABLE + name: value for name, value in os.environ.items()}
    return variables | {name: _now(name) for name in _ACCESS}


def _now(name: str) -> Any:
    try:
        return _ACCESS[name][0]()
    except FileNotFoundError:  # the working directory has been deleted
        return None


def restore_settings(settings: Settings) -> None:
    for name in [name for name in os.environ if _VARIABLE + name not in settings]:
        del os.environ[name]
    for name, value in settings.items():
        if name.startswith(_VARIABLE):
            os.environ[name.removeprefix(_VARIABLE)] = value
        elif value is not None and _now(name) != value:
            _ACCESS[name][1](value)
    torch.set_flush_denormal(False)  # which cannot be read


@contextlib.contextmanager
def keeping_settings() -> Iterator[None]:
    before = read_settings()
    try:
        yield
    finally:
        restore_settings(before)


class Patches:
    """Puts back the functions and classes of torch and NumPy that users' code has replaced."""

    def __init__(self) -> None:
        modules = (torch, torch.nn, torch.nn.functional, torch.nn.init, torch.nn.utils, torch.optim)
        classes = [c for m in (torch.nn, torch.optim) for c in vars(m).values() if type(c) is type]
        owners = (*modules, np, np.random, random, torch.Tensor, *classes)
        self._originals = [(owner, dict(vars(owner))) for owner in owners]
        self._known = {id(value) for _, own in self._originals for value in own.values()}

    def undo(self) -> None:
        for owner, originals in self._originals:
            if _has_same_values(vars(owner), originals):
                continue
            for name, value in list(vars(owner).items()):
                if (
                    value is originals.get(name)
                    or not callable(value)
                    or self._is_a_librarys(value)
                ):
                    continue
                if name in originals:
                    setattr(owner, name, originals[name])
                elif isinstance(owner, type):  # it hides an inherited method
                    delattr(owner, name)

    def _is_a_librarys(self, function: Any) -> bool:
        """torch wraps some of its own functions when they are first needed, and only once."""
        file = getattr(getattr(function, "__code__", None), "co_filename", "")
        return file.startswith(LIBRARY_FOLDERS) and id(function) not in self._known


def _has_same_values(members: Mapping[str, Any], originals: Mapping[str, Any]) -> bool:
    """The very same objects under the same names. Nearly every namespace passes, and quickly."""
    is_same = all(map(operator.is_, members.values(), originals.values()))
    return is_same and list(members) == list(originals)


def patches_a_library(users: list[ModuleType]) -> bool:
    """Whether a function of theirs is in a module or class that they import, or in one of its."""
    namespaces = {id(vars(module)) for module in users}
    names = {module.__name__ for module in users}

    def members(owners: Iterable[Any]) -> list[Any]:
        return [value for owner in owners for value in list(vars(owner).values())]

    def of_libraries(values: list[Any]) -> list[Any]:
        modules = [v for v in values if issubclass(type(v), ModuleType) and v not in users]
        classes = [v for v in values if issubclass(type(v), type) and v.__module__ not in names]
        return modules + classes

    near = members(of_libraries(members(users)))
    values = near + members(of_libraries(near))
    return any(type(v) is FunctionType and id(v.__globals__) in namespaces for v in values)


def sample_of_arithmetic() -> Any:
    """Differs under what cannot be read or undone, such as a hook on every module."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        layers = torch.nn.Linear(4, 4), torch.nn.ReLU(), torch.nn.Dropout(), torch.nn.Linear(4, 1)
        model = torch.nn.Sequential(*layers)
        try:
            model(torch.randn(8, 4)).sum().backward()
            torch.optim.SGD(model.parameters(), lr=1).step()
            return [parameter.tolist() for parameter in model.parameters()]
        except Exception:
            return None
