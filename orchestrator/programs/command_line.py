"""From `run` and `params` to the words of a command. No shell ever sees them."""

import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from orchestrator.config import program, tree
from orchestrator.errors import InputError, suggest
from orchestrator.programs.options import Option, as_declared, declared_as, options_of
from orchestrator.usercode.imports import needed_files

PLACEHOLDER = re.compile(r"\{([^\W\d][\w.-]*)\}")


def with_trial(params: Any, folder: Path, seed: int) -> Any:
    """With `{trial.folder}` and `{trial.seed}` filled in."""
    if type(params) is dict:
        return {name: with_trial(value, folder, seed) for name, value in params.items()}
    if not isinstance(params, str):
        return params
    return seed if params == "{trial.seed}" else params.replace("{trial.folder}", str(folder))


def command_line(run: Any, params: Mapping[str, Any], folder: Path, seed: int) -> list[str]:
    words, flat = program.words_of(run), tree.flatten(params)
    if isinstance(run, str) and program.kind_of(run) == "script":
        options = options_of(needed_files(Path(run)))
        return [run, *_as_options(as_declared(params, options), options)]
    values = {**params, **flat, "trial.folder": str(folder), "trial.seed": seed}

    def filled(found: re.Match[str]) -> str:
        return _as_word(values[found[1]]) if found[1] in values else found[0]

    return [PLACEHOLDER.sub(filled, word) for word in words]


def with_interpreter(words: Sequence[str]) -> list[str]:
    """A run's copy of a script may not be executed, but its first line says what runs it."""
    if not program.is_script(words[0]) or os.access(words[0], os.X_OK):
        return list(words)
    first = Path(words[0]).read_text(errors="replace").partition("\n")[0]
    return [*(shlex.split(first[2:]) if first.startswith("#!") else ()), *words]


def check_placeholders(words: Sequence[str], params: Mapping[str, Any]) -> None:
    flat = tree.flatten(params)
    known = [*params, *flat, "trial.folder", "trial.seed"]
    for word in words:
        # Inside other text, braces may belong to the program's own language.
        alone = re.fullmatch(rf"(?:[\w.-]+=)?{PLACEHOLDER.pattern}", word)
        if alone and alone[1] not in known:
            raise InputError(f"run: `params` has no {alone[1]!r}. {suggest(alone[1], known)}")
    used = {name for word in words for name in PLACEHOLDER.findall(word)}
    unused = [name for name in flat if not {name, name.partition(".")[0]} & used]
    if unused and not _may_read_params(words):
        raise InputError(
            f'params.{unused[0]} would have no effect: `run` has no "{{{unused[0]}}}".'
        )


def _may_read_params(words: Sequence[str]) -> bool:
    scripts = [Path(word) for word in words if program.is_script(word)]
    sources = [file.read_text(errors="replace") for own in scripts for file in needed_files(own)]
    return "-m" in words or any(
        "orchestrator" in text and "params" in text for text in (*sources, *words[1:])
    )


def _as_options(params: Mapping[str, Any], options: Sequence[Option]) -> list[str]:
    """Each in the spelling and the form that the script declares, as far as that can be seen."""
    words: list[str] = []
    for name, value in params.items():
        declared = declared_as(name, options)
        flag, option = declared[0] if declared else (f"--{name}", None)
        if value is None or not flag.startswith("-"):
            continue
        stores = {o.action: own for own, o in declared if o.dest == name.replace("-", "_")}
        if isinstance(value, bool) and "store_false" in stores:
            # The value is what the script is to find, not whether the flag is given.
            words += filter(None, [stores.get("store_true" if value else "store_false")])
        elif isinstance(value, bool):
            words += _as_switch(flag, value, option)
        elif isinstance(value, list) and option and option.several:
            words += [flag, *map(_as_word, value)]
        else:
            word = _as_word(value)
            words += [f"{flag}={word}"] if word.startswith("-") else [flag, word]
    # First, so that an option with several values does not take them.
    positional = [o.name for o in options if o.name == o.flags[0] and o.name in params]
    return [*(_as_word(params[name]) for name in dict.fromkeys(positional)), *words]


def _as_switch(flag: str, value: bool, option: Option | None) -> list[str]:
    if option is None or option.action.startswith("store_") or option.action == "count":
        return [flag] * value
    if option.action == "BooleanOptionalAction":
        return [flag if value else f"--no-{flag[2:]}"]
    # To `type=bool` any text but none is true.
    return [flag, "" if option.type == "bool" and not value else str(value)]


def _as_word(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
