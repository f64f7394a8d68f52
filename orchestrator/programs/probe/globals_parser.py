"""nanoGPT's way: `--name=value` replaces a global of the script, read as a Python literal."""

import ast
import sys
from collections.abc import Mapping, Sequence
from types import CodeType
from typing import Any

from orchestrator.programs.probe.forms import NOTATIONS, Form
from orchestrator.programs.probe.parser import (
    UNSEEN,
    Choice,
    Declared,
    Refused,
    Unknown,
    as_plain,
    is_plain,
    is_same,
    type_of,
)


class Globals:
    name = "globals"

    def __init__(self, defaults: Mapping[str, Any], configurator: CodeType | None) -> None:
        """`configurator` is the code that reads the words, if it can be run by itself."""
        self._defaults, self._configurator = dict(defaults), configurator
        self._values = self._defaults

    def select(self, fixed: Sequence[str], params: Mapping[str, Any]) -> None:
        """Apply the fixed words, of which one may name a file that sets other defaults."""
        self._values = self.parse(list(fixed))

    def declared(self) -> list[Declared]:
        configurator_names = self._configurator.co_names if self._configurator else ()
        return [
            Declared(name, [], as_plain(value), type_of(value))
            for name, value in self._values.items()
            if is_plain(value)
            and not name.startswith("_")
            and name not in ("config_keys", *configurator_names)
        ]

    def commands(self) -> list[str]:
        return []

    def takes_whole(self, name: str) -> bool:
        return name in self._values

    def choose(self, name: str, value: Any, style: str) -> Choice:
        if style not in ("auto", "equals"):
            raise Refused(f"it takes --name=value, so write `arguments: equals`, not {style}")
        if name not in self._values:
            raise Unknown
        default = self._values[name]
        notations = ["python"]
        if isinstance(value, str) and "=" not in value:
            notations.insert(0, "plain")
        elif isinstance(value, list):
            notations.append("tuple")
        elif type(value) is int or (type(value) is float and value.is_integer()):
            notations += ["float", "int"]
        for notation in notations:
            found = _literal(NOTATIONS[notation](value))
            if is_same(found, value) and type(found) is type(default):
                return Choice(Form(f"--{name}", "joined", notation), name, value)
        form = Form(f"--{name}", "joined", "python")
        if self._configurator:
            try:
                self.parse(form.words(value))
            except AssertionError:
                raise Refused(f"it must be of the type of its default, {default!r}") from None
        return Choice(form, name, value)

    def parse(self, words: list[str]) -> Any:
        values = dict(self._defaults)
        if self._configurator:
            sys.argv[1:] = words
            exec(self._configurator, values)
        else:
            for word in words:
                name, equals, text = word.partition("=")
                if equals:
                    values[name.removeprefix("--")] = _literal(text)
        return values

    def read(self, parsed: Any, dest: str) -> Any:
        return parsed.get(dest, UNSEEN)


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return text
