"""Bringing MLflow up to date with a journal, one round at a time. It runs in a sidecar."""

import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from orchestrator.redact import redact
from orchestrator.runs.journal import Follower
from orchestrator.storage import Folder
from orchestrator.tracking import http_errors
from orchestrator.tracking.outcome import Outcome
from orchestrator.tracking.schema import ensure_current
from orchestrator.tracking.store import Store, safe_name
from orchestrator.tracking.view import STATUS_TAG, View, job_files, view_of

logger = logging.getLogger(__name__)

_UPDATE_SECONDS = 5.0
"""A running trial is sent at most this often, so that a short one is sent only once."""
_UNSENT_TAG = "orchestrator.unsent"


@dataclass
class _Sent:
    """What one run in the store holds."""

    run_id: str
    status: str = "RUNNING"
    params: set[str] = field(default_factory=set)
    """The names of the parameters that were there before this connection."""
    tags: dict[str, Any] = field(default_factory=dict)
    has_params: bool = False
    points: int = 0
    files: int = 0
    found: set[tuple[str, int]] = field(default_factory=set)
    """The (metric, step) pairs that were there before this connection."""
    ended: int | None = None
    """The run's end, in milliseconds as MLflow has it."""
    refused: str | None = None
    """Why the run lacks something, though the store does answer."""
    is_throttled: bool = False


def _milliseconds(seconds: float | None) -> int | None:
    return int(seconds * 1000) if seconds else None


def _short_message(error: Exception) -> str:
    """Shorten an error's message in its middle.

    The HTTP client's messages are long, and name the cause at their end. Others may hold a remedy
    anywhere, and are cut only where they go on to quote a whole query.
    """
    text = redact(" ".join(str(error).split()))
    half = 120 if http_errors.is_outage(error) else 600
    return text if len(text) <= 2 * half + 10 else f"{text[:half]} … {text[-half:]}"


@contextlib.contextmanager
def _even_if_refused(sent: _Sent, what: str) -> Iterator[None]:
    """Note what the store refuses and go on, so that the run still gets its status."""
    try:
        yield
    except Exception as error:
        logger.warning("MLflow did not take %s.", what, exc_info=not sent.refused)
        if sent.refused and http_errors.is_timeout(error):
            raise  # rather than wait as long for each further file
        if not sent.refused:
            sent.refused = f"{what} did not arrive: {_short_message(error)}"
            sent.is_throttled = http_errors.is_throttled(error)


