"""One job's runs in an MLflow store, through calls that are safe to repeat."""

import functools
import itertools
import json
import re
import tempfile
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.environment_variables import MLFLOW_HTTP_REQUEST_TIMEOUT
from mlflow.exceptions import MlflowException

from orchestrator.environment import variables
from orchestrator.errors import RunError
from orchestrator.redact import MASK, redact
from orchestrator.runs.permissions import make_private_store
from orchestrator.runs.trial_state import Point
from orchestrator.storage import Folder
from orchestrator.tracking.databases import fill_if_empty
from orchestrator.tracking.remote_sqlite import RemoteSqlite
from orchestrator.tracking.schema import store_lock
from orchestrator.tracking.uri import (
    SQLITE,
    connection_uri,
    is_own_store,
    is_remote_sqlite,
    sqlite_file,
)

JOB_TAG = "orchestrator.job"
TRIAL_TAG = "orchestrator.trial"

# MLflow's limits on one name and one value.
_LONGEST_NAME, _LONGEST_VALUE = 250, 6000
_LONGEST_EXPERIMENT_NAME = 400
_SAVE_SECONDS = 60
_EXTRA_UPLOAD_SECONDS = 60
_SLOWEST_BYTES_PER_SECOND = 1_000_000
_TRAINING = {"mlflow.experimentKind": "custom_model_development"}
"""Without it MLflow's UI opens an experiment on its pages for language-model traces."""


@functools.lru_cache(maxsize=4096)
def safe_name(name: str) -> str:
    """Clean a name, since MLflow allows few characters and refuses an odd path."""
    parts = [re.sub(r"[^\w .-]", "_", part) for part in name.split("/")]
    cleaned = "/".join(part if part.strip(".") else "_" for part in parts)
    return re.sub(r"^\.\.", "_.", cleaned)[:_LONGEST_NAME].rstrip("/")


