"""Choosing the words for a value, from options as argparse and click both have them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from orchestrator.programs.probe.forms import LEFT_OUT, NOTATIONS, Form, Layout
from orchestrator.programs.probe.parser import (
    UNSEEN,
    Choice,
    Declared,
    Misread,
    Refused,
    Unknown,
    as_plain,
    has_arrived,
    is_same,
    type_of,
)

_AFTER_POSITIONALS, _LAST = 1000, 2000
_TEXTS_FOR_BOOLEANS = ("true", "false", "yes", "no")


@dataclass
class Option:
    flags: list[str]
    """A positional argument has none."""
    dest: str
    kind: Literal["value", "switch", "count", "command"] = "value"
    default: Any = None
    constant: Any = None
    """What a switch stores."""
    several: bool = False
    """Whether one flag takes several values."""
    repeats: bool = False
    """Whether each use of the flag adds to a list."""
    keeps_default: bool = False
    """Whether those uses add to the default, and do not replace it."""
    convert: Callable[[str], Any] = str
    opaque: bool = False
    """Whether code of the script's own decides what is stored."""
    type: str = ""
    choices: list[Any] | None = None
    required: bool = False
    comes_first: bool = False
    """Whether the option names a config, which would undo the options before it."""
    comes_last: bool = False
    """Whether the option takes all the words that follow it."""
    level: int = 0
    """The number of subcommands that precede it."""

    @property
    def flag(self) -> str:
        return max(self.flags, key=len, default="")

    def flag_for(self, name: str) -> str | None:
        spelt_alike = [flag for flag in self.flags if _key(flag) == _key(name)]
        if f"--{name}" in spelt_alike:
            return f"--{name}"
        return spelt_alike[0] if spelt_alike else None


def _key(word: str) -> str:
    return word.lstrip("-").replace("-", "_")


class OptionParser:
    """The base of parsers with flags. A subclass's `select` fills in the attributes."""

    def __init__(self) -> None:
        self.options: list[Option] = []
        self.chosen: list[str] = []
        """The subcommands, from the outermost in."""
        self.open_commands: list[str] = []

    def commands(self) -> list[str]:
        return self.open_commands

    def pick_command(
        self, names: Sequence[str], dest: str, fixed: Sequence[str], params: Mapping[str, Any]
    ) -> str | None:
        """Choose the subcommand that a word of `run` or a parameter names, and return it."""
        start = 0
        if self.chosen and self.chosen[-1] in fixed:
            start = fixed.index(self.chosen[-1]) + 1
        command = next((word for word in fixed[start:] if word in names), None)
        if command is None:
            level = len(self.chosen)
            self.options.append(Option([], dest, "command", choices=list(names), level=level))
            command = params.get(dest)
        if command is None or command not in names:
            self.open_commands = list(names)
            return None
        self.chosen.append(command)
        return command

    def declared(self) -> list[Declared]:
        found: dict[str, Declared] = {}
        for option in self.options:
            if option.kind == "command":
                continue
            if option.dest in found:
                found[option.dest].flags += option.flags
                continue
            is_switch = option.kind == "switch"
            is_list = option.several or option.repeats
            found[option.dest] = Declared(
                name=option.dest if is_switch or not option.flags else option.flag.lstrip("-"),
                flags=list(option.flags),
                default=as_plain(option.default),
                type="list" if is_list else option.type or type_of(option.default),
                choices=option.choices,
                required=option.required,
                positional=not option.flags,
            )
        return list(found.values())

    def takes_whole(self, name: str) -> bool:
        return bool(self.named(name))

    def named(self, name: str) -> list[Option]:
        """Return the options that a parameter may set, those of the innermost subcommand first."""
        found = [option for option in self.options if option.flag_for(name)]
        if not found:
            found = [option for option in self.options if option.dest == _key(name)]
        return sorted(found, key=lambda option: -option.level)

    def choose(self, name: str, value: Any, style: str) -> Choice:
        if not (named := self.named(name)):
            raise Unknown
        option = named[0]
        if option.kind == "switch":
            choice = self._choose_for_switch(option, name, value)
        elif option.kind == "count":
            choice = _choose_for_count(option, value)
        else:
            choice = self._choose_for_value(option, name, value, style)
        return replace(choice, form=self.placed(choice.form, option))

    def placed(self, form: Form, option: Option) -> Form:
        """Give a form its order. Positional arguments go first, so that no list takes them."""
        if option.kind == "command" or option.comes_last:
            position = _LAST
        elif option.comes_first:
            position = _AFTER_POSITIONALS - 1
        else:
            position = _AFTER_POSITIONALS if option.flags else self.options.index(option)
        ahead_of = self.chosen[option.level] if option.level < len(self.chosen) else None
        return replace(form, order=(option.level, position), ahead_of=ahead_of)

    def _siblings(self, option: Option) -> list[Option]:
        return [o for o in self.options if (o.dest, o.level) == (option.dest, option.level)]

    def _switch_for(self, option: Option, value: Any) -> Choice | None:
        for other in self._siblings(option):
            if other.kind == "switch" and is_same(other.constant, value):
                return Choice(Form(other.flag, "fixed"), other.dest, value)
        return None

    def _choose_for_switch(self, option: Option, name: str, value: Any) -> Choice:
        default = self._siblings(option)[0].default
        if option.opaque:
            if not isinstance(value, bool):
                raise Refused(f"{option.flag} takes no value, so write true or false")
            return Choice(Form(option.flag if value else "", "fixed"), option.dest, UNSEEN)
        stores_a_boolean = isinstance(option.constant, bool)
        if isinstance(value, bool) and not (stores_a_boolean and option.dest == _key(name)):
            # As with `no_cuda: true`, the parameter says whether the flag holds.
            if value:
                return Choice(Form(option.flag, "fixed"), option.dest, as_plain(option.constant))
            if not stores_a_boolean and not is_same(default, as_plain(option.constant)):
                return Choice(LEFT_OUT, option.dest, UNSEEN)
            value = not option.constant if stores_a_boolean else UNSEEN
        if choice := self._switch_for(option, value):
            return choice
        for other in self._siblings(option):
            if other.kind == "value":
                return self._choose_for_value(other, name, value, "options")
        if is_same(default, value):
            return Choice(LEFT_OUT, option.dest, value)
        if default is None and value is False:
            return Choice(LEFT_OUT, option.dest, None)
        raise Refused(
            f"{option.flag} takes no value and stores {option.constant!r}, and the default is "
            f"{default!r}"
        )

    def _choose_for_value(self, option: Option, name: str, value: Any, style: str) -> Choice:
        flag = option.flag_for(name) or option.flag
        default = self._siblings(option)[0].default
        left_out = Choice(LEFT_OUT, option.dest, value)
        if value is None and default is None and not option.required:
            return left_out
        is_empty_by_default = default in ([], ()) or (option.repeats and default is None)
        if value == [] and is_empty_by_default:
            return replace(left_out, expected=UNSEEN)
        try:
            return _spell_out(option, flag, value, style)
        except Refused as refusal:
            if choice := self._switch_for(option, value):
                return choice
            if is_same(default, value) and not option.required:
                return left_out
            if value is None or isinstance(value, bool):
                raise Refused(
                    f"no text gives {flag or option.dest} the value {value}, and its default is "
                    f"{default!r}"
                ) from None
            raise refusal from None


