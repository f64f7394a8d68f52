"""Checking settings against the signature of the class or function that they go to."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from orchestrator.config.references import describe
from orchestrator.config.space import refuse_range
from orchestrator.errors import InputError, suggest

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
_OFF = ("no", "n", "off", "false")


def parameters_of(factory: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    """Return the parameters, or none for what has no signature, such as a class written in C."""
    try:
        return inspect.signature(factory).parameters
    except ValueError:
        return {}


def check_arguments(
    factory: Callable[..., Any],
    given: Mapping[str, Any],
    section: str,
    *,
    ours: Collection[str] = (),
) -> None:
    """Refuse unknown and missing keywords. `ours` are the parameters that the trainer fills."""
    parameters = parameters_of(factory).values()
    known = {p.name: p for p in parameters if p.kind in _BY_NAME and p.name not in ours}
    name = describe(factory).rpartition(":")[2]
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        for key in given:
            if key not in known:
                raise InputError(
                    f"{section}.{key}: {name} takes no such argument. {suggest(key, known)}"
                )
    for key, parameter in known.items():
        if parameter.default is parameter.empty and key not in given:
            raise InputError(f"{section}.{key}: {name} needs this argument.")
        _check_value(section, key, given.get(key), parameter, name)


def _check_value(
    section: str, key: str, value: Any, parameter: inspect.Parameter, name: str
) -> None:
    """Refuse a value that the parameter would take without an error, but not as it was meant."""
    is_number = parameter.annotation in (int, float, "int", "float")
    if is_number or isinstance(parameter.default, int | float | None):
        refuse_range(f"{section}.{key}", value)
    is_switch = isinstance(parameter.default, bool) or parameter.annotation in (bool, "bool")
    if is_switch and isinstance(value, str) and value.lower() in _OFF:
        raise InputError(
            f"{section}.{key}: {value!r} is text, which Python takes for true. Write false."
        )
    if parameter.annotation in (int, "int") and isinstance(value, float) and value % 1:
        raise InputError(
            f"{section}.{key}: {name} takes a whole number, not {value}. "
            "In a sweep, use randint or choice."
        )
