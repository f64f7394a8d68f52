"""A script or a command as a trial, in a process of its own."""

import contextlib
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

from orchestrator.errors import RunError
from orchestrator.programs.contract import Killed, Supervisor
from orchestrator.programs.listener import POLL_SECONDS, Listener

_PLACES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK")
_MOST_READS = 64


class ProcessFailed(Exception):
    """The script or command has ended with an error."""


class ForkServer:
    """A worker's end of `fork_server.py`, which is started when it is first needed."""

    def __init__(self) -> None:
        self._connection: Any = None

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None

    def run(self, words: Sequence[str], script: bool, directory: str, listener: Listener) -> None:
        supervisor, seed = listener.supervisor, listener.program.seed
        with _pipe() as (reading, writing), listener.listening(lambda: _read(reading)) as own:
            environment = _environment(supervisor) | own
            request = {"words": list(words), "script": script, "directory": directory, "seed": seed}
            request |= {"environment": environment, "import_path": sys.path}
            try:
                code = self._wait(self._start(request, writing, supervisor), listener)
            except BaseException:
                self.close()
                raise
        if code and listener.reports.is_own_failure():
            name = Path(words[0]).name
            if code == -signal.SIGKILL:
                raise Killed(f"{name} was killed, perhaps for lack of memory.")
            how = f"exited with code {code}" if code > 0 else f"died of {signal.strsignal(-code)}"
            raise ProcessFailed(f"{name} {how}.")

    def _start(self, request: dict[str, Any], output: int, supervisor: Supervisor) -> int:
        if self._connection is None:
            self._connection, theirs = multiprocessing.Pipe()
            server = Path(__file__).with_name("fork_server.py")
            with theirs:
                subprocess.run(
                    [sys.executable, "-P", "-u", server, str(theirs.fileno())],
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,
                    check=True,
                )
        try:
            self._connection.send(request)
            send_handle(self._connection, output, 0)
            while not self._connection.poll(POLL_SECONDS):
                supervisor.alive()  # It is importing torch.
            return int(self._connection.recv())
        except (EOFError, OSError):
            raise RunError("The process that starts `run` has ended. See the run's log.") from None

    def _wait(self, child: int, listener: Listener) -> int:
        """Code that has not heard of its stop gets SIGTERM at once."""
        signals = [signal.SIGTERM, signal.SIGKILL]
        try:
            while not self._connection.poll(POLL_SECONDS):
                if signals and listener.overdue > listener.told + 2 - len(signals):
                    self._connection.send(int(signals.pop(0)))
            return int(self._connection.recv())
        except (EOFError, OSError):
            with contextlib.suppress(OSError):
                os.killpg(child, signal.SIGKILL)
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
            pieces.append(os.read(descriptor, 2**16))
    return b"".join(pieces)


def _environment(supervisor: Supervisor) -> dict[str, str]:
    """With torchrun's variables only for several workers: many scripts take them for a GPU job."""
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    if not supervisor.distributed:
        return {name: value for name, value in environment.items() if name not in _PLACES}
    if not supervisor.rank:
        with socket.socket() as unused:
            unused.bind(("", 0))
            supervisor.confer(rendezvous=[supervisor.host, unused.getsockname()[1]])
    while "rendezvous" not in supervisor.confer():
        time.sleep(POLL_SECONDS)
    host, port = supervisor.shared["rendezvous"]
    places = {name: os.environ.get(name, "1" if "SIZE" in name else "0") for name in _PLACES}
    places |= {"GROUP_RANK": places["NODE_RANK"], "TORCHELASTIC_RUN_ID": f"trial-{port}"}
    return environment | places | {"MASTER_ADDR": host, "MASTER_PORT": str(port)}
