"""What can be found wrong with `run` and `params` before anything runs."""

import ast
import contextlib
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.config import lossless
from orchestrator.config.program import is_script, kind_of, words_of
from orchestrator.config.space import refuse_range
from orchestrator.errors import InputError, suggest
from orchestrator.programs.command_line import PLACEHOLDER, check_placeholders
from orchestrator.programs.options import as_declared, calls_in, declared_as, options_of
from orchestrator.programs.running import directory_for
from orchestrator.training.arguments import check_arguments
from orchestrator.usercode.imports import needed_files
from orchestrator.usercode.resolving import resolve


def check_program(run: Any, params: Mapping[str, Any], workdir: str | None) -> None:
    for name, value in params.items():
        refuse_range(f"params.{name}", value)
    if kind_of(run) == "function":
        with contextlib.chdir(directory_for(run, workdir)):
            check_arguments(resolve(run, "run"), params, "params")
        return
    for name in (name for name, value in params.items() if not lossless.is_plain(value)):
        raise InputError(f"params.{name} is a Python object, which only a function can be given.")
    first, *_ = words = words_of(run)
    if kind_of(run) == "script":
        _check_script(Path(first))
    elif not (PLACEHOLDER.search(first) or is_script(first) or shutil.which(first)):
        raise InputError(f"run: there is no program {first}, or it may not be executed.")
    if kind_of(run) == "script" and isinstance(run, str):
        _check_options(Path(first), params)
    else:
        check_placeholders(words, params)


def _check_script(script: Path) -> None:
    if not script.is_file():
        nearby = [path.name for path in script.parent.glob("*.py")]
        raise InputError(f"run: there is no file {script}. {suggest(script.name, nearby)}")
    try:
        ast.parse(script.read_bytes())
    except SyntaxError as error:
        raise InputError(f"run: {script}, line {error.lineno}: {error.msg}.") from None


def _check_options(script: Path, params: Mapping[str, Any]) -> None:
    """Only where the script's own parser is sure to be all that takes its arguments."""
    calls = list(calls_in(needed_files(script)))
    names = [name for name, _ in calls]
    options = options_of(needed_files(script))
    handed_on = any(
        ast.unparse(argument).endswith("parser") for _, call in calls for argument in call.args
    )
    is_plain = names.count("ArgumentParser") == 1 and names.count("add_argument") == len(options)
    if not is_plain or handed_on or "parse_args" not in names or "parse_known_args" in names:
        return
    if any(keyword.arg == "parents" for _, call in calls for keyword in call.keywords):
        return
    known = [flag.lstrip("-") for option in options for flag in option.flags]
    for name in as_declared(params, options):
        if not declared_as(name, options):
            raise InputError(
                f"params.{name}: {script.name} has no --{name}. {suggest(name, known)}"
            )
