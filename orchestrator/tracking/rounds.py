"""What the driver asks of MLflow's sidecar. Only calling these imports MLflow."""

import os
from typing import TYPE_CHECKING

from orchestrator import sidecar
from orchestrator.environment import variables
from orchestrator.storage import Folder
from orchestrator.tracking.outcome import Outcome
from orchestrator.tracking.uri import sqlite_file

if TYPE_CHECKING:
    from orchestrator.tracking.writer import Writer

# MLflow's own patience would hold up the end of a job for minutes. These few retries wait only for
# as long as a server asks with Retry-After.
_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",
    "MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR": "0",
    "MLFLOW_HTTP_REQUEST_BACKOFF_JITTER": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",  # which costs a request for each run
}

_writers: dict[Folder, "Writer"] = {}


def prepare(uri: str) -> None:
    """Do the slow imports and setup that do not touch the store."""
    sidecar.imported("orchestrator.tracking.writer")
    from orchestrator.tracking.databases import blank_store

    if (file := sqlite_file(uri)) and not file.exists():
        blank_store()


def send(uri: str, run: Folder, last: bool) -> Outcome:
    from orchestrator.tracking.writer import Writer

    if run not in _writers:
        _writers[run] = Writer(uri, run)
    with variables(**{name: os.environ.get(name, value) for name, value in _DEFAULTS.items()}):
        outcome = _writers[run].send(last)
    outcome.printed = sidecar.printed()
    return outcome


def forget(run: Folder) -> None:
    from orchestrator.tracking import databases

    _writers.pop(run, None)
    databases.disconnect()
