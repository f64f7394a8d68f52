"""Building the words of a command from `run` and `params`. No shell ever sees them."""

import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from orchestrator.config import program, tree
from orchestrator.errors import InputError, suggest
from orchestrator.programs.spelling import Case
from orchestrator.usercode.imports import needed_files

PLACEHOLDER = re.compile(r"\{([^\W\d][\w.-]*)\}")
ARGS, CONFIG = "{trial.args}", "{trial.config}"


def with_trial(params: Any, folder: Path, seed: int) -> Any:
    """Return `params` with `{trial.folder}` and `{trial.seed}` filled in."""
    if type(params) is dict:
        return {name: with_trial(value, folder, seed) for name, value in params.items()}
    if not isinstance(params, str):
        return params
    return seed if params == "{trial.seed}" else params.replace("{trial.folder}", str(folder))


def template_of(run: Any) -> list[str]:
    """Return the words of `run` with their placeholders. A lone script is given all `params`."""
    if isinstance(run, str) and program.kind_of(run) == "script":
        return [run, ARGS]
    return program.words_of(run)


def case_of(
    run: Any, params: Mapping[str, Any], folder: Path, seed: int, config: Path | None
) -> Case:
    """Return the words with their placeholders filled in, and the `params` for `{trial.args}`."""
    template = template_of(run)
    values = {**params, **tree.flatten(params), "trial.folder": str(folder), "trial.seed": seed}
    if config:
        values["trial.config"] = str(config)

    def filled(found: re.Match[str]) -> str:
        return _as_word(values[found[1]]) if found[1] in values else found[0]

    words = [PLACEHOLDER.sub(filled, word) for word in template]
    if isinstance(run, str):
        words[0] = run
    if ARGS not in template:
        return Case(words, {}, [])
    index = template.index(ARGS)
    return Case(words[:index], without(params, placeholders_in(template)), words[index + 1 :])


def placeholders_in(words: Sequence[str]) -> set[str]:
    return {name for word in words for name in PLACEHOLDER.findall(word)}


def without(params: Mapping[str, Any], names: set[str], prefix: str = "") -> dict[str, Any]:
    """Return `params` without the keys that have these dotted names."""
    kept = {}
    for key, value in params.items():
        name = f"{prefix}{key}"
        if name in names:
            continue
        if not (isinstance(value, dict) and value):
            kept[key] = value
        elif inner := without(value, names, f"{name}."):
            kept[key] = inner
    return kept


def with_interpreter(words: Sequence[str]) -> list[str]:
    """Prepend the interpreter from a script's first line, if its copy may not be executed."""
    if not program.is_script(words[0]) or os.access(words[0], os.X_OK):
        return list(words)
    first = Path(words[0]).read_text(errors="replace").partition("\n")[0]
    return [*(shlex.split(first[2:]) if first.startswith("#!") else ()), *words]


def check_placeholders(words: Sequence[str], params: Mapping[str, Any]) -> None:
    flat = tree.flatten(params)
    known = [*params, *flat, "trial.folder", "trial.seed", "trial.args", "trial.config"]
    for word in words:
        # Inside other text, braces may belong to the program's own language.
        alone = re.fullmatch(rf"(?:[\w.-]+=)?{PLACEHOLDER.pattern}", word)
        if alone and alone[1] not in known:
            raise InputError(f"run: `params` has no {alone[1]!r}. {suggest(alone[1], known)}")
        if ARGS in word and word != ARGS:
            raise InputError(
                f'run: "{ARGS}" stands for several words, so it must be one by itself.'
            )
    if words.count(ARGS) > 1 or words[0] == ARGS:
        raise InputError(f'run: "{ARGS}" belongs once in the list, after the program.')
    used = placeholders_in(words)
    if used & {"trial.args", "trial.config"}:
        return
    unused = [name for name in flat if not {name, name.partition(".")[0]} & used]
    if unused and not _may_read_params(words):
        raise InputError(
            f'params.{unused[0]} would have no effect: `run` has neither "{{{unused[0]}}}" nor '
            f'"{ARGS}".'
        )


def _may_read_params(words: Sequence[str]) -> bool:
    scripts = [Path(word) for word in words if program.is_script(word)]
    sources = [
        file.read_text(errors="replace") for script in scripts for file in needed_files(script)
    ]
    return "-m" in words or any(
        "orchestrator" in text and "params" in text for text in (*sources, *words[1:])
    )


def _as_word(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value)
