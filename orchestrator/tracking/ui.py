"""Starting MLflow's UI on loopback."""

import socket
import sys

from orchestrator.errors import InputError
from orchestrator.redact import redact
from orchestrator.runs.folders import relocated
from orchestrator.runs.journal import read_state
from orchestrator.storage import Folder
from orchestrator.tracking import uri as uris
from orchestrator.tracking.remote_sqlite import RemoteSqlite
from orchestrator.tracking.schema import ensure_current


def ui_command(directory: str | None, port: int) -> list[str]:
    """Return the command that serves the default store, or that of the run in `directory`."""
    run = Folder.at(directory) if directory else None
    uri = _store_of(run) if run else uris.default_uri()
    if not uri:
        raise InputError(f"The run in {directory} was made with `tracking: false`.")
    database = RemoteSqlite(uri).file if uris.is_remote_sqlite(uri) else uris.sqlite_file(uri)
    if not database:
        raise InputError(f"That run is recorded at {redact(uri)}, which has its own UI or server.")
    if not database.is_file():
        raise InputError(
            f"There are no runs in {database}. Train here first, or name a run: `orchestrator ui "
            "DIR` opens the store that it used."
        )
    try:
        socket.create_server(("127.0.0.1", port)).close()
    except OSError as error:
        raise InputError(f"Cannot use port {port}: {error.strerror}. Try --port.") from None
    if upgraded := ensure_current(uri, run):
        print(upgraded, file=sys.stderr)
    store = uris.connection_uri(f"{uris.SQLITE}{database}")
    flags = [f"--backend-store-uri={store}", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    return [sys.executable, "-m", "mlflow", "server", *flags]


def _store_of(run: Folder) -> str | None:
    state = read_state(run)
    if not state.tracking_uri:
        return None
    return relocated(state.tracking_uri, state.folder, run)
