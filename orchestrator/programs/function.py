"""A function as a trial, on the calling thread. A script is one too, under `train --in-process`."""

import contextlib
import io
import os
import runpy
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from orchestrator import environment, loop_end, trial
from orchestrator.programs import ranks
from orchestrator.programs.child import ProcessFailed
from orchestrator.programs.contract import Supervisor
from orchestrator.programs.listener import GRACE_SECONDS, Listener
from orchestrator.seeding import seed_generators

_after_write: list[Callable[[], None]] = []
"""A library may keep one trial's stream in a log handler, and write to it in the next."""


class _Stream(io.TextIOWrapper):
    """An output stream through which code that only prints is told to stop."""

    def __init__(self, descriptor: int) -> None:
        raw = io.FileIO(descriptor, "w", closefd=False)
        super().__init__(raw, "utf-8", "backslashreplace", write_through=True)

    def write(self, text: str) -> int:
        count = super().write(text)
        if text.endswith("\n"):
            for notify in _after_write:
                notify()
        return count


def call(function: Callable[[], Any], directory: str, listener: Listener) -> None:
    reports, supervisor, thread = listener.reports, listener.supervisor, threading.get_ident()

    def stop_if_due() -> None:
        if threading.get_ident() != thread:
            return
        if listener.program.resumable and listener.program.patterns and not supervisor.rank:
            listener.catch_up()
            if reports.is_pausing and not reports.ending:
                pause_after_print()
        # Several ranks may only leave together, at a report.
        if reports.ending and not listener.stop_sent and supervisor.workers == 1:
            listener.stop_sent = True
            raise trial._Stop(0)

    def pause_after_print() -> None:
        if listener.pause_sent_at is None:
            listener.pause_after_round()
            loop_end.before_next_round(trial._leave)
        elif listener.validations > listener.pause_sent_at:  # The loop is a library's.
            trial._leave()

    def give_up_if_overdue() -> None:
        if listener.ending_since is None or supervisor.needs_restart:
            return
        if supervisor.echoes:  # No other worker could take over, so it is waited for.
            return
        give_up_at = listener.ending_since + GRACE_SECONDS * (2 if listener.stop_sent else 1)
        if time.monotonic() > give_up_at:
            supervisor.needs_restart = True
            listener.workspace.close()
            supervisor.abandon(reports.error or reports.outcome())

    seed_generators(listener.program.seed, accelerators=True)
    returned = None
    failure: BaseException | None = None
    with (
        _captured(stop_if_due) as read,
        listener.listening(read, give_up_if_overdue) as trial_variables,
        environment.variables(**trial_variables),
        environment.variables(PWD=directory),
        contextlib.chdir(directory),
    ):
        trial._known = {trial_variables[trial._ADDRESS]: listener.facts}
        try:
            returned = function()
        except SystemExit as exit_request:
            if exit_request.code:
                failure = exit_request
        except Exception as error:
            failure = error
        finally:
            loop_end.cancel()
    # Ranks that left at different places may have a collective under way.
    if supervisor.workers > 1 and (failure or reports.ending == "interrupted"):
        supervisor.needs_restart = True
    if failure and reports.is_own_failure():
        raise failure
    if returned is not None and reports.ending == "interrupted" and not listener.stop_sent:
        reports.ending = None  # It has come to its end all the same.
    if not reports.ending and (metrics := trial._numbers(returned)):
        listener.returned(metrics)


def script_as_function(words: Sequence[str]) -> Callable[[], None]:
    def run() -> None:
        before = sys.argv, [*sys.path]
        sys.argv = list(words)
        sys.path.insert(0, str(Path(words[0]).resolve().parent))
        try:
            runpy.run_path(words[0], run_name="__main__")
        except SystemExit as end:
            if end.code:
                raise ProcessFailed(f"{Path(words[0]).name} exited with {end.code!r}.") from None
        finally:
            sys.argv, sys.path[:] = before

    return run


@contextlib.contextmanager
def group_of_one() -> Iterator[None]:
    """Provide a process group of one, for `check` and `--in-process`, unless there is one."""
    import torch.distributed as dist

    with contextlib.ExitStack() as stack:
        if not dist.is_initialized():
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            dist.init_process_group("gloo", f"file://{scratch}/store", rank=0, world_size=1)
            stack.callback(_leave_group)
            stack.enter_context(environment.variables(**ranks.rank_variables()))
        yield


@contextlib.contextmanager
def as_under_torchrun(supervisor: Supervisor) -> Iterator[None]:
    """Set torchrun's variables for a script in this process, which makes its own group."""
    with environment.variables(**ranks.torchrun_variables(supervisor)):
        try:
            yield
        finally:
            _leave_group()


def _leave_group() -> None:
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_initialized():
        dist.destroy_process_group()


@contextlib.contextmanager
def _captured(after_write: Callable[[], None]) -> Iterator[Callable[[], bytes]]:
    """Capture output in a file. A full pipe would block code that holds the GIL, and its reader."""
    with tempfile.TemporaryFile("ab+") as file, contextlib.ExitStack() as stack:
        done = 0

        def read() -> bytes:
            nonlocal done
            content = os.pread(file.fileno(), os.fstat(file.fileno()).st_size - done, done)
            done += len(content)
            return content

        sys.stdout.flush()
        sys.stderr.flush()
        for descriptor in (1, 2):
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(file.fileno(), descriptor)
        stack.enter_context(contextlib.redirect_stdout(_Stream(1)))
        stack.enter_context(contextlib.redirect_stderr(_Stream(2)))
        _after_write.append(after_write)
        stack.callback(_after_write.clear)
        yield read
