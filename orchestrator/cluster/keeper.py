"""The process that holds a shared Ray and its fork server: `keeper SOCKET DIRECTORY`.

Each connection makes one request, and gets a `LocalRay` for an answer.

- `job` starts Ray if need be. The connection stays open for as long as the job uses it.
- `up` does the same, and has the keeper stay between jobs. `down` undoes that.
- `status` changes nothing.
"""

import contextlib
import json
import os
import select
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from orchestrator.cluster.local_ray import LocalRay
from orchestrator.cluster.private import Head, fork_server, private_ray
from orchestrator.errors import RunError
from orchestrator.forking import client

IDLE_SECONDS = 3600
_POLL_SECONDS = 0.2
_AGENT_PORT = 52365


class Keeper:
    def __init__(self, listener: socket.socket, stack: contextlib.ExitStack) -> None:
        """Ray and the fork server end when `stack` is closed."""
        self._listener, self._stack = listener, stack
        self._environment = dict(os.environ)
        self._server = stack.enter_context(fork_server())
        self._starting = threading.Lock()
        self._head: Head | None = None
        self._traits: dict[str, str] = {}
        self._clients: list[threading.Thread] = []
        self._jobs: list[int] = []
        self._kept = False
        self._slots: int | None = None
        self._last_used = time.monotonic()

    def serve(self) -> None:
        """Serve requests until nobody needs the Ray any more, or it has died."""
        self._accept()  # The process that has started this one is waiting already.
        while True:
            has_client = select.select([self._listener], [], [], _POLL_SECONDS)[0]
            if not self._is_needed():
                return
            if has_client:
                self._accept()

    def _is_needed(self) -> bool:
        if self._head and not self._head.is_running():
            return False
        self._clients = [thread for thread in self._clients if thread.is_alive()]
        is_fresh = time.monotonic() - self._last_used < IDLE_SECONDS
        return bool(self._clients) or (self._kept and is_fresh)

    def _accept(self) -> None:
        connection, _ = self._listener.accept()
        thread = threading.Thread(target=self._serve_client, args=[connection], daemon=True)
        thread.start()
        self._clients.append(thread)

    def _serve_client(self, connection: socket.socket) -> None:
        """Answer one request, and wait until the client closes the connection or dies."""
        with connection, connection.makefile("rb") as lines, contextlib.suppress(ConnectionError):
            line = lines.readline()
            if not line:
                return
            message = json.loads(line)
            with self._counting_job(message):
                connection.sendall(json.dumps(self._answer(message)).encode() + b"\n")
                lines.read()

    @contextlib.contextmanager
    def _counting_job(self, message: dict[str, Any]) -> Iterator[None]:
        if message["request"] != "job":
            yield
            return
        self._jobs.append(message["pid"])
        try:
            yield
        finally:
            self._jobs.remove(message["pid"])
            self._last_used = time.monotonic()

    def _answer(self, message: dict[str, Any]) -> dict[str, Any] | None:
        request = message["request"]
        if request in ("job", "up"):
            try:
                self._start_ray(message["traits"], to_stay=request == "up")
            except RunError as error:
                return {"error": f"{error} Its output is in {self._listener.getsockname()}.log."}
        if request == "up":
            _wait_for_imports(self._server.address)
            self._kept, self._slots = True, message["slots"]
            self._last_used = time.monotonic()
        elif request == "down":
            self._kept, self._slots = False, None
        if not self._head:
            return None
        ray = LocalRay(
            socket_path=self._listener.getsockname(),
            keeper=os.getpid(),
            raylet=self._head.raylet.pid,
            jobs=self._jobs,
            address=self._head.address,
            fork_token=self._server.token,
            kept=self._kept,
            slots=self._slots,
            traits=self._traits,
            environment=self._environment,
        )
        return asdict(ray)

    def _start_ray(self, traits: dict[str, str], to_stay: bool) -> None:
        with self._starting:
            if not self._head:
                self._traits = traits
                with _agent_port_taken() if to_stay else contextlib.nullcontext():
                    self._head = self._stack.enter_context(private_ray())


def _agent_port_taken() -> contextlib.AbstractContextManager[Any]:
    """Hold the port of Ray's agent, which a later `ray start` needs. It then has no web server.

    It tries for three seconds first, and Ray's start waits for that.
    """
    try:
        return socket.create_server(("127.0.0.1", _AGENT_PORT))
    except OSError:
        return contextlib.nullcontext()


def _wait_for_imports(address: str) -> None:
    """The server closes a connection that asks for nothing, but only once it is serving."""
    if connection := client.connect(address):
        with connection:
            connection.shutdown(socket.SHUT_WR)
            connection.recv(1)


def main(descriptor: int, directory: str) -> None:
    if os.fork():  # So it is no child of the first job, and outlives a kill of that with its own.
        os._exit(0)
    os.chdir(directory)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    with contextlib.ExitStack() as stack, socket.socket(fileno=descriptor) as listener:
        listener.set_inheritable(False)
        log = Path(f"{listener.getsockname()}.log")
        try:
            Keeper(listener, stack).serve()
            if log.exists() and not log.stat().st_size:
                log.unlink()
        finally:
            # Before the listener closes, as only then can another keeper take this name.
            Path(listener.getsockname()).unlink(missing_ok=True)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
