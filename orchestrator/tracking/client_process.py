"""An `MlflowClient` in a process of its own, for a store that is reached over a network.

MLflow takes its timeout and its retries from the environment alone. In the driver's they would
also hold for the user's code.
"""

import contextlib
import functools
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.tracking.registry import UnsupportedModelRegistryStoreURIException

from orchestrator.environment import variables
from orchestrator.errors import RunError

_TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"
# MLflow's own patience would hold up the end of a job for minutes. These few retries wait only for
# as long as a server asks with Retry-After.
_IMPATIENCE = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0",
    "MLFLOW_HTTP_REQUEST_BACKOFF_JITTER": "0",
    _TIMEOUT: "15",
}


class ClientProcess:
    """Has the client's methods, for one thread at a time. The process starts at the first call."""

    def __init__(self, uri: str) -> None:
        self._uri = uri
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return functools.partial(self._call, method)

    def close(self) -> None:
        if self._running:
            process, connection = self._running
            self._running = None
            connection.close()
            process.kill()
            process.wait()

    def _call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        self._running = self._running or _start()
        _, connection = self._running
        try:
            connection.send((self._uri, method, arguments, keywords))
            error, result = connection.recv()
        except (EOFError, OSError):
            self.close()
            raise RunError("The process that talks to MLflow has ended.") from None
        if error:
            raise MlflowException(error)
        return result


def _start() -> tuple[subprocess.Popen[bytes], Connection]:
    ours, theirs = multiprocessing.Pipe()
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
            env={**_IMPATIENCE, **os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            process_group=0,  # After Ctrl-C there are still the last records to send.
        )
    return process, ours


def _serve(connection: Connection) -> None:
    client = None
    answer: tuple[str | None, Any]
    while True:
        uri, method, arguments, keywords = connection.recv()
        try:
            client = client or MlflowClient(uri)
            with variables(**{_TIMEOUT: str(_seconds_for(method, arguments))}):
                answer = None, getattr(client, method)(*arguments, **keywords)
        except UnsupportedModelRegistryStoreURIException as error:  # raised for tracking too
            schemes = ", ".join(filter(None, error.supported_uri_schemes))
            advice = f"Install the MLflow plugin for {uri.partition(':')[0]}, or mend the URI"
            answer = f"{advice}: this MLflow has stores for {schemes}.", None
        except Exception as error:
            answer = str(error) or repr(error), None
        connection.send(answer)


def _seconds_for(method: str, arguments: tuple[Any, ...]) -> int:
    seconds = int(os.environ[_TIMEOUT])
    if method == "log_artifact":
        # A server answers only once it has passed the file on to its own store.
        _, file, *_ = arguments
        seconds += 60 + Path(file).stat().st_size // 1_000_000
    return seconds


if __name__ == "__main__":
    with contextlib.suppress(EOFError, BrokenPipeError):  # The driver has gone.
        _serve(Connection(int(sys.argv[1])))
