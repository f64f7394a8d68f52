"""Running a script with `--help` as far as its parser, which then answers our questions.

A trace function sees the call that begins the parsing, so the script is not changed in any way.
The process ends there, or at the first sign that the script trains without having parsed.
"""

import argparse
import contextlib
import json
import os
import runpy
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from orchestrator.programs.probe.answers import Answer, described, tried
from orchestrator.programs.probe.argparse_parsers import Argparse, Jsonargparse
from orchestrator.programs.probe.click_parser import Click
from orchestrator.programs.probe.forms import conventional_form
from orchestrator.programs.probe.globals_parser import Globals
from orchestrator.programs.probe.hydra_parser import Hydra
from orchestrator.programs.probe.parser import Parser

_TRAINING = {"backward", "fit", "partial_fit", "train", "report"}
_TRAINERS = {"torch", "sklearn", "keras", "xgboost", "lightgbm", "transformers", "orchestrator"}
_TRAINERS |= {"lightning", "pytorch_lightning"}
_PARSING = {"parse_known_args", "parse_known_intermixed_args", "parse_args", "main"}
_PARSING |= {"app_help", "from_cli"}
_WATCHED = frozenset(_TRAINING | _PARSING)
_PREPARING = {"importlib", "argparse", "jsonargparse", "hydra", "click", "typer"}
"""The time that is spent in these does not count as the script's own."""
_SAMPLE_SECONDS = 0.1
_SECONDS_BETWEEN_PARSERS = 4.0
# The audit events that change a file, by which of their arguments names it.
_CHANGES_ITS_FIRST = {"os.remove", "os.rmdir", "os.mkdir", "os.truncate", "shutil.rmtree"}
_TAKES_A_DESCRIPTOR = {"os.remove", "os.rmdir"}
_CHANGES_ITS_SECOND = {"os.symlink", "os.link"}


class Probe:
    def __init__(self, request: dict[str, Any], answer_file: Path) -> None:
        self._request, self._answer_file = request, answer_file
        self._answer: Answer = {"parser": None}
        self._stages = 0
        self._answering = False
        self._deadline_seconds = request["seconds"]

    def run(self) -> NoReturn:
        script, module = self._request["script"], self._request["module"]
        sys.argv = _Argv([script or module, *self._request["fixed"], "--help"], self)
        sys.path.insert(0, str(Path(script).resolve().parent if script else Path.cwd()))
        os.environ.update(self._request["environment"])
        threading.Thread(target=self._watch, daemon=True).start()
        sys.addaudithook(self._audit)
        sys.settrace(self._trace)
        try:
            if script:
                runpy.run_path(script, run_name="__main__")
            else:
                runpy.run_module(module, run_name="__main__")
        except SystemExit:
            pass
        except BaseException as error:
            self._end(f"it fails with {traceback.format_exception_only(error)[-1].strip()}")
        self._end(None)

    def _end(self, problem: str | None) -> NoReturn:
        """Write the answer and exit at once, so that no `finally` or exit handler runs."""
        if not self._stages:
            self._answer["problem"] = problem
        self._answer_file.write_text(json.dumps(self._answer | {"stages": self._stages}))
        os._exit(0)

    def _trace(self, frame: FrameType, event: str, argument: Any) -> None:
        function = frame.f_code.co_name
        if function not in _WATCHED:
            return
        library, local = _library_of(frame), frame.f_locals
        if function in _TRAINING:
            is_mode = function == "train" and library == "torch"
            if library in _TRAINERS and not is_mode and _is_called_by_the_script(frame):
                self._end("it trains before it parses its arguments")
        elif library == "hydra" and function == "app_help":
            self._ask(Hydra(local["self"], local["config_name"], local["args_parser"]))
        elif library == "omegaconf" and function == "from_cli" and not self._stages:
            self._answer = {"parser": "omegaconf"}
            self._end(None)
        elif library in ("click", "typer") and function == "main" and "args" in local:
            if hasattr(local.get("self"), "make_context") and _are_ours(local["args"]):
                self._ask(Click(local["self"], local.get("extra", {})))
        elif library == "jsonargparse" and function == "parse_args" and "args" in local:
            if _are_ours(local["args"]):
                self._ask(Jsonargparse(local["self"], *_difference(local["args"])))
        elif library == "argparse" and function.startswith("parse_known"):
            self._on_argparse(frame)

    def _on_argparse(self, frame: FrameType) -> None:
        parser: argparse.ArgumentParser = frame.f_locals["self"]
        words = frame.f_locals["args"]
        callers = list(_callers(frame))
        outside = next(caller for caller in callers if _library_of(caller) != "argparse")
        is_inner = any(caller.f_code.co_name == "_parse_known_args" for caller in callers)
        if _library_of(outside) == "hydra" or is_inner:
            return
        if not _are_ours(words):
            self._answer["parses_other_words"] = True
            return
        strict = any(_leaves_nothing_over(caller, parser) for caller in callers)
        takes_all = strict and not self._stages
        self._ask(Argparse(parser, *_difference(words), takes_all), strict, parser.add_help)
        if words is not None:
            with contextlib.suppress(TypeError):
                words[:] = sys.argv[1:]

    def on_reading_argv(self, frame: FrameType) -> None:
        """Recognise code that turns `--name=value` into globals, as nanoGPT's does."""
        code = frame.f_code
        if self._answering or self._stages or "globals" not in code.co_names:
            return
        is_executed = code.co_name == "<module>" and code.co_filename != sys.argv[0]
        if "=" in code.co_consts and ("literal_eval" in code.co_names or is_executed):
            in_the_script = is_executed and frame.f_globals.get("__name__") == "__main__"
            self._ask(Globals(frame.f_globals, code if in_the_script else None))

    def _ask(self, parser: Parser, strict: bool = True, has_help: bool = True) -> None:
        """Ask a parser, and end the process unless a later parser may know more."""
        sys.settrace(None)
        self._answering = True
        self._stages += 1
        if self._request["cases"]:
            goes_on = self._try_cases(parser, strict)
        else:
            self._answer = described(parser, self._request["fixed"])
            goes_on = not has_help
        if strict or not goes_on:
            self._end(None)
        self._answering = False
        self._deadline_seconds = min(self._request["seconds"], _SECONDS_BETWEEN_PARSERS)
        sys.settrace(self._trace)

    def _try_cases(self, parser: Parser, strict: bool) -> bool:
        """Try all cases, and make the first the script's arguments. Return if a name is unknown."""
        answers = [tried(parser, case, self._request["style"]) for case in self._request["cases"]]
        for answer, earlier in zip(answers, self._answer.get("cases", ()), strict=False):
            _merge_earlier_answer(answer, earlier)
        self._answer = {"parser": parser.name, "cases": answers, "strict": strict}
        sys.argv[1:] = answers[0].get("words", self._request["fixed"])
        for name, value in answers[0]["unknown"]:
            sys.argv += conventional_form(name, value, "options").words(value)
        return any(answer["unknown"] for answer in answers)

    def _watch(self) -> None:
        """End the process once the script has worked for too long, or the parent has gone."""
        spent = 0.0
        while spent < self._deadline_seconds:
            time.sleep(_SAMPLE_SECONDS)
            frame = sys._current_frames()[threading.main_thread().ident or 0]
            libraries = {_library_of(caller) for caller in _callers(frame)}
            if not self._answering and not libraries & _PREPARING:
                spent += _SAMPLE_SECONDS
            if os.getppid() != self._request["parent"]:
                break
        self._end(f"it runs for {self._deadline_seconds:g} s without parsing its arguments")

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        """End the script at its first change to the user's files."""
        for path in _changed_paths(event, arguments):
            if isinstance(path, int) or (event == "os.mkdir" and os.path.isdir(path)):  # noqa: PTH112
                continue
            real = Path(os.fsdecode(path)).resolve()
            if self._is_guarded(real):
                self._answer["writes"] = True
                self._end(f"it writes {real} before it has parsed its arguments")

    def _is_guarded(self, path: Path) -> bool:
        """Go by the innermost folder, since a project may lie in an open one, or around it."""
        folders = [*self._request["open"], *self._request["guarded"]]
        around = [folder for folder in folders if path.is_relative_to(folder)]
        return max(around, key=len, default=None) in self._request["guarded"]