class Writer:
    """Sends a job's runs, which it knows by their trial's key, and a sweep's own by None.

    After any failure it asks the store what has arrived.
    """

    def __init__(self, uri: str, run: Folder) -> None:
        self._uri, self._run = uri, run
        self._journal = Follower(run)
        self._state = self._journal.state
        self._stale: dict[str | None, None] = {}
        self._updated_at: dict[str, float] = {}
        self._sent: dict[str | None, _Sent] = {}
        self._existing: dict[str | None, Any] = {}
        self._store: Store | None = None
        self._failing = False
        self._outcome = Outcome()

    def send(self, last: bool) -> Outcome:
        """Send one round. The `last` leaves nothing for later."""
        self._outcome = outcome = Outcome()
        try:
            self._read_journal()
            self._send_stale(last)
        except Exception as error:  # whatever a store can raise, training goes on
            first = not self._failing
            self._failing = True
            self._store = None
            outcome.problem = _short_message(error)
            outcome.is_throttled = http_errors.is_throttled(error)
            logger.warning("MLflow could not be reached: %s", outcome.problem, exc_info=first)
            if http_errors.is_outage(error):
                outcome.delay = "MLflow is not answering. Its record will be sent later."
            elif first:
                outcome.delay = f"MLflow's record will be sent later. {outcome.problem}"
            return outcome
        self._failing = False
        incomplete = [sent for sent in self._sent.values() if sent.refused]
        if incomplete:
            outcome.problem = incomplete[0].refused
            outcome.is_throttled = incomplete[0].is_throttled
        if outcome.problem and last:
            self._store = None  # The next try finds out what each run lacks.
        return outcome

    def _read_journal(self) -> None:
        status_before = self._state.status
        for event in self._journal.new_events():
            if event["event"] == "closed" and self._state.kind == "sweep":
                self._stale |= dict.fromkeys([*self._state.unfinished, None])
            elif event["event"] in ("closed", "refused"):
                self._mark_all()
            elif event["event"] != "mlflow" and "trial" in event:
                self._stale[event["trial"]] = None
        if self._state.status != status_before:  # as when the job begins or ceases to wait
            job_runs = [None] if self._state.kind == "sweep" else list(self._state.trials)
            self._stale |= dict.fromkeys(job_runs)

    def _mark_all(self) -> None:
        self._stale |= dict.fromkeys(self._state.trials)
        if self._state.kind == "sweep":
            self._stale[None] = None

    def _connect(self) -> Store:
        if upgraded := ensure_current(self._uri, self._run):
            self._outcome.notices.append(upgraded)
        store = Store(self._uri, self._state.name, self._state.id)
        self._store, self._existing, self._sent = store, store.runs(), {}
        self._stale = {}  # It may name trials from before the job started over.
        self._mark_all()
        return store

    def _send_stale(self, last: bool) -> None:
        store = self._store or self._connect()
        if self._state.kind == "sweep" and None not in self._sent:
            self._send(store, None)
        # The sweep's own run last, so that it ends after its trials.
        for key in sorted(self._stale, key=lambda key: key is None):
            if last or self._is_due(key):
                self._send(store, key)
        if last:
            store.delete_doubles({sent.run_id for sent in self._sent.values()})
        store.save(last=last)

    def _is_due(self, key: str | None) -> bool:
        if key is None or key not in self._state.unfinished:
            return True
        updated_at = self._updated_at.get(key, self._state.trials[key].created)
        return time.time() - updated_at >= _UPDATE_SECONDS

    def _send(self, store: Store, key: str | None) -> None:
        view = view_of(self._state, self._run, key)
        if key not in self._sent:
            self._sent[key] = self._open(store, key, view)
            self._outcome.run_ids[key] = self._sent[key].run_id
        self._update(store, self._sent[key], view)
        self._stale.pop(key, None)
        if key:
            self._updated_at[key] = time.time()

    def _open(self, store: Store, key: str | None, view: View) -> _Sent:
        if run := self._existing.get(key):
            sent = _Sent(run.info.run_id, run.info.status, set(run.data.params), run.data.tags)
            sent.ended = run.info.end_time
            if self._is_complete(key, sent, view):
                sent.points, sent.files, sent.has_params = len(view.points), len(view.files), True
            else:
                sent.found = store.logged_steps(run)
            return sent
        parent = self._sent.get(None) if key else None
        tags = {"mlflow.parentRunId": parent.run_id} if parent else {}
        run_id = store.create(view.name, key, view.began, view.tags | tags)
        return _Sent(run_id, tags=dict(view.tags))

    def _is_complete(self, key: str | None, sent: _Sent, view: View) -> bool:
        """Return whether the store has all of an ended trial, whose status is sent last."""
        state = self._state
        if key is None or state.kind == "train" or key in state.tested:
            return False
        status = view.tags[STATUS_TAG]
        if status not in ("completed", "stopped", "diverged") or sent.tags.get(_UNSENT_TAG):
            return False
        if sent.tags.get(STATUS_TAG) != status or sent.status != view.status:
            return False
        if state.trials[key].promoted_at is not None:  # It may have been stopped once before.
            return sent.ended == _milliseconds(view.ended)
        return True

    def _update(self, store: Store, sent: _Sent, view: View) -> None:
        """Send what the run lacks. Its status goes last, as `_is_complete` relies on that."""
        is_first_update = not sent.has_params
        self._log_values(store, sent, view)
        self._upload_files(store, sent, view, is_first_update)
        unsent = sent.refused or ""
        if unsent != sent.tags.get(_UNSENT_TAG, ""):
            store.log(sent.run_id, [], {}, {_UNSENT_TAG: unsent})
            sent.tags[_UNSENT_TAG] = unsent
        if view.status != sent.status:
            store.set_status(sent.run_id, view.status, view.ended)
            sent.status = view.status

    def _log_values(self, store: Store, sent: _Sent, view: View) -> None:
        points = [
            p for p in view.points[sent.points :] if (safe_name(p.metric), p.step) not in sent.found
        ]
        # A parameter cannot change in MLflow. What a resume changes is in experiment.yaml.
        params = {} if sent.has_params else view.params()
        params = {k: v for k, v in params.items() if safe_name(k) not in sent.params}
        tags = {k: v for k, v in view.tags.items() if sent.tags.get(k) != v}
        if sent.status != "RUNNING" and (points or tags):
            store.set_status(sent.run_id, "RUNNING", None)  # until all is sent; see `_is_complete`
            sent.status = "RUNNING"
        if points or params or tags:
            with _even_if_refused(sent, "some metrics or parameters"):
                store.log(sent.run_id, points, params, tags)
        sent.points, sent.tags = len(view.points), sent.tags | tags
        sent.has_params = True

    def _upload_files(self, store: Store, sent: _Sent, view: View, is_first_update: bool) -> None:
        files = view.files[sent.files :]
        if view.closing:
            files += job_files(self._run)
        if is_first_update or view.status != sent.status:
            files += view.final_files
        for folder, name in dict.fromkeys(files):
            if folder.exists(name):
                with _even_if_refused(sent, name):
                    store.upload(sent.run_id, folder, name)
        sent.files = len(view.files)
