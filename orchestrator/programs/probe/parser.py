"""What the probe needs of any parser, and when a value counts as having arrived."""

import enum
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from orchestrator.programs.probe.forms import Form

UNSEEN: Any = object()
"""This stands for a value that the probe cannot look at."""
_FALSE_TEXTS = ("", "0", "f", "false", "n", "no", "off")


class Unknown(Exception):
    """The parser has no place for a parameter."""


class Refused(Exception):
    """The parser does not take a value. The text says why."""


class Misread(Refused):
    """The parser takes the words, but gives the script another value."""

    def __init__(self, found: Any) -> None:
        super().__init__(f"it would arrive as {found!r}")
        self.found = found


class Refusal(NamedTuple):
    """A refusal in the probe's answer, where JSON makes a list of it."""

    name: str | None
    """The parameter, or None if the command as a whole was refused."""
    reason: str
    arrives_as_true: bool

    @classmethod
    def of(cls, name: str | None, error: Refused) -> "Refusal":
        return cls(name, str(error), isinstance(error, Misread) and error.found is True)


@dataclass
class Declared:
    """Something that a script lets its user set."""

    name: str
    """The option's key under `params`."""
    flags: list[str]
    default: Any = None
    """The default. It is None also if it is no plain value."""
    type: str = ""
    """The type is int, float, str, bool or list, or empty if it is unknown."""
    choices: list[Any] | None = None
    required: bool = False
    positional: bool = False


@dataclass(frozen=True)
class Choice:
    """How one parameter is given, and what the script is then to find."""

    form: Form
    dest: str
    expected: Any
    verbatim: bool = False
    """Whether the expected value is a text that nothing converts."""


class Parser(Protocol):
    name: str

    def select(self, fixed: Sequence[str], params: Mapping[str, Any]) -> None:
        """Follow the subcommands that these name. It precedes the other calls."""

    def declared(self) -> list[Declared]: ...

    def commands(self) -> list[str]:
        """Return the subcommands among which a choice is still to be made."""

    def takes_whole(self, name: str) -> bool:
        """Return whether a mapping of this name is one argument, and not several dotted ones."""

    def choose(self, name: str, value: Any, style: str) -> Choice:
        """Choose how a parameter is written, or raise `Unknown` or `Refused`."""

    def parse(self, words: list[str]) -> Any:
        """Parse the words. A failure raises whatever the parser raises."""

    def read(self, parsed: Any, dest: str) -> Any: ...


def leaves(
    parser: Parser, params: Mapping[str, Any], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    for key, value in params.items():
        name = f"{prefix}{key}"
        if isinstance(value, dict) and value and not parser.takes_whole(name):
            yield from leaves(parser, value, f"{name}.")
        else:
            yield name, value


def is_same(found: Any, wanted: Any) -> bool:
    """Compare values as YAML would, which has no tuples, paths or enums."""
    if isinstance(found, enum.Enum):
        return wanted in (found.name, found.value)
    if isinstance(found, os.PathLike):
        return isinstance(wanted, str) and Path(found) == Path(wanted)
    if isinstance(wanted, list):
        if not isinstance(found, list | tuple) or len(found) != len(wanted):
            return False
        return all(map(is_same, found, wanted))
    if isinstance(wanted, float) and math.isnan(wanted):
        return isinstance(found, float) and math.isnan(found)
    return is_plain(found) and bool(found == wanted)


def has_arrived(found: Any, wanted: Any) -> bool:
    """Return whether a written value reached the script, which may convert a text as it likes."""
    if found is UNSEEN or wanted is UNSEEN or is_same(found, wanted):
        return True
    if wanted is None or isinstance(wanted, bool):
        return False
    if isinstance(wanted, str):
        return not isinstance(found, bool) or found == (wanted.lower() not in _FALSE_TEXTS)
    if isinstance(found, list | tuple):
        items = wanted if isinstance(wanted, list) else [wanted]
        return len(found) == len(items) and all(map(has_arrived, found, items))
    if isinstance(found, str):  # The script converts it later.
        return True
    if isinstance(found, dict) and isinstance(wanted, dict):
        found = {str(key): item for key, item in found.items()}
        return all(has_arrived(found.get(key, UNSEEN), item) for key, item in wanted.items())
    return not is_plain(found)


def is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    if isinstance(value, dict):
        return all(map(is_plain, [*value, *value.values()]))
    return value is None or type(value) in (str, int, float, bool)


def as_plain(value: Any) -> Any:
    """Return a value as it would be written under `params`, or None if it cannot be."""
    if isinstance(value, enum.Enum):
        return as_plain(value.value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple):
        return [as_plain(item) for item in value]
    return value if is_plain(value) else None


def plain_choices(choices: Iterable[Any] | None) -> list[Any] | None:
    return None if choices is None else [as_plain(choice) for choice in choices]


def type_of(default: Any) -> str:
    name = type(as_plain(default)).__name__
    return name if name in ("int", "float", "str", "bool", "list") else ""
