"""Asking a script's own parser, in a process that ends before the script trains."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from orchestrator.config.experiment import Experiment
from orchestrator.programs.placement import place_for_a_look
from orchestrator.programs.probe.parser import Declared
from orchestrator.usercode.imports import needed_files

OWN_SECONDS = 8.0
"""How long a script may work before it parses, not counting its imports."""
SECONDS_BEFORE_A_SURE_PARSER = 60.0
"""The limit for a script that itself calls `parse_args`, perhaps after loading its data."""
MOST_SECONDS = 180.0

_START = (
    "import sys; sys.path[0] = sys.argv[1]; from orchestrator.programs.probe.main import main; "
    "del sys.path[0]; main(sys.argv[2])"
)
_LAUNCHERS = ("torchrun", "accelerate", "deepspeed")
_ONLY_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
_ONLY_RANK |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
_SIGN_OF_A_PARSER = re.compile(
    r"(?<![sS])[pP]ars|click|typer|hydra|omegaconf|cli\b|CLI|globals\(|exec\(|(args|opts|options)\("
    r"|import\b.*\b(main|args|opts?|options|flags|cfg)\b|\.main\("
)
_PARSES_ITS_ARGUMENTS = re.compile(r"^[^#\n]*\.parse_(known_)?args\(\)", re.MULTILINE)


@dataclass(frozen=True)
class Target:
    """The Python code that gets the arguments of a command."""

    interpreter: str
    script: str | None
    module: str | None
    start: int
    """The index among the command's words at which the script's arguments begin."""
    is_launched: bool = False
    """Whether torchrun or the like starts it."""

    @property
    def name(self) -> str:
        return Path(self.script).name if self.script else str(self.module)

    def sources(self) -> list[str]:
        files = needed_files(Path(self.script)) if self.script else []
        return [file.read_text(errors="replace") for file in files]

    def seconds_to_parse(self) -> float:
        source = Path(self.script).read_text(errors="replace") if self.script else ""
        return SECONDS_BEFORE_A_SURE_PARSER if _PARSES_ITS_ARGUMENTS.search(source) else OWN_SECONDS


@dataclass(frozen=True)
class Description:
    parser: str | None = None
    """The parser is argparse, click, jsonargparse, hydra, omegaconf, or globals (nanoGPT's way)."""
    options: list[Declared] = field(default_factory=list)
    commands: list[str] = field(default_factory=list)
    """The subcommands of which one has yet to be chosen."""
    problem: str | None = None


def target_of(words: Sequence[str]) -> Target | None:
    first = Path(words[0]).name
    if first.endswith(".py"):
        return Target(sys.executable, words[0], None, 1)
    is_python = bool(re.fullmatch(r"python[\d.]*", first))
    if not is_python and first not in _LAUNCHERS:
        return None
    interpreter = words[0] if is_python else sys.executable
    for index, word in enumerate(words):
        if word.endswith(".py") and Path(word).is_file():
            return Target(interpreter, word, None, index + 1, not is_python)
        if word == "-m" and words[index + 1 :] and not words[index + 1].startswith("torch."):
            return Target(interpreter, None, words[index + 1], index + 2, not is_python)
    return None


def describe_script(words: Sequence[str], directory: str) -> Description:
    """Find what a script takes after these words, which are its path and any subcommand."""
    if (target := target_of(words)) is None:
        return Description()
    answer = ask(target, words[target.start :], directory, [directory])
    options = [Declared(**option) for option in answer.get("options", ())]
    return Description(answer["parser"], options, answer.get("commands", []), answer.get("problem"))


def ask(
    target: Target,
    fixed: Sequence[str],
    directory: str,
    guarded: Sequence[str],
    cases: Sequence[Mapping[str, Any]] = (),
    style: str = "auto",
    distributed: bool = False,
) -> dict[str, Any]:
    """Return the answer of `probe.main`. The script may change nothing in the folders `guarded`.

    One that is `distributed` may set up its process group before it parses.
    """
    if target.script and not any(map(_SIGN_OF_A_PARSER.search, target.sources())):
        return {"parser": None}
    request = {
        "fixed": list(fixed),
        "cases": cases,
        "style": style,
        "guarded": [os.path.realpath(folder) for folder in guarded],
        "environment": _ONLY_RANK if distributed or target.is_launched else {},
        "seconds": target.seconds_to_parse(),
        "parent": os.getpid(),
    }
    answer = _answer(request, target, directory)
    if answer.get("writes") and directory in guarded:
        # A script that opens its log before it parses is asked again, in a copy of that folder.
        settings = {"run": target.script or [target.interpreter], "project": directory}
        placed = place_for_a_look(Experiment.model_validate(settings))
        script = placed.experiment.run if target.script else None
        return _answer(request, replace(target, script=script), placed.directory)
    return answer


def _answer(request: Mapping[str, Any], target: Target, directory: str) -> dict[str, Any]:
    """Run the probe once. The script may write to `directory`, unless that is guarded."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        caches = os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")
        paths = {
            "script": target.script,
            "module": target.module,
            "open": [os.path.realpath(folder) for folder in (scratch, caches, directory)],
        }
        Path(scratch, "request.json").write_text(json.dumps({**request, **paths}))
        problem = _run(target.interpreter, scratch, directory)
        try:
            answer: dict[str, Any] = json.loads(Path(scratch, "answer.json").read_text())
        except (OSError, ValueError):
            return {"parser": None, "problem": problem}
    return answer


def _run(interpreter: str, scratch: str, directory: str) -> str:
    """Run the probe, end all that it started, and return what to say if it left no answer."""
    package_folder = str(Path(__file__).parents[2])
    environment = os.environ | {"TMPDIR": scratch, "WANDB_MODE": "disabled"}
    environment.pop("PYTHONSAFEPATH", None)
    try:
        process = subprocess.Popen(
            [interpreter, "-B", "-c", _START, package_folder, scratch],
            cwd=directory,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    except OSError as error:
        return f"{interpreter} cannot be run: {error.strerror}"
    try:
        return f"it ends with the code {process.wait(MOST_SECONDS)}"
    except subprocess.TimeoutExpired:
        return f"it has not come to its parser in {MOST_SECONDS:g} s"
    finally:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
