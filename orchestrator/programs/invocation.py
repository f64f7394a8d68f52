"""One trial's command and config file: making them, and keeping a record of them."""

import contextlib
import shlex
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from orchestrator.config import lossless, tree
from orchestrator.config.experiment import Experiment
from orchestrator.programs import config_file
from orchestrator.programs.command_line import (
    ARGS,
    case_of,
    placeholders_in,
    template_of,
    with_trial,
    without,
)
from orchestrator.programs.probe.forms import arranged
from orchestrator.programs.spelling import Question, Spelling, settle
from orchestrator.redact import masked, without_secrets
from orchestrator.usercode.project_files import as_original

COMMAND = "command.txt"
CONFIG_STEM = "trial-config"
_LINKED_LEVELS = 3
"""How many folders upwards a config can name files."""
_MOST_CONFIG_LINES = 60


@dataclass(frozen=True)
class Arguments:
    """How `params` reach a script or a command."""

    style: str = "auto"
    config_file: str | None = None
    spelling: Spelling | None = None
    """How the script takes each parameter, or None if no job has asked its parser."""

    @classmethod
    def of(cls, experiment: Experiment) -> Self:
        return cls(experiment.arguments, experiment.config_file, experiment._spelling)


@dataclass(frozen=True)
class Invocation:
    words: list[str]
    shown: str
    """The command and the config, without secrets, for the log and for a failure."""


@contextlib.contextmanager
def invocation(
    run: Any,
    params: Mapping[str, Any],
    arguments: Arguments,
    *,
    directory: str,
    files: Path,
    seed: int,
    record: Path | None,
) -> Iterator[Invocation]:
    """Build a trial's command and config, and keep a copy of both in the folder `record`.

    `files` is the folder that the code knows as `trial.folder`.
    """
    params = with_trial(lossless.plain(params, str), files, seed)
    with contextlib.ExitStack() as stack:
        config, shown_config = None, ""
        if arguments.config_file:
            original = Path(arguments.config_file)
            text = config_text(run, params, original)
            kept_text = config_file.without_its_secrets(text, original)
            kept = None
            if record:
                kept = record / f"{CONFIG_STEM}{original.suffix.lower()}"
                kept.write_text(kept_text, encoding="utf-8")
            if kept and kept_text == text and not config_file.names_its_neighbours(original):
                config = kept
            else:
                config = stack.enter_context(among_its_neighbours(original, text))
            shown_config = _shown_config(kept_text, kept)
        case = case_of(run, params, files, seed, config)
        spelling = arguments.spelling
        if spelling is None:
            spelling = settle(Question([case], arguments.style, directory, [directory]))
        words = arranged(case.before, spelling.placed(case.params), case.after)
        command = without_secrets(shlex.join(masked([as_original(word) for word in words])))
        if record:
            (record / COMMAND).write_text(f"{command}\n", "utf-8", "backslashreplace")
        yield Invocation(words, f"Command: {command}\n{shown_config}")


def config_params(
    run: Any, params: Mapping[str, Any], content: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the `params` for the config: all but those that it lacks and the command takes."""
    template = template_of(run)
    lacking = set(config_file.lacking_keys(content, params))
    if ARGS in template:
        return without(params, lacking)
    used = placeholders_in(template)
    return without(params, {name for name in lacking if {name, tree.split(name)[0]} & used})


def config_text(run: Any, params: Mapping[str, Any], original: Path) -> str:
    in_config = config_params(run, params, config_file.read_config(original))
    return config_file.merged_text(original, in_config)


@contextlib.contextmanager
def among_its_neighbours(original: Path, text: str) -> Iterator[Path]:
    """Write a temporary config, from which relative paths lead where the original's do."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        folders = original.parents[:_LINKED_LEVELS]
        copy = Path(scratch, original.relative_to(folders[-1]))
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(text, encoding="utf-8")
        for folder, mirror in zip(folders, copy.parents, strict=False):
            with contextlib.suppress(PermissionError):
                for entry in folder.iterdir():
                    with contextlib.suppress(FileExistsError):
                        (mirror / entry.name).symlink_to(entry)
        yield copy


def _shown_config(text: str, kept: Path | None) -> str:
    lines = text.splitlines()
    shown = "".join(f"  | {line}\n" for line in lines[:_MOST_CONFIG_LINES])
    if len(lines) > _MOST_CONFIG_LINES:
        shown += f"  | and {len(lines) - _MOST_CONFIG_LINES} more lines\n"
    return f"Config: {kept or ''}\n{shown}"
