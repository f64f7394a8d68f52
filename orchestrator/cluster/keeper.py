"""The process behind `orchestrator up`: a private Ray and its fork server, which stay."""

import contextlib
import os
import signal
import socket
import sys
import time
from typing import Any

from orchestrator.cluster import up
from orchestrator.cluster.private import fork_server, private_ray
from orchestrator.cluster.standby import Standby
from orchestrator.forking import client

_POLL_SECONDS = 1
_AGENT_PORT = 52365


def main(slots: int | None, idle_seconds: float) -> None:
    def leave(*_: Any) -> None:
        raise SystemExit

    signal.signal(signal.SIGTERM, leave)
    environment = dict(os.environ)
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(fork_server())
        with _agent_port_taken():
            head = stack.enter_context(private_ray())
        _wait_for_imports(server.address)
        record = Standby.of_this_process(
            head.address, server.token, head.raylet.pid, slots, environment
        )
        record.publish()
        stack.callback(record.withdraw)
        print(up.READY, flush=True)
        os.dup2(2, 1)
        last_used = time.monotonic()
        while time.monotonic() - last_used < idle_seconds and head.is_running():
            time.sleep(_POLL_SECONDS)
            if up.jobs_at_work():
                last_used = time.monotonic()


def _agent_port_taken() -> contextlib.AbstractContextManager[Any]:
    """Ray's agent then goes without its web server, whose port a later `ray start` needs."""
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


if __name__ == "__main__":
    main(int(sys.argv[1]) or None, float(sys.argv[2]))
