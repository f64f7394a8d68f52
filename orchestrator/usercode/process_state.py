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
_VARIABLE_PREFIX = "$"


def _umask() -> int:
    mask = os.umask(0o022)  # It can be read only by setting it.
    os.umask(mask)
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


def _read_or_none(get: Callable[[], Any]) -> Any:
    """Read a precision flag. torch refuses an older one once the newer ones contradict it."""
    try:
        return get()
    except RuntimeError:
        return None


_ACCESSORS: dict[str, tuple[Callable[[], Any], Callable[[Any], Any]]] = {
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
        partial(_read_or_none, torch.get_float32_matmul_precision),
        torch.set_float32_matmul_precision,
    ),
    "cudnn tf32": (
        partial(_read_or_none, lambda: backends.cudnn.allow_tf32),
        partial(setattr, backends.cudnn, "allow_tf32"),
    ),
    **{
        f"{name} {place}": (partial(getattr, owner, name), partial(setattr, owner, name))
        for place, (owner, name) in enumerate(_attributes())
    },
}
"""Each setting of the process, with the functions that read it and write it."""


def read_settings() -> Settings:
    variables = {_VARIABLE_PREFIX + name: value for name, value in os.environ.items()}
    return variables | {name: _read_setting(name) for name in _ACCESSORS}


def _read_setting(name: str) -> Any:
    read, _ = _ACCESSORS[name]
    try:
        return read()
    except FileNotFoundError:  # the working directory has been deleted
        return None


def restore_settings(settings: Settings) -> None:
    for name in [name for name in os.environ if _VARIABLE_PREFIX + name not in settings]:
        del os.environ[name]
    for name, value in settings.items():
        if name.startswith(_VARIABLE_PREFIX):
            os.environ[name.removeprefix(_VARIABLE_PREFIX)] = value
        elif value is not None and _read_setting(name) != value:
            _, write = _ACCESSORS[name]
            write(value)
    torch.set_flush_denormal(False)  # This one cannot be read.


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
        owners: list[Any] = [torch, torch.nn, torch.nn.functional, torch.nn.init, torch.nn.utils]
        owners += [torch.optim, np, np.random, random, torch.Tensor]
        for module in (torch.nn, torch.optim):
            owners += [member for member in vars(module).values() if type(member) is type]
        self._originals = [(owner, dict(vars(owner))) for owner in owners]
        self._known = {id(value) for _, members in self._originals for value in members.values()}

    def undo(self) -> None:
        for owner, originals in self._originals:
            if _has_same_values(vars(owner), originals):
                continue
            for name, value in list(vars(owner).items()):
                if (
                    value is originals.get(name)
                    or not callable(value)
                    or self._was_added_by_a_library(value)
                ):
                    continue
                if name in originals:
                    setattr(owner, name, originals[name])
                elif isinstance(owner, type):  # it hides an inherited method
                    delattr(owner, name)

    def _was_added_by_a_library(self, function: Any) -> bool:
        """Whether a library made this function, as torch wraps some of its own on first use."""
        file = getattr(getattr(function, "__code__", None), "co_filename", "")
        return file.startswith(LIBRARY_FOLDERS) and id(function) not in self._known


def _has_same_values(members: Mapping[str, Any], originals: Mapping[str, Any]) -> bool:
    """Whether a namespace still has the very same objects under the same names."""
    is_same = all(map(operator.is_, members.values(), originals.values()))
    return is_same and list(members) == list(originals)


def patches_a_library(users: list[ModuleType]) -> bool:
    """Whether the user's modules have put a function of theirs into a library.

    This looks in the modules and classes that they import, and one level further.
    """
    namespaces = {id(vars(module)) for module in users}
    names = {module.__name__ for module in users}

    def members(owners: Iterable[Any]) -> list[Any]:
        return [value for owner in owners for value in list(vars(owner).values())]

    def library_namespaces(values: list[Any]) -> list[Any]:
        modules = [v for v in values if issubclass(type(v), ModuleType) and v not in users]
        classes = [v for v in values if issubclass(type(v), type) and v.__module__ not in names]
        return modules + classes

    near = members(library_namespaces(members(users)))
    values = near + members(library_namespaces(near))
    return any(type(v) is FunctionType and id(v.__globals__) in namespaces for v in values)


def probe_training_step() -> Any:
    """Run one tiny update, whose result shows changes that cannot be read, such as a hook."""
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
