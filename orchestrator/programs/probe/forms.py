"""The forms in which a parameter can be written on a command line."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, Literal

Layout = Literal["fixed", "apart", "joined", "spread", "repeated", "counted"]


@dataclass(frozen=True)
class Form:
    """How a value is written. For the flag `--x` and `[1, 2]` (2 if counted) the layouts are:

    fixed: `--x`, whatever the value. apart: `--x [1,2]`. joined: `--x=[1,2]`. spread: `--x 1 2`.
    repeated: `--x 1 --x 2`. counted: `--x --x`.
    """

    flag: str
    """The flag is empty for a positional argument, and for an option that is left out."""
    layout: Layout
    notation: str = "plain"
    """The notation is a key of `NOTATIONS`."""
    skipped: int = 0
    """The items or the count that the option's default holds already."""
    order: tuple[int, int] = (0, 0)
    """Parameters are sorted by this: how deep their subcommand lies, and their place in it."""
    ahead_of: str | None = None
    """The subcommand in `run` that the words have to precede."""

    def words(self, value: Any) -> list[str]:
        write = NOTATIONS[self.notation]
        flag = [self.flag] if self.flag else []
        if self.layout == "fixed":
            return flag
        if self.layout == "counted":
            return flag * (int(value) - self.skipped)
        if self.layout in ("apart", "joined"):
            return self._with_one(write(value))
        items = value[self.skipped :] if isinstance(value, list) else [value]
        if self.layout == "spread":
            if len(items) == 1 and write(items[0]).startswith("-"):
                return self._with_one(write(items[0]))
            return [*flag, *map(write, items)]
        words = []
        for item in items:
            if isinstance(item, list) and self.notation == "plain":
                words += [*flag, *map(write, item)]
            else:
                words += self._with_one(write(item))
        return words

    def _with_one(self, text: str) -> list[str]:
        if not self.flag:
            return [text]
        looks_like_an_option = text.startswith("-") and self.flag.startswith("--")
        if self.layout == "joined" or looks_like_an_option:
            return [f"{self.flag}={text}"]
        return [self.flag, text]


LEFT_OUT = Form("", "fixed")
"""The form of a value that is given by writing nothing."""


def _plain(value: Any) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value)
    if isinstance(value, float) and -math.inf < value < 0:
        # To argparse -1e-05 is an option, and -0.00001 a number.
        digits = format(Decimal(repr(value)), "f")
        return digits if "." in digits else f"{digits}.0"
    return str(value)


def _json(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)


def _python(value: Any) -> str:
    """Write a value so that `ast.literal_eval` reads it after a split at the equals sign."""
    if isinstance(value, float) and math.isinf(value):
        return repr(value).replace("inf", "1e999")
    return repr(value).replace("=", r"\x3d")


def _hydra(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_hydra, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_hydra(item)}" for key, item in value.items()) + "}"
    if isinstance(value, float):
        return repr(value)
    if not isinstance(value, str):
        return json.dumps(value)
    is_word = re.fullmatch(r"[A-Za-z_/][\w./-]*", value, re.ASCII)
    if is_word and value.lower() not in ("true", "false", "null", "inf", "nan"):
        return value
    # A backslash is doubled only where it precedes a quote, the closing one included.
    escaped = re.sub(r"(\\+)(?='|\Z)", r"\1\1", value).replace("'", r"\'")
    return f"'{escaped}'"


NOTATIONS: dict[str, Callable[[Any], str]] = {
    "plain": _plain,
    "json": _json,
    "python": _python,
    "hydra": _hydra,
    "lower": lambda value: str(value).lower(),
    "empty": lambda value: "",
    "yes_no": lambda value: "yes" if value else "no",
    "int": lambda value: str(int(value)),
    "float": lambda value: repr(float(value)),
    "commas": lambda value: ",".join(map(_plain, value)),
    "spaces": lambda value: " ".join(map(_plain, value)),
    "tuple": lambda value: _python(tuple(value)),
}

Placed = tuple[Form, Any]
"""A value with its form."""


def arranged(before: list[str], params: list[Placed], after: list[str]) -> list[str]:
    """Put the parameters' words between the words `before` and `after`."""
    words = list(before)
    for form, value in sorted(params, key=lambda placed: placed[0].order):
        index = words.index(form.ahead_of) if form.ahead_of in before else len(words)
        words[index:index] = form.words(value)
    return [*words, *after]


def conventional_form(name: str, value: Any, style: str) -> Form:
    """Return the usual form of a parameter, for a program whose parser is not known."""
    if style == "hydra":
        return Form(name, "joined", "hydra")
    if style == "equals":
        return Form(f"--{name}", "joined", "python" if isinstance(value, list | dict) else "plain")
    if style == "auto" and (value is None or isinstance(value, bool)):
        return Form(f"--{name}" if value else "", "fixed")
    return Form(f"--{name}", "apart")
