"""click and typer, which has a copy of click's classes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from orchestrator.programs.probe.option_parser import Option, OptionParser
from orchestrator.programs.probe.parser import UNSEEN, plain_choices

_TYPES = {"integer": "int", "float": "float", "text": "str", "boolean": "bool"}
_TYPERS_OPTIONS = ("install_completion", "show_completion")


class Click(OptionParser):
    name = "click"

    def __init__(self, command: Any, settings: Mapping[str, Any]) -> None:
        """`settings` are what the script gives to the command's context."""
        super().__init__()
        self._command, self._settings = command, settings
        self._path: list[Any] = []

    def select(self, fixed: Sequence[str], params: Mapping[str, Any]) -> None:
        self.options, self.chosen, self.open_commands, self._path = [], [], [], []
        command = self._command
        while command:
            self._path.append(command)
            context = command.context_class(command, **command.context_settings)
            for parameter in command.params:
                if parameter.expose_value and parameter.name not in _TYPERS_OPTIONS:
                    options = _options_of(parameter, context)
                    self.options += [replace(o, level=len(self.chosen)) for o in options]
            names = command.list_commands(context) if hasattr(command, "list_commands") else []
            name = self.pick_command(names, "command", fixed, params) if names else None
            command = command.get_command(context, name) if name else None
        if self.open_commands and self._path[-1].invoke_without_command:
            self.open_commands = []

    def parse(self, words: list[str]) -> Any:
        """Parse the words level by level, without calling any command's function."""
        values: dict[str, Any] = {}
        context, settings = None, self._settings
        for level, command in enumerate(self._path):
            end = words.index(self.chosen[level]) + 1 if level < len(self.chosen) else len(words)
            context = command.make_context(command.name, words[:end], parent=context, **settings)
            values |= context.params
            words, settings = words[end:], {}
        return values

    def read(self, parsed: Any, dest: str) -> Any:
        return parsed.get(dest, UNSEEN)


def _options_of(parameter: Any, context: Any) -> Iterator[Option]:
    several = parameter.nargs != 1
    repeats = parameter.multiple

    def convert(text: str) -> Any:
        if not hasattr(parameter, "type") or parameter.callback:
            return UNSEEN  # Parsing the whole command will show it.
        if several or repeats or parameter.type.name == "filename":
            return UNSEEN
        return parameter.type.convert(text, parameter, context)

    default = parameter.get_default(context)
    if type(default).__name__ == "Sentinel":  # click's word for none
        default = False if getattr(parameter, "is_bool_flag", False) else None
    described = getattr(parameter, "type", None) or getattr(parameter, "type_descriptor", None)
    annotation = getattr(getattr(described, "annotation", None), "__name__", "")
    option = Option(
        flags=list(parameter.opts) if parameter.param_type_name == "option" else [],
        dest=parameter.name,
        default=default,
        several=several,
        repeats=repeats,
        convert=convert,
        type=annotation if annotation in _TYPES.values() else _type_name(described),
        choices=plain_choices(getattr(described, "choices", None)),
        required=parameter.required,
    )
    if getattr(parameter, "count", False):
        yield replace(option, kind="count", default=0, type="int")
    elif not getattr(parameter, "is_flag", False):
        yield option
    elif parameter.secondary_opts:
        yield replace(option, kind="switch", constant=True)
        yield replace(option, kind="switch", flags=list(parameter.secondary_opts), constant=False)
    else:
        yield replace(option, kind="switch", constant=getattr(parameter, "flag_value", True))


def _type_name(described: Any) -> str:
    return _TYPES.get(getattr(described, "name", "").removesuffix(" range"), "")
