"""Adding an exported model to MLflow's registry."""

import sys
import time
import uuid
from pathlib import Path

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException

from orchestrator.config.scaling import TrackingConfig
from orchestrator.errors import InputError, RunError
from orchestrator.redact import redact
from orchestrator.runs import layout
from orchestrator.storage import Folder
from orchestrator.tracking import uri as uris
from orchestrator.tracking.schema import ensure_current
from orchestrator.tracking.store import Store

_EXPERIMENT = "exported-models"


def register_model(path: Path, name: str, model: Folder) -> tuple[str, str]:
    """Register a copy of the model at `path`. Return the new version's URI, and the store's."""
    uri, run = _where_tracked(model)
    if uris.is_remote_sqlite(uri):
        raise InputError(
            f"The run's MLflow store is a file in an object store, {redact(uri)}, which cannot be "
            "a registry. Export without --register."
        )
    if upgraded := ensure_current(uri, model.parent):
        print(upgraded, file=sys.stderr)
    try:
        return f"models:/{name}/{_add_version(path, name, uri, run)}", redact(uri)
    except MlflowException as error:
        error_type = InputError if error.error_code == "INVALID_PARAMETER_VALUE" else RunError
        raise error_type(redact(f"Cannot register {name!r} in {uri}: {error.message}")) from None


def _where_tracked(model: Folder) -> tuple[str, str | None]:
    """Return the job's store, and the MLflow run of its best trial or else of the job itself."""
    job = model.parent
    result = job.read_json(layout.RESULT) if job.exists(layout.RESULT) else {}
    uri = (result.get("mlflow") or {}).get("tracking_uri")
    if not uri or _is_deleted_store(uri):
        return uris.tracking_uri(TrackingConfig()) or "", None
    best = (result.get("best") or {}).get("trial")
    for trial in result["trials"]:
        if trial["trial"] == best and trial.get("mlflow_run_id"):
            return uris.with_password(uri), trial["mlflow_run_id"]
    return uris.with_password(uri), result["mlflow"].get("run_id")


def _is_deleted_store(uri: str) -> bool:
    file = uris.sqlite_file(uri)
    return file is not None and not file.is_file()


def _add_version(path: Path, name: str, uri: str, run: str | None) -> str:
    # `Store` comes before the client, since it creates a store that is not there yet.
    store = None if run else Store(uri, _EXPERIMENT, name)
    client = MlflowClient(uris.connection_uri(uri), uris.connection_uri(uri))
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    if run is None or not _is_active(client, run):
        store = store or Store(uri, _EXPERIMENT, name)
        run = store.create(name, None, time.time(), {})
        store.set_status(run, "FINISHED", None)
    # Each version has a path of its own, so that a later export leaves it as it is.
    artifact_path = f"exported/{uuid.uuid4().hex[:12]}"
    client.log_artifacts(run, str(path), artifact_path)
    source = f"{client.get_run(run).info.artifact_uri}/{artifact_path}"
    return str(client.create_model_version(name, source, run).version)


def _is_active(client: MlflowClient, run: str) -> bool:
    try:
        return bool(client.get_run(run).info.lifecycle_stage == "active")
    except MlflowException as error:
        if error.error_code == "RESOURCE_DOES_NOT_EXIST":
            return False
        raise
