"""A script or a command as a trial, in a process of its own."""

import contextlib
import os
import select
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from orchestrator.errors import RunError
from orchestrator.forking.client import Fork
from orchestrator.programs import ranks
from orchestrator.programs.contract import Killed
from orchestrator.programs.listener import GRACE_SECONDS, POLL_SECONDS, Listener
from orchestrator.programs.pausing import RunningCode

_SCRIPT_IMPORTS = ("threadpoolctl", "torch._dynamo")  # The first optimizer would import that.
_MOST_READS = 64
_READ_BYTES = 2**16


class ProcessFailed(Exception):
    """The script or command has ended with an error."""


def run_child(words: Sequence[str], script: bool, directory: str, listener: Listener) -> None:
    supervisor = listener.supervisor
    umask = os.umask(0o022)  # The only way to read it is to set it.
    os.umask(umask)
    with (
        _pipe() as (reading, writing),
        listener.listening(lambda: _read(reading), pipe=reading) as trial_variables,
    ):
        environment = _environment(listener, directory) | trial_variables
        request = {
            "kind": "trial" if script else "command",
            "words": list(words),
            "directory": directory,
            "environment": environment,
            "umask": umask,
            "seed": listener.program.seed,
            "own_path": listener.program.placement.import_path,
            "import_path": [*sys.path, *listener.program.placement.late_path],
            "imports": _SCRIPT_IMPORTS if script else (),
        }
        with supervisor.forker.connect(environment) as connection, Path(os.devnull).open() as empty:
            try:
                fork = Fork(connection, request, (empty.fileno(), writing, writing))
                while not _has_answer(fork):
                    supervisor.alive()  # The server is importing torch.
                pid = fork.receive()
            except (EOFError, OSError):
                raise RunError("The process that starts `run` has ended.") from None
            listener.code = RunningCode(pid)
            code = _wait(fork, pid, listener)
    if code and listener.reports.is_own_failure():
        name = Path(words[0]).name
        if code == -signal.SIGKILL:
            raise Killed(f"{name} was killed, perhaps for lack of memory.")
        how = f"exited with code {code}" if code > 0 else f"died of {signal.strsignal(-code)}"
        raise ProcessFailed(f"{name} {how}.")


def _has_answer(fork: Fork) -> bool:
    return bool(select.select([fork.connection], [], [], POLL_SECONDS)[0])


def _wait(fork: Fork, pid: int, listener: Listener) -> int:
    """Return the exit code, after any SIGTERM and SIGKILL. Code told to stop gets time first."""
    sent: int | None = None
    while not _has_answer(fork):
        if listener.ending_since is None:
            continue
        terminate_at = listener.ending_since + (GRACE_SECONDS if listener.stop_sent else 0)
        kill_at = terminate_at + GRACE_SECONDS
        with contextlib.suppress(OSError):  # It has ended meanwhile.
            if sent is None and time.monotonic() > terminate_at:
                sent = signal.SIGTERM
                fork.send_signal(sent)
            elif sent == signal.SIGTERM and time.monotonic() > kill_at:
                sent = signal.SIGKILL
                fork.send_signal(sent)
    try:
        return fork.receive()
    except (EOFError, OSError):
        with contextlib.suppress(OSError):
            os.killpg(pid, signal.SIGKILL)
        raise Killed("The process that had started `run` was killed.") from None


@contextlib.contextmanager
def _pipe() -> Iterator[tuple[int, int]]:
    reading, writing = os.pipe()
    os.set_blocking(reading, False)
    try:
        yield reading, writing
    finally:
        os.close(reading)
        os.close(writing)


def _read(descriptor: int) -> bytes:
    pieces = []
    with contextlib.suppress(BlockingIOError):
        for _ in range(_MOST_READS):
            pieces.append(os.read(descriptor, _READ_BYTES))
    return b"".join(pieces)


def _environment(listener: Listener, directory: str) -> dict[str, str]:
    """Return the child's variables. A lone worker gets none of torchrun's, which suggest a GPU."""
    environment = os.environ | {"PYTHONUNBUFFERED": "1", "PWD": directory}
    if import_path := listener.program.placement.import_path:
        environment["PYTHONPATH"] = os.pathsep.join(
            filter(None, [*import_path, os.getenv("PYTHONPATH")])
        )
    if listener.supervisor.distributed:
        return environment | ranks.torchrun_variables(listener.supervisor)
    return {name: value for name, value in environment.items() if name not in ranks.RANK_VARIABLES}
