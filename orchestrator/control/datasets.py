"""Preparing each distinct set of data once, in the background."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from orchestrator.config import lossless
from orchestrator.config.experiment import Experiment
from orchestrator.config.model import data_of
from orchestrator.config.references import WithArguments
from orchestrator.control.backend import JobContext
from orchestrator.errors import RunError
from orchestrator.runs.journal import Journal
from orchestrator.storage import Folder

if TYPE_CHECKING:
    from orchestrator.data.prepare.prepared import Prepared

CACHE = ".orchestrator-cache"
_KEPT_SETS = 2
"""So many data sets are kept for later trials. A running trial holds on to its own."""


@dataclass
class Ready:
    key: str
    """This identifies the data.

    The fingerprint alone knows the user's functions only by their names.
    """
    prepared: Prepared
    reference: Any = None
    """The reference to its copy in Ray's object store, once it has one."""


def cache_for(run: Folder) -> Folder:
    """Return the cache's folder.

    It is beside the run, so that later runs find it, and every node that sees the run sees it too.
    """
    parent = run.parent
    if parent.local and not os.access(parent.local, os.W_OK):
        return run / CACHE
    return parent / CACHE


def data_key(experiment: Experiment) -> str:
    """Return a key that is equal for the trials that share their data."""
    distill, init_from = experiment.train.distill, experiment.train.init_from
    teacher = distill.teacher if distill else None
    initial_weights = init_from.model_dump(mode="json") if init_from else None
    data = data_of(experiment)
    text_model = getattr(data, "text_model", None)
    models = [teacher, initial_weights]
    return json.dumps([data.model_dump(mode="json"), text_model, models, _object_ids(experiment)])


def _object_ids(experiment: Experiment) -> list[int]:
    """Return the identities of the Python objects in the data's settings, which JSON lacks."""
    data = experiment.data
    parts: list[Any] = []
    for setting in (*data.sources().values(), data.transform, data.collate):
        if isinstance(setting, WithArguments):
            parts += dict(setting).values()
        else:
            parts.append(setting)
    return [id(part) for part in parts if not lossless.is_plain(part)]


class Datasets:
    def __init__(
        self,
        job: JobContext,
        engine: Any,
        submit: Callable[[Callable[[], None]], None],
        on_done: Callable[[], None],
    ) -> None:
        """`submit` has another thread run a preparation, and that thread then calls `on_done`."""
        self._job, self._engine = job, engine
        self._submit, self._on_done = submit, on_done
        self._preparing: dict[str, Future[Prepared]] = {}
        self._ready: dict[str, Ready] = {}
        self._fingerprints: dict[str, str] = {}

    def get(self, experiment: Experiment, trial: str | None) -> Ready | None:
        """Return the data, or None while it is being prepared.

        Raise what the preparation raised.
        """
        key = data_key(experiment)
        if key not in self._ready:
            if key not in self._preparing:
                self._preparing[key] = Future()
                self._submit(partial(self._prepare, experiment, self._preparing[key]))
            if not self._preparing[key].done():
                return None
            self._ready[key] = self._publish(key, self._preparing[key].result(), trial)
            del self._preparing[key]
        self._keep_as_newest(key)
        if trial:
            self._job.on_data(trial, experiment, self._ready[key].prepared)
        return self._ready[key]

    def close(self) -> None:
        for future in self._preparing.values():
            future.cancel()

    def _keep_as_newest(self, key: str) -> None:
        """Move a data set to the end, and drop those that were used longest ago."""
        self._ready[key] = self._ready.pop(key)
        for oldest in list(self._ready)[:-_KEPT_SETS]:
            del self._ready[oldest]

    def _prepare(self, experiment: Experiment, future: Future[Prepared]) -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            job = self._job
            future.set_result(prepare_for(job.journal, job.run, experiment, self._engine))
        except BaseException as error:
            future.set_exception(error)
        self._on_done()

    def _publish(self, key: str, prepared: Prepared, trial: str | None) -> Ready:
        if self._fingerprints.setdefault(key, prepared.fingerprint) != prepared.fingerprint:
            raise RunError("The data has changed since the first trial. Put it back, then resume.")
        _record_data(self._job.journal, prepared, trial)
        return Ready(prepared.fingerprint + key, prepared)


def prepare_for(journal: Journal, run: Folder, experiment: Experiment, engine: Any) -> Prepared:
    from orchestrator.data.prepare.cache import prepare

    return prepare(experiment, cache_for(run), engine=engine, format=journal.state.format)


def _record_data(journal: Journal, prepared: Prepared, trial: str | None) -> None:
    if prepared.fingerprint in journal.state.data:
        return
    journal.record(
        "data",
        fingerprint=prepared.fingerprint,
        first_trial=trial,
        rows=dict(prepared.rows),
        columns=list(prepared.columns),
        notes=[*prepared.split.sentences, *prepared.notes],
        leak=prepared.split.leak,
    )
    sizes = ", ".join(f"{rows:,} {split}" for split, rows in prepared.rows.items() if rows)
    folds = ""
    if prepared.other_folds:
        folds = f" in the first of {len(prepared.other_folds) + 1} folds"
    for note in [f"Rows{folds}: {sizes}.", *prepared.split.sentences, *prepared.notes]:
        journal.notice(note)