def _changed_paths(event: str, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the paths or descriptors that an audit event is about to change."""
    if event in _TAKES_A_DESCRIPTOR and arguments[-1] not in (None, -1):
        return ()  # This is a part of `rmtree`, whose folder has been looked at.
    if event == "open":
        is_for_writing = arguments[2] & (os.O_WRONLY | os.O_RDWR)
        return arguments[:1] if is_for_writing else ()
    if event in _CHANGES_ITS_FIRST:
        return arguments[:1]
    if event in _CHANGES_ITS_SECOND:
        return arguments[1:2]
    return arguments[:2] if event == "os.rename" else ()


class _Argv(list[str]):
    """A `sys.argv` that tells the probe when code slices it to read the arguments by hand."""

    def __init__(self, words: list[str], probe: Probe) -> None:
        super().__init__(words)
        self._probe = probe

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            self._probe.on_reading_argv(sys._getframe(1))
        return super().__getitem__(index)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (list(self),)


def _library_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _is_called_by_the_script(frame: FrameType) -> bool:
    """Return whether the caller is no training library, which may call these on import."""
    return frame.f_back is not None and _library_of(frame.f_back) not in _TRAINERS


def _are_ours(words: Any) -> bool:
    """Return whether the words are our arguments, and not the script's own, such as `[]`."""
    return words is None or any(word in list(sys.argv)[1:] for word in words)


def _difference(words: list[str] | None) -> tuple[list[str], int]:
    """Return the words that the script has prepended to its arguments, and how many it dropped."""
    given = list(sys.argv)[1:]
    words = given if words is None else list(words)
    if len(words) > len(given) and words[len(words) - len(given) :] == given:
        return words[: len(words) - len(given)], 0
    if words == given[len(given) - len(words) :] and "--help" in words:
        return [], len(given) - len(words)
    return [], 0


def _leaves_nothing_over(frame: FrameType, parser: object) -> bool:
    if frame.f_locals.get("self") is not parser:
        return False
    if frame.f_code.co_name == "parse_args_into_dataclasses":
        return not frame.f_locals["return_remaining_strings"]
    return frame.f_code.co_name in ("parse_args", "parse_intermixed_args")


def _merge_earlier_answer(answer: Answer, earlier: Answer) -> None:
    """Count what an earlier parser has accepted as known, though a later one lacks it."""
    unknown = {name for name, _ in answer["unknown"]}
    taken = [form for form in earlier["forms"] if form[0] in unknown]
    answer["forms"] += taken
    taken_names = {name for name, _, _ in taken}
    answer["unknown"] = [pair for pair in answer["unknown"] if pair[0] not in taken_names]
    answer["known"] += earlier["known"]
    is_refused_as_a_whole = "refusal" in answer and answer["refusal"].name is None
    if taken and is_refused_as_a_whole:  # It has been asked without those.
        del answer["refusal"]


def main(folder: str) -> NoReturn:
    request = json.loads(Path(folder, "request.json").read_text())
    Probe(request, Path(folder, "answer.json").resolve()).run()
