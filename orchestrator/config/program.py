"""`run`, `params` and `metrics`: code that trains by itself."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, PlainSerializer, PlainValidator

from orchestrator.config.references import describe

LOOP_SECTIONS = ("model", "data", "train", "optimizer", "schedule")
"""The sections whose place `run` takes."""
RUN_KEYS = (
    "run",
    "params",
    "arguments",
    "config_file",
    "metrics",
    "workdir",
    "project",
    "shared",
    "resumable",
)
"""The keys that have an effect only with `run`."""
CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml")
_SCRIPT_SUFFIXES = (".py", ".sh", ".R", ".jl", ".js", ".lua", ".pl", ".rb")


def words_of(run: Any) -> list[str]:
    """Return the command line of a script or a command, or no words for a function."""
    if isinstance(run, list):
        return run
    if not isinstance(run, str):
        return []
    names_a_function = ":" in run and not run.endswith(_SCRIPT_SUFFIXES)
    return [] if names_a_function else [run]


def kind_of(run: Any) -> Literal["function", "script", "command"]:
    words = words_of(run)
    if not words:
        return "function"
    return "script" if words[0].endswith(".py") else "command"


def is_script(word: str) -> bool:
    """Whether a word of a command names a file of the user's code, which a run keeps a copy of."""
    if not (word.startswith("/") and os.path.isfile(word)):  # noqa: PTH113  (it takes any text)
        return False
    if word.endswith(_SCRIPT_SUFFIXES):
        return True
    with Path(word).open("rb") as file:
        return file.read(2) == b"#!" and Path(word).parent.name != "bin"


def _validate_run(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if value is None or callable(value):
        return value
    if isinstance(value, list | tuple) and value:
        for word in value:
            if isinstance(word, dict):
                name = next(iter(word), "")
                raise ValueError(f'YAML reads {{{name}}} as a mapping. Write "{{{name}}}"')
            if not isinstance(word, str | int | float | os.PathLike):
                raise ValueError(f"a command's words are text or numbers, not {word!r}")
        return [str(word).lower() if isinstance(word, bool) else str(word) for word in value]
    if not isinstance(value, str) or not value.strip():
        raise ValueError("should be file.py:function, script.py, or a command as a list of words")
    if " " in value and not value.startswith("/"):
        raise ValueError(f"no shell is involved, so write a list: [{', '.join(value.split())}]")
    return value


def _validate_pattern(text: str) -> str:
    try:
        groups = re.compile(text).groups
    except re.error as error:
        raise ValueError(f"{text!r} is no regular expression: {error}") from None
    if groups != 1:
        raise ValueError(f"{text!r} needs one group for the number, as in 'loss (\\S+)'")
    return text


def _validate_config_file(path: str) -> str:
    if not path.lower().endswith(CONFIG_SUFFIXES):
        raise ValueError(f"{Path(path).name} should end in .yaml, .yml, .json or .toml")
    return path


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _validate_shared_folder(name: str) -> str:
    folder = os.path.normpath(name)
    if folder == ".":
        raise ValueError("to have all trials run in one folder, write `workdir: .`")
    return folder


def _dump_run(value: Any) -> Any:
    return describe(value) if callable(value) else value


Run = Annotated[Any, PlainValidator(_validate_run), PlainSerializer(_dump_run, when_used="json")]
Pattern = Annotated[str, AfterValidator(_validate_pattern)]
Style = Literal["auto", "options", "equals", "hydra"]
ConfigFile = Annotated[str, AfterValidator(_validate_config_file)]
Shared = Annotated[
    list[Annotated[str, AfterValidator(_validate_shared_folder)]], BeforeValidator(_as_list)
]
