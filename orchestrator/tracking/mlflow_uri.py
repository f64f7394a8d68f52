"""Which MLflow store a job records in. Importing this does not import MLflow."""

import os
import socket
import sys
from pathlib import Path
from typing import Literal

from orchestrator.config.tracking import TrackingConfig
from orchestrator.errors import InputError
from orchestrator.redact import redact

SQLITE = "sqlite:///"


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
    file = sqlite_file(uri)
    return f"{SQLITE}{file}" if file else uri


def sqlite_file(uri: str) -> Path | None:
    return Path(uri.removeprefix(SQLITE)).absolute() if uri.startswith(SQLITE) else None


def connection_uri(uri: str) -> str:
    """SQLAlchemy would take a % or ? in a database's path for part of the URI's syntax."""
    file = sqlite_file(uri)
    return SQLITE + str(file).replace("%", "%25").replace("?", "%3F") if file else uri


def ui_command(port: int) -> list[str]:
    """What starts MLflow's UI on the default store."""
    database = sqlite_file(default_uri())
    if not database or not database.is_file():
        raise InputError(f"There are no runs in {database}. Train here first, or go where you did.")
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind(("127.0.0.1", port))
        except OSError as error:
            raise InputError(f"Cannot use port {port}: {error.strerror}. Try --port.") from None
    options = {"backend-store-uri": connection_uri(default_uri()), "host": "127.0.0.1"}
    options |= {"port": str(port), "workers": "1"}
    flags = [f"--{name}={value}" for name, value in options.items()]
    return [sys.executable, "-m", "mlflow", "server", "--no-serve-artifacts", *flags]
