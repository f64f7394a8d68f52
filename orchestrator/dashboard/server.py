"""Serving the dashboard on loopback."""

import errno
import os
import secrets
import socket

import uvicorn

from orchestrator.dashboard import drawing
from orchestrator.dashboard.app import create_app
from orchestrator.dashboard.catalog import Catalog
from orchestrator.errors import InputError
from orchestrator.storage import Folder

_HOST = "127.0.0.1"
_USUAL_PORT = 8420


class Dashboard:
    """It listens once it is made, so its address can be opened as soon as it is known."""

    def __init__(self, root: Folder, port: int | None = None) -> None:
        self._socket = _listen(port)
        token = secrets.token_urlsafe(24)
        self.address = f"http://{_HOST}:{self._socket.getsockname()[1]}/?token={token}"
        catalog = Catalog(root)
        catalog.start_scan()
        drawing.compile_templates()
        config = uvicorn.Config(
            create_app(catalog, token),
            log_config=None,
            access_log=False,  # It would have the token in it.
            ws="none",
            lifespan="off",
            proxy_headers=False,
            timeout_graceful_shutdown=2,
        )
        self._server = uvicorn.Server(config)

    def serve(self) -> None:
        """Answer requests until a signal comes, or `close` is called."""
        with self._socket:
            self._server.run([self._socket])

    def close(self) -> None:
        self._server.should_exit = True


def _listen(port: int | None) -> socket.socket:
    """Without a port, take the usual one, or else any that is free."""
    try:
        return socket.create_server((_HOST, _USUAL_PORT if port is None else port))
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return _listen(0)
        reason = os.strerror(error.errno) if error.errno else error
        raise InputError(
            f"Cannot listen on port {port}: {reason}. Choose another --port."
        ) from None
