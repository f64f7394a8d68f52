"""What a function's bytecode mentions, and whose code it is: a library's, ours or the user's."""

import dis
import functools
import hashlib
import inspect
import sys
import types
from typing import Any, NamedTuple

# Their code keeps no state of its own, so it is not read.
_LIBRARIES = (
    *("torch", "numpy", "builtins", "math", "operator", "_operator", "functools", "_functools"),
    *("itertools", "collections", "dataclasses", "typing", "contextlib", "abc", "copy"),
    *("orchestrator.training", "orchestrator.task", "orchestrator.errors"),
)


class Code(NamedTuple):
    digest: str
    names: frozenset[str]
    """Attributes, and strings that may name one."""
    globals: frozenset[str]
    imports: frozenset[str]
    assigns_a_global: bool


@functools.lru_cache(maxsize=4096)
def read_code(code: types.CodeType) -> Code:
    """Includes the functions and comprehensions that are defined inside."""
    inner = [read_code(value) for value in code.co_consts if isinstance(value, types.CodeType)]
    constants = [value for value in code.co_consts if not isinstance(value, types.CodeType)]
    instructions = list(dis.get_instructions(code))

    def arguments_of(*operations: str) -> frozenset[str]:
        return frozenset(step.argval for step in instructions if step.opname in operations)

    texts = [describe_constant(value) for value in constants]
    parts = [code.co_code, code.co_exceptiontable, code.co_names, code.co_varnames, texts]
    parts += [each.digest for each in inner]
    names = frozenset(code.co_names) | {value for value in constants if isinstance(value, str)}
    return Code(
        hashlib.sha256(repr(parts).encode()).hexdigest(),
        names.union(*(each.names for each in inner)),
        arguments_of("LOAD_GLOBAL", "LOAD_NAME").union(*(each.globals for each in inner)),
        arguments_of("IMPORT_NAME").union(*(each.imports for each in inner)),
        bool(arguments_of("STORE_GLOBAL")) or any(each.assigns_a_global for each in inner),
    )


def describe_constant(constant: Any) -> str:
    """The order of a set differs from process to process."""
    if isinstance(constant, frozenset):
        return repr(sorted(map(repr, constant)))
    return repr(constant)


@functools.cache
def is_library(module: str | None) -> bool:
    if module == "orchestrator":
        return True
    dotted = f"{module}."
    is_listed = any(dotted.startswith(f"{name}.") for name in _LIBRARIES)
    return is_listed and not dotted.startswith("numpy.random.")


def is_replacement(value: Any) -> bool:
    """Whether a member of one of torch's modules or classes was put there by another program."""
    if type(value) is functools.partial:
        return True
    return type(value) is types.FunctionType and is_foreign(value.__globals__.get("__name__"))


@functools.cache
def is_known_to_library(kind: type, name: str) -> bool:
    """Whether a library may call a method of this name on its class, which is not read."""
    if name.startswith("__") or any(hasattr(base, name) for base in kind.__mro__[1:]):
        return True
    try:
        return name in inspect.getsource(sys.modules[kind.__module__])
    except (OSError, TypeError):  # It has no source.
        return True


@functools.cache
def is_foreign(module: str | None) -> bool:
    package = str(module).partition(".")[0]
    is_pythons = package in sys.stdlib_module_names or package == "typing_extensions"
    return not (is_pythons or is_library(module))


def is_shipped(module: str | None) -> bool:
    """Whether a module, given by its name, is part of the models that come with the package."""
    return f"{module}.".startswith("orchestrator.models.")
