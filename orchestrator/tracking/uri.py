"""Which MLflow store a job records in. Importing this does not import MLflow."""

import os
import re
from pathlib import Path
from typing import Literal

from orchestrator.config.scaling import TrackingConfig
from orchestrator.environment import in_batch_job
from orchestrator.errors import InputError
from orchestrator.redact import MASK, learn, redact
from orchestrator.runs import layout
from orchestrator.storage import Folder

SQLITE = "sqlite:///"

_SCHEME = re.compile(r"[a-zA-Z][a-zA-Z0-9+.-]+(?=:)")
_HOST_AND_PORT = re.compile(r"[\w.-]+:\d+(/.*)?")


def default_uri() -> str:
    return f"{SQLITE}{Path('runs', 'mlflow.db').resolve()}"


def tracking_uri(
    tracking: TrackingConfig | Literal[False], run: Folder | None = None
) -> str | None:
    """Return the store of a new job in the folder `run`. MLflow judges the URI's scheme."""
    if tracking is False:
        return None
    uri = tracking.uri or os.environ.get("MLFLOW_TRACKING_URI")
    if not uri:
        # Batch jobs run on several machines at once, and SQLite's locks may not hold among those.
        return layout.own_store(run) if run and in_batch_job() else default_uri()
    origin = "tracking.uri" if tracking.uri else "MLFLOW_TRACKING_URI"
    if _HOST_AND_PORT.fullmatch(uri):
        raise InputError(f"{origin} is {uri}, which lacks its scheme. Write http://{uri}.")
    if file := sqlite_file(learn(uri)):
        return f"{SQLITE}{file}"
    scheme = _SCHEME.match(uri)
    if uri == "databricks" or (scheme and scheme[0].lower() != "file"):
        return uri
    if os.environ.get("MLFLOW_ALLOW_FILE_STORE", "").lower() not in ("true", "1"):
        raise InputError(
            f"{origin} is {redact(uri)}, a file store, which MLflow no longer accepts without "
            "MLFLOW_ALLOW_FILE_STORE=true. Use a database, such as sqlite:///runs/mlflow.db, or "
            "a server's http:// address."
        )
    return uri if scheme else Path(uri).absolute().as_uri()


def is_own_store(uri: str, run: Folder | None) -> bool:
    """Return whether the store is the default one, here or where the job in `run` began."""
    file = sqlite_file(uri)
    if file and f"{SQLITE}{file.resolve()}" == default_uri():
        return True
    if not (file and run and run.local):
        return False
    in_runs = file.match("runs/mlflow.db") and run.local.is_relative_to(file.parent)
    return in_runs or uri == layout.own_store(run)


def sqlite_file(uri: str) -> Path | None:
    return Path(uri.removeprefix(SQLITE)).absolute() if uri.startswith(SQLITE) else None


def connection_uri(uri: str) -> str:
    """Escape % and ? in a database's path, which SQLAlchemy would take for the URI's syntax."""
    file = sqlite_file(uri)
    return SQLITE + str(file).replace("%", "%25").replace("?", "%3F") if file else uri


def is_remote_sqlite(uri: str) -> bool:
    """Return whether the URI names an SQLite file in an object store."""
    return uri.startswith(("s3://", "gs://", "hdfs://", "abfs://"))


def with_password(stored: str) -> str:
    """Complete a stored URI from the environment, since a run folder keeps no password."""
    if MASK not in stored:
        return stored
    uri = os.environ.get("MLFLOW_TRACKING_URI", "")
    if redact(uri) != stored:
        raise InputError(f"The password of {stored} is not stored. Set MLFLOW_TRACKING_URI.")
    return uri
