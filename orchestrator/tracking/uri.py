"""Which MLflow store a job records in. Importing this does not import MLflow."""

import os
from pathlib import Path
from typing import Literal

from orchestrator.config.tracking import TrackingConfig
from orchestrator.errors import InputError
from orchestrator.redact import MASK, learn, redact

SQLITE = "sqlite:///"
TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT"


def default_uri() -> str:
    return f"{SQLITE}{Path('runs', 'mlflow.db').resolve()}"


def tracking_uri(tracking: TrackingConfig | Literal[False]) -> str | None:
    if tracking is False:
        return None
    origin = "tracking.uri" if tracking.uri else "MLFLOW_TRACKING_URI"
    uri = tracking.uri or os.environ.get("MLFLOW_TRACKING_URI") or default_uri()
    if uri.startswith("file:") or not ("://" in uri or uri.startswith("databricks")):
        raise InputError(
            f"{origin} is {redact(uri)}, a file store, which MLflow no longer accepts. Use a "
            "database, such as sqlite:///runs/mlflow.db, or a server's http:// address."
        )
    file = sqlite_file(learn(uri))
    return f"{SQLITE}{file}" if file else uri


def sqlite_file(uri: str) -> Path | None:
    return Path(uri.removeprefix(SQLITE)).absolute() if uri.startswith(SQLITE) else None


def connection_uri(uri: str) -> str:
    """SQLAlchemy would take a % or ? in a database's path for part of the URI's syntax."""
    file = sqlite_file(uri)
    return SQLITE + str(file).replace("%", "%25").replace("?", "%3F") if file else uri


def is_remote_sqlite(uri: str) -> bool:
    """Whether it names an SQLite file in an object store."""
    return uri.startswith(("s3://", "gs://", "hdfs://", "abfs://"))


def with_password(stored: str) -> str:
    """A run folder keeps no password, so it has to come from the environment."""
    if redact(uri := os.environ.get("MLFLOW_TRACKING_URI", "")) != stored and MASK in stored:
        raise InputError(f"The password of {stored} is not stored. Set MLFLOW_TRACKING_URI.")
    return uri if MASK in stored else stored