def _choose_for_count(option: Option, value: Any) -> Choice:
    least = option.default or 0
    if not isinstance(value, int) or value < least:
        raise Refused(f"{option.flag} counts how often it is given, from {least} on")
    form = Form(option.flag, "counted", skipped=least)
    return Choice(form, option.dest, int(value) if value > least else UNSEEN)


def _spell_out(option: Option, flag: str, value: Any, style: str) -> Choice:
    """Choose the form in which the value is spelt out after the flag."""
    layout: Layout = "joined" if style == "equals" and flag.startswith("--") else "apart"
    items, skipped = [value], 0
    if (option.several or option.repeats) and value is not None:
        layout = "repeated" if option.repeats else "spread"
        items = value if isinstance(value, list) else [value]
        if option.keeps_default and option.default:
            skipped = len(option.default)
            if not is_same(option.default, items[:skipped]):
                raise Refused(f"{flag} only adds to its default, {option.default!r}")
        items = items[skipped:]
        if option.several and option.repeats and all(isinstance(item, list) for item in items):
            items = [inner for item in items for inner in item]
    notation, found = _notation(option, items)
    is_text = any(isinstance(each, str) for each in found)
    has_no_text = any(item is None or isinstance(item, bool) for item in items)
    expected = UNSEEN if option.opaque or (is_text and has_no_text) else value
    verbatim = isinstance(expected, str) and found == [value] and layout in ("apart", "joined")
    return Choice(Form(flag, layout, notation, skipped), option.dest, expected, verbatim)


def _notation(option: Option, items: list[Any]) -> tuple[str, list[Any]]:
    """Return the first notation in which the items arrive, and what the option makes of them."""
    usable: list[tuple[str, list[Any]]] = []
    problems: list[Refused] = []
    for notation in _notations_for(items[0] if len(items) == 1 else "", option):
        try:
            found = [option.convert(NOTATIONS[notation](item)) for item in items]
        except (Exception, SystemExit) as error:
            problems.append(Refused(f"{option.flag or option.dest} does not take it: {error}"))
            continue
        if is_same(found, items):
            return notation, found
        if all(_is_usable(option, got, item) for got, item in zip(found, items, strict=True)):
            usable.append((notation, found))
        else:
            problems.append(Misread(found[0] if len(found) == 1 else found))
    if usable:
        return usable[0]
    raise problems[0]


def _notations_for(value: Any, option: Option) -> list[str]:
    if value is None:
        return ["plain", "lower", "json", "empty"]
    if isinstance(value, bool):
        return ["plain", "lower", "int", "yes_no", "empty"]
    if isinstance(value, float) and value.is_integer():
        return ["plain", "int"]
    if isinstance(value, list):
        default = option.default if isinstance(option.default, str) else "["
        if not default.startswith(("[", "(")):
            has_only_spaces = " " in default and "," not in default
            return ["spaces" if has_only_spaces else "commas", "json"]
        return ["json", "commas", "spaces", "python"]
    return ["json", "python"] if isinstance(value, dict) else ["plain"]


def _is_usable(option: Option, found: Any, wanted: Any) -> bool:
    if option.opaque or found is UNSEEN:
        return True
    if isinstance(wanted, bool) and isinstance(found, str):
        # The text "False" is true, unless the script is written to look at the text.
        examples = option.choices or [option.default]
        if any(isinstance(e, str) and e.lower() in _TEXTS_FOR_BOOLEANS for e in examples):
            return any(isinstance(e, str) and _is_spelt_like(found, e) for e in examples)
        return wanted
    if isinstance(wanted, list) and isinstance(found, str):
        return not isinstance(option.default, list | tuple)
    return has_arrived(found, wanted)


def _is_spelt_like(text: str, example: str) -> bool:
    pairs = [("True", "False"), ("true", "false"), ("yes", "no")]
    return any(text in pair and example in pair for pair in pairs)
