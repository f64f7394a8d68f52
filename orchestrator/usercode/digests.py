"""Recognising a function or a class of which a run keeps no copy, such as a notebook's."""

import contextlib
import dis
import functools
import hashlib
import inspect
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from orchestrator.environment import is_installed

_SCALARS = (bool, int, float, complex, str, bytes, type(None))


def digest_of(code: Any) -> str:
    """Hash the bytecode and constants of some code, and of the user's code that it names.

    Comments, docstrings, its place in a file and the values of global variables do not count.
    Installed code counts by its name. Digests of two versions of Python cannot be compared.
    """
    return hashlib.sha256("\n".join(_parts(code, set())).encode(errors="replace")).hexdigest()[:16]


def is_users(code: Any) -> bool:
    """Whether a function, a class or a module is the user's own, and not installed."""
    name = code.__name__ if isinstance(code, ModuleType) else getattr(code, "__module__", None)
    top = (name or "__main__").partition(".")[0]
    if top == "__main__":
        return True
    if top == "orchestrator" or top in sys.stdlib_module_names:
        return False
    return not is_installed(getattr(sys.modules.get(top), "__file__", None) or "")


def _parts(value: Any, seen: set[int]) -> Iterator[str]:
    if isinstance(value, functools.partial):
        for part in (value.func, value.args, *sorted(value.keywords.items())):
            yield from _parts(part, seen)
    elif isinstance(value, _SCALARS):
        yield repr(value)
    elif isinstance(value, tuple):
        for item in value:
            yield from _parts(item, seen)
    elif isinstance(value, frozenset):
        yield from sorted(repr(item) for item in value if isinstance(item, _SCALARS))
    elif isinstance(value, property):
        yield from _parts(value.fget, seen)
    elif inspect.ismethod(value) or isinstance(value, classmethod | staticmethod):
        yield from _parts(value.__func__, seen)
    elif isinstance(value, type | FunctionType):
        yield from _parts_of_definition(value, seen)
    elif callable(value):
        yield from _parts(type(value), seen)


def _parts_of_definition(definition: type | FunctionType, seen: set[int]) -> Iterator[str]:
    yield definition.__name__
    if id(definition) in seen or not is_users(definition):
        return
    seen.add(id(definition))
    if isinstance(definition, type):
        yield from _parts(definition.__bases__, seen)
        for name, member in sorted(vars(definition).items()):
            if isinstance(member, FunctionType) or not name.startswith("__"):
                yield name
                yield from _parts(member, seen)
        return
    code = definition.__code__
    yield from _parts(definition.__defaults__, seen)
    yield from _parts(tuple(sorted((definition.__kwdefaults__ or {}).items())), seen)
    yield from _parts_of_code(code, definition, seen)
    # A variable that the function itself assigns is its state, such as a count of its calls.
    assigned = {i.argval for i in dis.get_instructions(code) if i.opname == "STORE_DEREF"}
    for name, cell in zip(code.co_freevars, definition.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It has no value yet.
            if name not in assigned:
                yield from _parts(cell.cell_contents, seen)


def _parts_of_code(code: CodeType, function: FunctionType, seen: set[int]) -> Iterator[str]:
    module = None
    for instruction in dis.get_instructions(code):
        name, argument = instruction.opname, instruction.argval
        yield name
        if isinstance(argument, CodeType):
            yield from _parts_of_code(argument, function, seen)
        else:
            yield from _parts(argument, seen)
        named = None
        if name == "LOAD_GLOBAL":
            named = function.__globals__.get(argument)
        elif module and name in ("LOAD_ATTR", "LOAD_METHOD"):
            named = vars(module).get(argument)
        module = named if isinstance(named, ModuleType) and is_users(named) else None
        if isinstance(named, type | FunctionType):
            yield from _parts(named, seen)
