"""Both ends of `--detach`: the command that waits, and the job that lets it go.

The command runs itself again, in a session of its own. That process checks the job and starts it,
as it would on a terminal. Once nothing can refuse the job, it sends its folder through a pipe.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from typing import IO

from orchestrator.storage import Folder

_PIPE_VARIABLE = "ORCHESTRATOR_DETACHED"

_pipe: int | None = None
"""A detached process holds this pipe for as long as the command waits."""
_has_let_go = False


@dataclass(frozen=True)
class Detached:
    run: Folder | None
    """The job's folder, or None if the job has ended already."""
    exit_code: int
    out: str
    err: str
    """What the job's process has printed so far."""


def start(arguments: list[str]) -> Detached:
    """Run the command line in the background. Returns when its job is under way, or has ended."""
    reading, writing = os.pipe()
    # Files, since whoever reads this command's output would wait for all that hold its pipes.
    with (
        os.fdopen(reading, "rb") as pipe,
        tempfile.TemporaryFile("a+b") as out,
        tempfile.TemporaryFile("a+b") as err,
    ):
        with os.fdopen(writing, "wb"):
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "orchestrator", *arguments],
                env=os.environ | {_PIPE_VARIABLE: str(writing)},
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                pass_fds=[writing],
                start_new_session=True,
            )
        try:
            location = pipe.read()
        except KeyboardInterrupt:
            process.send_signal(signal.SIGINT)
            location = b""
        if location:
            return Detached(Folder(os.fsdecode(location)), 0, _text(out), _text(err))
        code = process.wait()
        return Detached(None, code if code >= 0 else 128 - code, _text(out), _text(err))


def is_the_background_process() -> bool:
    """Call this once, before any other process is started, so that none of those takes it over."""
    global _pipe
    descriptor = os.environ.pop(_PIPE_VARIABLE, None)
    if descriptor is None:
        return False
    _pipe = int(descriptor)
    os.set_inheritable(_pipe, False)
    os.register_at_fork(after_in_child=_close_pipe)
    return True


def let_go(run: Folder) -> None:
    """Tell a command that waits, if there is one, that its job is under way."""
    global _has_let_go
    if _pipe is not None:
        with contextlib.suppress(BrokenPipeError):  # Its terminal was closed meanwhile.
            os.write(_pipe, os.fsencode(run.location))
        _close_pipe()
        _has_let_go = True


def has_let_go() -> bool:
    """Return whether the command has returned, so that nobody sees what this process prints."""
    return _has_let_go


def _close_pipe() -> None:
    global _pipe
    if _pipe is not None:
        os.close(_pipe)
        _pipe = None


def _text(file: IO[bytes]) -> str:
    return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0).decode(errors="replace")