def _text(value: Any) -> str:
    text = redact(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    return text if len(text) <= _LONGEST_VALUE else f"{text[: _LONGEST_VALUE - 1]}…"


def _client_of(uri: str) -> MlflowClient:
    try:
        return MlflowClient(connection_uri(uri))
    except MlflowException as error:
        # From MLflow 3.19 the class of an unknown scheme's error is in a private module.
        if (supported := getattr(error, "supported_uri_schemes", None)) is None:
            raise
        schemes = ", ".join(filter(None, supported))
        raise RunError(
            f"Install the MLflow plugin for {uri.partition(':')[0]}, or mend the URI: this MLflow "
            f"has stores for {schemes}."
        ) from None


class Store:
    def __init__(self, uri: str, experiment: str, job: str) -> None:
        self._job = job
        self._remote = RemoteSqlite(uri) if is_remote_sqlite(uri) else None
        self._saved = 0.0
        if uri.startswith("databricks") and not experiment.startswith("/"):
            experiment = f"/Shared/{experiment}"  # There a name is a path in the workspace.
        uri = f"{SQLITE}{self._remote.file}" if self._remote else uri
        file = sqlite_file(uri)
        artifacts = (file.parent / "mlflow-artifacts").as_uri() if file else None
        if self._remote:
            artifacts = redact(str(self._remote.artifacts)).partition("?")[0]
            artifacts = re.sub(rf"[^/]*{re.escape(MASK)}@", "", artifacts)
        with store_lock(file) if file else nullcontext():  # which also makes the store's folder
            if file and not self._remote:
                ours = is_own_store(uri, run=None)
                make_private_store(file, file.parent / "mlflow-artifacts", ours=ours)
            if file:
                fill_if_empty(file)
            self._client = _client_of(uri)
            self._experiment = self._open_experiment(
                experiment[:_LONGEST_EXPERIMENT_NAME], artifacts
            )

    def save(self, *, last: bool) -> None:
        """Upload a store that lives in an object store: now and then, and at the end."""
        if self._remote and (last or time.monotonic() - self._saved > _SAVE_SECONDS):
            self._remote.save()
            self._saved = time.monotonic()

    def runs(self) -> dict[str | None, Run]:
        """Return the job's runs so far, by trial. A sweep's own is under None."""
        found: dict[str | None, Run] = {}
        token, query = None, f"tags.`{JOB_TAG}` = '{self._job}'"
        while True:
            page = self._client.search_runs([self._experiment], query, page_token=token)
            found |= {run.data.tags.get(TRIAL_TAG): run for run in page}
            if not (token := page.token):
                return found

    def create(self, name: str, trial: str | None, began: float, tags: Mapping[str, Any]) -> str:
        labels = {safe_name(key): _text(value) for key, value in tags.items()}
        labels[JOB_TAG] = self._job
        if trial:
            labels[TRIAL_TAG] = trial
        run = self._client.create_run(self._experiment, int(began * 1000), labels, name)
        return str(run.info.run_id)

    def delete_doubles(self, kept: Collection[str]) -> None:
        """Delete runs that exist twice, since MLflow repeats a request whose answer was lost."""
        query = f"tags.`{JOB_TAG}` = '{self._job}' and attributes.status = 'RUNNING'"
        for run in self._client.search_runs([self._experiment], query):
            if run.info.run_id not in kept:
                self._client.delete_run(run.info.run_id)

    def logged_steps(self, run: Run) -> set[tuple[str, int]]:
        histories = (self._client.get_metric_history(run.info.run_id, m) for m in run.data.metrics)
        return {(point.key, point.step) for history in histories for point in history}

    def log(
        self, run: str, points: Sequence[Point], params: Mapping[str, Any], tags: Mapping[str, Any]
    ) -> None:
        metrics = [Metric(safe_name(p.metric), p.value, int(p.time * 1000), p.step) for p in points]
        settings = [Param(safe_name(key), _text(value)) for key, value in params.items()]
        labels = [RunTag(safe_name(key), _text(value)) for key, value in tags.items()]
        self._client.log_batch(run, metrics, settings, labels, synchronous=True)

    def upload(self, run: str, folder: Folder, name: str) -> None:
        """Upload the file `name` of a folder as the artifact of that name."""
        if self._remote:  # where MLflow would put it, but without needing boto3
            (self._remote.artifacts / run / "artifacts").write(name, folder.read(name))
            return
        with tempfile.TemporaryDirectory() as scratch:
            if not folder.local:
                Folder(scratch).write(name, folder.read(name))
            file = Path(folder.local or scratch, name)
            # A server answers only once it has passed the file on to its own store.
            seconds = MLFLOW_HTTP_REQUEST_TIMEOUT.get() + _EXTRA_UPLOAD_SECONDS
            seconds += file.stat().st_size // _SLOWEST_BYTES_PER_SECOND
            with variables(MLFLOW_HTTP_REQUEST_TIMEOUT=str(seconds)):
                self._client.log_artifact(run, str(file), name.rpartition("/")[0] or None)

    def set_status(self, run: str, status: str, ended: float | None) -> None:
        if status == "RUNNING":
            self._client.update_run(run, status)
        else:
            self._client.set_terminated(run, status, int(ended * 1000) if ended else None)

    def _open_experiment(self, name: str, artifacts: str | None) -> str:
        """Find or create an experiment. A deleted one keeps its name, so churn becomes churn-2."""
        for candidate in itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2))):
            found = self._client.get_experiment_by_name(candidate)
            if found is None:
                try:
                    return str(self._client.create_experiment(candidate, artifacts, _TRAINING))
                except MlflowException:
                    # Another command may have been quicker.
                    if (found := self._client.get_experiment_by_name(candidate)) is None:
                        raise
            if found.lifecycle_stage == "active":
                return str(found.experiment_id)
        raise AssertionError("the names never run out")
