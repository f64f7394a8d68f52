"""A fork server that ends with the process that has started it."""

import os
import socket
import subprocess
import uuid
from collections.abc import Mapping, Sequence

from orchestrator.forking import client
from orchestrator.forking.server import remove_address


class ForkServer:
    """It serves the requests whose token and environment lead to its address."""

    def __init__(self, environment: Mapping[str, str], imports: Sequence[str] = ()) -> None:
        self.token = uuid.uuid4().hex
        self.address = client.address_for(self.token, environment)
        reading, self._lifeline = os.pipe()
        with client.listen(self.address) as listener, os.fdopen(reading):
            self._process = subprocess.Popen(
                client.server_command(listener, reading, imports),
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[listener.fileno(), reading],
                start_new_session=True,
            )

    def close(self) -> None:
        """Its forks go on until their own clients end."""
        self._process.kill()
        self._process.wait()
        os.close(self._lifeline)
        remove_address(self.address)


class Forker:
    """Connects to the job's server if that suits an environment, and else to one of its own."""

    def __init__(self, token: str | None = None) -> None:
        self._token = token
        self._server: ForkServer | None = None

    def connect(self, environment: Mapping[str, str]) -> socket.socket:
        tokens = [self._token, self._server.token if self._server else None]
        for token in filter(None, tokens):
            if connection := client.connect(client.address_for(token, environment)):
                return connection
        self.close()
        self._server = ForkServer(environment)
        connection = client.connect(self._server.address)
        assert connection is not None
        return connection

    def close(self) -> None:
        server, self._server = self._server, None
        if server:
            server.close()
