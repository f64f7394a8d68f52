"""Keeping MLflow in step with the journal, from one background thread."""

import contextlib
import importlib
import logging
import re
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from orchestrator.redact import redact
from orchestrator.runs.journal import Journal
from orchestrator.runs.state import Event
from orchestrator.storage import Folder
from orchestrator.tracking.schema import ensure_current
from orchestrator.tracking.uri import is_remote_sqlite, sqlite_file
from orchestrator.tracking.view import STATUS_TAG, View, job_files, view_of

if TYPE_CHECKING:
    from orchestrator.tracking.client_process import ClientProcess
    from orchestrator.tracking.store import Store

logger = logging.getLogger(__name__)

_PAUSE_SECONDS = 5.0
_HEAD_START_SECONDS = 4
"""For the driver's own imports, which the first trial waits for, and which MLflow's would slow."""
_LAST_TRIES = 2
_LAST_TRIES_IF_THROTTLED = 12
_UNSENT_TAG = "orchestrator.unsent"
_NO_ANSWER = re.compile(r"API request to \S+ failed with (timeout )?exception")


@dataclass
class _Sent:
    """What one run in the store holds."""

    run_id: str
    status: str = "RUNNING"
    params: set[str] = field(default_factory=set)
    tags: dict[str, Any] = field(default_factory=dict)
    points: int = 0
    files: int = 0
    found: set[tuple[str, int]] = field(default_factory=set)
    """The (metric, step) pairs that were there before this connection."""
    refused: str | None = None
    """Why the run lacks something, though the store does answer."""


def _in_short(error: Exception) -> str:
    """The HTTP client's messages are long, and name the cause at their end.

    Others may hold a remedy anywhere, and are cut only where they go on to quote a whole query.
    """
    text = redact(" ".join(str(error).split()))
    half = 120 if _is_outage(error) else 600
    return text if len(text) <= 2 * half + 10 else f"{text[:half]} … {text[-half:]}"


def _is_outage(error: Exception) -> bool:
    """Whether MLflow's HTTP client has given up on getting an answer."""
    return bool(_NO_ANSWER.search(str(error)))


@contextlib.contextmanager
def _even_if_refused(sent: _Sent, what: str) -> Iterator[None]:
    """The run gets the rest and its status all the same. In an outage that fails too."""
    try:
        yield
    except Exception as error:
        logger.warning("MLflow did not take %s.", what, exc_info=not sent.refused)
        if sent.refused and "timeout" in str(error).lower():
            raise  # rather than wait as long for each further file
        sent.refused = sent.refused or f"{what} did not arrive: {_in_short(error)}"


