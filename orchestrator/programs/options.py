"""The options that a script declares with argparse, read without running it."""

import ast
import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.config import tree


@dataclass(frozen=True)
class Option:
    flags: tuple[str, ...]
    """The longest first. A positional argument has just its name."""
    action: str
    type: str
    default: Any
    """None unless it is written out."""
    required: bool
    several: bool
    dest: str
    """Its name among the parsed arguments."""

    @property
    def name(self) -> str:
        return self.flags[0].lstrip("-")


def declared_as(name: str, options: Sequence[Option]) -> list[tuple[str, Option]]:
    """The options that a parameter sets, each with the flag to give."""
    wanted = name.replace("-", "_")
    by_flag = [
        (f, o) for o in options for f in o.flags if f.lstrip("-").replace("-", "_") == wanted
    ]
    return by_flag + [(o.flags[0], o) for o in options if o.dest == wanted]


def as_declared(params: Mapping[str, Any], options: Sequence[Option]) -> dict[str, Any]:
    """A mapping stays whole if the script has an option for it, and else gives dotted names."""
    flat: dict[str, Any] = {}
    for name, value in params.items():
        flat |= {name: value} if declared_as(name, options) else tree.flatten({name: value})
    return flat


def calls_in(files: Iterable[Path]) -> Iterator[tuple[str, ast.Call]]:
    """Each call, with the last part of its function's name."""
    for file in files:
        with contextlib.suppress(SyntaxError, ValueError):  # Running it will say what is wrong.
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.Call):
                    yield ast.unparse(node.func).rpartition(".")[2], node


def literal(node: ast.expr | None) -> Any:
    try:
        return node and ast.literal_eval(node)
    except (ValueError, TypeError):
        return None


def options_of(files: Iterable[Path]) -> list[Option]:
    found = []
    for name, call in calls_in(files):
        flags = [literal(argument) for argument in call.args] if name == "add_argument" else []
        if flags and all(isinstance(flag, str) for flag in flags):
            given = {keyword.arg: keyword.value for keyword in call.keywords}
            action, kind = (
                ast.unparse(given[key]).strip("'").rpartition(".")[2] if key in given else ""
                for key in ("action", "type")
            )
            positional = not flags[0].startswith("-") and "nargs" not in given
            required = positional or literal(given.get("required")) is True
            several = "nargs" in given and literal(given["nargs"]) != "?"
            flags.sort(key=len, reverse=True)
            default = literal(given.get("default"))
            dest = str(literal(given.get("dest")) or flags[0].lstrip("-").replace("-", "_"))
            found.append(Option(tuple(flags), action, kind, default, required, several, dest))
    return found
