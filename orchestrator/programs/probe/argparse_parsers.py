"""argparse and what builds on it: HfArgumentParser, and LightningCLI's jsonargparse.

argparse has no public way to list a parser's arguments, so this reads `_actions`.
"""

import argparse
import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from orchestrator.programs.probe.forms import Form, Layout
from orchestrator.programs.probe.option_parser import Option, OptionParser
from orchestrator.programs.probe.parser import (
    UNSEEN,
    Choice,
    Refused,
    Unknown,
    plain_choices,
)


class Argparse(OptionParser):
    name = "argparse"

    def __init__(
        self,
        parser: argparse.ArgumentParser,
        added: Sequence[str],
        dropped: int,
        takes_all: bool = True,
    ) -> None:
        """The script puts the words `added` first, and keeps the first `dropped` for itself.

        With `takes_all`, a word that is left over is an error.
        """
        super().__init__()
        self._parser, self._added, self._dropped = parser, added, dropped
        self._takes_all = takes_all

    def select(self, fixed: Sequence[str], params: Mapping[str, Any]) -> None:
        self.options, self.chosen, self.open_commands = [], [], []
        parser: argparse.ArgumentParser | None = self._parser
        while parser:
            level, inner = len(self.chosen), None
            for action in parser._actions:
                if isinstance(action, argparse._SubParsersAction):
                    names = list(action.choices)
                    if command := self.pick_command(names, action.dest, fixed, params):
                        inner = action.choices[command]
                elif not isinstance(action, argparse._HelpAction | argparse._VersionAction):
                    self.options += [replace(o, level=level) for o in self._options_of(action)]
            parser = inner

    def _options_of(self, action: argparse.Action) -> Iterator[Option]:
        def convert(text: str) -> Any:
            if isinstance(action.type, argparse.FileType):
                return text
            return action.type(text) if callable(action.type) else text

        default = None if action.default is argparse.SUPPRESS else action.default
        kind = type(action).__name__
        option = Option(
            flags=list(action.option_strings),
            dest=action.dest,
            default=default,
            convert=convert,
            opaque=type(action).__module__ != "argparse",
            type=action.type.__name__ if action.type in (int, float, str, bool) else "",
            choices=plain_choices(action.choices),
            required=action.required and action.nargs not in ("*", argparse.REMAINDER),
            comes_last=action.nargs == argparse.REMAINDER,
        )
        if kind == "BooleanOptionalAction" or (kind == "ActionYesNo" and action.nargs == 0):
            switch = replace(option, kind="switch", type="bool", opaque=False)
            off = [flag for flag in option.flags if f"--{flag[len('--no-') :]}" in option.flags]
            on = [flag for flag in option.flags if flag not in off]
            yield replace(switch, flags=on, constant=True)
            yield replace(switch, flags=off, constant=False)
        elif kind == "_CountAction":
            yield replace(option, kind="count", type="int")
        elif action.nargs == 0:
            opaque = option.opaque or kind == "_AppendConstAction"
            yield replace(option, kind="switch", constant=action.const, opaque=opaque)
        else:
            adds = isinstance(action, argparse._AppendAction)
            several = action.nargs not in (None, "?")
            repeats = adds and not (kind == "_ExtendAction" and several)
            yield replace(option, several=several, repeats=repeats, keeps_default=adds)
            if action.nargs == "?" and action.option_strings and action.const is not None:
                yield replace(option, kind="switch", constant=action.const)

    def parse(self, words: list[str]) -> Any:
        # Some actions change the default itself.
        defaults = [
            (a, copy.copy(a.default)) for a in self._parser._actions if isinstance(a.default, list)
        ]
        try:
            parsed, rest = self._parser.parse_known_args([*self._added, *words[self._dropped :]])
        finally:
            for action, default in defaults:
                action.default = default
        if rest and self._takes_all:
            raise Refused(f"unrecognized arguments: {' '.join(rest)}")
        return parsed

    def read(self, parsed: Any, dest: str) -> Any:
        return getattr(parsed, dest, UNSEEN)


class Jsonargparse(Argparse):
    """A parser whose options read YAML, and that declares a class's only once it is named."""

    name = "jsonargparse"

    def _options_of(self, action: argparse.Action) -> Iterator[Option]:
        is_help = action.dest.endswith(".help") or action.dest == argparse.SUPPRESS
        if not is_help and action.dest not in ("print_config", "print_shtab"):
            for option in super()._options_of(action):
                # `--sizes+` adds to a list, and `--model:discard` forgets earlier arguments.
                flags = [flag for flag in option.flags if not {"+", ":"} & set(flag)]
                is_config = type(action).__name__ == "ActionConfigFile"
                yield replace(option, flags=flags, comes_first=is_config)

    def takes_whole(self, name: str) -> bool:
        is_group = any(option.dest.startswith(f"{name}.") for option in self.options)
        return not is_group and self._parent_option(name) is None and bool(self.named(name))

    def _parent_option(self, name: str) -> Option | None:
        """Return the option for a class or a mapping, below which a dotted name lies."""
        dests = [option.dest for option in self.options]
        for option in self.options:
            below = f"{option.dest}."
            if name.startswith(below) and not any(dest.startswith(below) for dest in dests):
                return option
        return None

    def choose(self, name: str, value: Any, style: str) -> Choice:
        named = self.named(name)
        option = named[0] if named else self._parent_option(name)
        if option is None:
            raise Unknown
        if option.kind != "value":
            return super().choose(name, value, style)
        flag = option.flag if named else f"--{name}"
        layout: Layout = "joined" if style == "equals" else "apart"
        if option.several and named:
            layout = "spread"
        form = self.placed(Form(flag, layout, "json"), option)
        dest = ".".join([*self.chosen[: option.level], option.dest if named else name])
        return Choice(form, dest, UNSEEN if option.comes_first else value)

    def parse(self, words: list[str]) -> Any:
        return self._parser.parse_args([*self._added, *words[self._dropped :]])

    def read(self, parsed: Any, dest: str) -> Any:
        for step in dest.split("."):
            held = parsed if isinstance(parsed, dict) else getattr(parsed, "__dict__", {})
            if step not in held and "init_args" in held:
                held = vars(held["init_args"])
            parsed = held.get(step, UNSEEN)
        return parsed