class Mirror:
    """Nothing waits for it but `close`. After any failure it asks the store what has arrived."""

    def __init__(self, uri: str, journal: Journal, run: Folder) -> None:
        self._uri, self._journal, self._run = uri, journal, run
        self._stale: dict[str | None, None] = {}
        self._sent: dict[str | None, _Sent] = {}
        self._existing: dict[str | None, Any] = {}
        self._store: Store | None = None
        self._client: ClientProcess | None = None
        self._released, self._closing = threading.Event(), threading.Event()
        self._withdrawn = False
        self._problem: str | None = None
        self._thread = threading.Thread(target=self._work, name="mlflow", daemon=True)
        journal.listeners.append(self._hear)
        self._thread.start()

    def start(self) -> None:
        """Until this it only imports MLflow, so that a job that is refused changes no store."""
        self._released.set()

    def abandon(self) -> None:
        """Stop, and send nothing more."""
        self._withdrawn = True
        self._closing.set()
        self.start()
        self._thread.join()

    def withdraw(self) -> None:
        """Close, and if it was not started, leave no run in the store."""
        self._withdrawn = not self._released.is_set()
        self.close()

    def close(self) -> str | None:
        """Send what is left, for as long as that gets anywhere. Returns what kept it from it."""
        self._closing.set()
        self.start()
        self._thread.join()
        self._journal.listeners.remove(self._hear)
        return self._problem

    def _hear(self, event: Event) -> None:
        if event["event"] in ("closed", "refused"):
            self._mark_all()
        elif event["event"] != "mlflow" and "trial" in event:
            self._stale[event["trial"]] = None

    def _mark_all(self) -> None:
        state = self._journal.state
        self._stale |= dict.fromkeys([*state.trials, *([None] if state.kind == "sweep" else [])])

    def _work(self) -> None:
        self._released.wait(_HEAD_START_SECONDS)
        with contextlib.suppress(Exception):  # the first try to send meets it again
            importlib.import_module("orchestrator.tracking.store")
        self._released.wait()
        try:
            self._send_until_closed()
        finally:
            if self._client:
                self._client.close()

    def _send_until_closed(self) -> None:
        tries, most = 0, _LAST_TRIES
        while tries < most and not self._withdrawn:
            last = self._closing.is_set()
            if self._try_to_send(last) and last:
                break
            tries += last
            if "429 error" in (self._problem or "") or "code 429" in (self._problem or ""):
                most = _LAST_TRIES_IF_THROTTLED
                time.sleep(_PAUSE_SECONDS)
            else:
                self._closing.wait(_PAUSE_SECONDS)

    def _try_to_send(self, last: bool) -> bool:
        try:
            self._send_stale(last)
        except Exception as error:  # whatever a store can raise, training goes on
            first = self._problem is None
            self._store, self._problem = None, _in_short(error)
            logger.warning("MLflow could not be reached: %s", self._problem, exc_info=first)
            if self._closing.is_set():
                return False
            if _is_outage(error):
                self._journal.notice("MLflow is not answering. Its record will be sent later.")
            elif first:
                self._journal.notice(f"MLflow's record will be sent later. {self._problem}")
            return False
        self._problem = next((sent.refused for sent in self._sent.values() if sent.refused), None)
        if self._problem and last:
            self._store = None  # The next try finds out what each run lacks.
        return not self._problem

    def _connect(self) -> "Store":
        from orchestrator.tracking.client_process import ClientProcess
        from orchestrator.tracking.store import Store

        if upgraded := ensure_current(self._uri, self._run):
            self._journal.notice(upgraded)
        if not (self._client or sqlite_file(self._uri) or is_remote_sqlite(self._uri)):
            self._client = ClientProcess(self._uri)
        store = Store(self._uri, self._journal.state.name, self._journal.state.id, self._client)
        self._store, self._existing, self._sent = store, store.runs(), {}
        with self._journal.lock:
            self._mark_all()
        return store

    def _send_stale(self, last: bool) -> None:
        store = self._store or self._connect()
        if self._journal.state.kind == "sweep" and None not in self._sent:
            self._send(store, None)
        with self._journal.lock:
            # The sweep's own run last, so that it ends after its trials.
            keys = sorted(self._stale, key=lambda key: key is None)
            # A trial that has only just begun may soon be over, and then takes one visit, not two.
            young = time.time() - _PAUSE_SECONDS
            waiting = {t.key for t in self._journal.state.unfinished.values() if t.created > young}
        for key in keys:
            if last or key not in waiting:
                self._send(store, key)
        if last:
            store.delete_doubles({sent.run_id for sent in self._sent.values()})
        store.save(last=last)

    def _send(self, store: "Store", key: str | None) -> None:
        with self._journal.lock:
            self._stale.pop(key, None)
            view = view_of(self._journal.state, self._run, key)
        if key not in self._sent:
            self._sent[key] = self._open(store, key, view)
        self._update(store, self._sent[key], view)

    def _open(self, store: "Store", key: str | None, view: View) -> _Sent:
        if run := self._existing.get(key):
            sent = _Sent(run.info.run_id, run.info.status, set(run.data.params), run.data.tags)
            if self._is_whole(key, sent, view):
                sent.points, sent.files = len(view.points), len(view.files)
            else:
                sent.found = store.logged_steps(run)
        else:
            parent = self._sent.get(None) if key else None
            tags = {"mlflow.parentRunId": parent.run_id} if parent else {}
            run_id = store.create(view.name, key, view.began, view.tags | tags)
            sent = _Sent(run_id, tags=dict(view.tags))
        state = self._journal.state
        if sent.run_id != (state.trials[key] if key else state).mlflow_run_id:
            self._journal.record("mlflow", trial=key, run_id=sent.run_id)
        return sent

    def _is_whole(self, key: str | None, sent: _Sent, view: View) -> bool:
        """The status is sent last, so a trial that has ended in the store needs no closer look."""
        state = self._journal.state
        if key is None or state.kind == "train" or key in state.tested:
            return False
        same = sent.tags.get(STATUS_TAG) == view.tags[STATUS_TAG] and sent.status == view.status
        same = same and not sent.tags.get(_UNSENT_TAG)
        return same and view.tags[STATUS_TAG] in ("completed", "stopped", "diverged")

    def _update(self, store: "Store", sent: _Sent, view: View) -> None:
        from orchestrator.tracking.store import safe_name

        points = [
            p for p in view.points[sent.points :] if (safe_name(p.metric), p.step) not in sent.found
        ]
        # A parameter cannot change in MLflow. What a resume changes is in experiment.yaml.
        params = {k: v for k, v in view.params.items() if safe_name(k) not in sent.params}
        tags = {k: v for k, v in view.tags.items() if sent.tags.get(k) != v}
        if sent.status != "RUNNING" and (points or tags):
            store.set_status(sent.run_id, "RUNNING", None)  # until all is sent; see `_is_whole`
            sent.status = "RUNNING"
        with _even_if_refused(sent, "some metrics or parameters"):
            store.log(sent.run_id, points, params, tags)
        sent.points, sent.tags = len(view.points), sent.tags | tags
        sent.params |= {safe_name(key) for key in params}
        files = view.files[sent.files :] + (job_files(self._run) if view.closing else [])
        for folder, name in dict.fromkeys(files):
            if folder.exists(name):
                with _even_if_refused(sent, name):
                    store.upload(sent.run_id, folder, name)
        sent.files = len(view.files)
        if (unsent := sent.refused or "") != sent.tags.get(_UNSENT_TAG, ""):
            store.log(sent.run_id, [], {}, {_UNSENT_TAG: unsent})
            sent.tags[_UNSENT_TAG] = unsent
        if view.status != sent.status:
            store.set_status(sent.run_id, view.status, view.ended)
            sent.status = view.status
