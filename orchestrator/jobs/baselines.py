"""When a job fits baselines, and on which data: the leader's, and in the end the winner's."""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from orchestrator.baselines import has_baselines, process
from orchestrator.config.data import is_function
from orchestrator.config.experiment import Experiment
from orchestrator.config.train import LOSS_KEYS, TrainConfig
from orchestrator.jobs.signals import Signals
from orchestrator.runs.journal import Journal
from orchestrator.runs.state import Event
from orchestrator.runs.trial_state import TrialState
from orchestrator.worker.runners import runner_for

if TYPE_CHECKING:
    from orchestrator.baselines.fitting import Fitting
    from orchestrator.data.prepare.prepared import Prepared

PATIENCE_SECONDS = 30
"""The longest that a job waits for them at its end."""
_POLL_SECONDS = 0.1
_RANKING_SECONDS = 2
_SCORING_KEYS = {*LOSS_KEYS, "metrics"}
"""The settings of `train` that change what baselines score. Other trials share theirs."""


def warm_up(experiment: Experiment) -> None:
    """For a job that is about to begin, if its settings are enough to tell that it has a table."""
    if not runner_for(experiment).has_data or experiment.data.transform or experiment.data.collate:
        return
    if experiment.data.inferred_kind() == "table":
        process.warm_up()


class Baselines:
    """All calls come from the thread that records in the journal. Only `finish` waits."""

    def __init__(self, journal: Journal, signals: Signals) -> None:
        self._journal, self._state, self._signals = journal, journal.state, signals
        self._offered: dict[str, tuple[Callable[[], Prepared], TrainConfig, str]] = {}
        self._tried: set[str] = set()
        self._running: tuple[str, Fitting] | None = None
        self._first: TrialState | None = None
        self._ranking_due = 0.0
        journal.listeners.append(self._hear)

    def offer(self, trial: str, experiment: Experiment, prepared: Prepared) -> None:
        """The trial is about to use this data."""
        splits = (prepared.splits.get(name) for name in ("validation", "test"))
        if not has_baselines(prepared.info) or not any(own and own.rows for own in splits):
            return
        scoring = experiment.train.model_dump(mode="json", include=_SCORING_KEYS)
        described = json.dumps([prepared.fingerprint, scoring], sort_keys=True)
        key = hashlib.sha256(described.encode()).hexdigest()[:16]
        if key not in self._offered:
            if prepared.info.kind == "table" and not self._offered and self._is_missing(key):
                process.warm_up()
            data = _without_ray(prepared)
            self._offered[key] = lambda: data, experiment.train, prepared.info.kind
        if self._state.trials[trial].baselines != key:
            self._journal.record("compared", trial=trial, baselines=key)

    def tick(self) -> None:
        """Records what is ready, and turns to the leader. Nothing begins before a trial has."""
        if self._running and self._running[1].wait(0):
            self._record()
        if self._first and not self._running and time.monotonic() > self._ranking_due:
            self._ranking_due = time.monotonic() + _RANKING_SECONDS
            if any(map(self._is_missing, self._offered)):
                self._begin((self._state.best or self._first).baselines)

    def finish(
        self,
        winner: TrialState,
        experiment: Experiment,
        prepare: Callable[[], Prepared],
        tick: Callable[[], None],
    ) -> None:
        """Waits for the winner's. `prepare` is for a resume in which it has not run."""
        if not (key := winner.baselines):
            return
        if key not in self._offered and _is_read_without_ray(experiment):
            self._offered[key] = prepare, experiment.train, experiment.data.inferred_kind()
        if self._running and self._running[0] != key:
            self.close()
        if not self._running:
            self._begin(key)
        if self._running:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not self._running[1].wait(_POLL_SECONDS):
                if self._signals.received or time.monotonic() > deadline:
                    break
                tick()
            self._record()

    def close(self) -> None:
        if self._running:
            self._running[1].close()
        self._running = None

    def _hear(self, event: Event) -> None:
        if event["event"] == "started":
            self._first = self._first or self._state.trials[event["trial"]]

    def _is_missing(self, key: str) -> bool:
        """Those that failed or were cut short are tried again at each resume."""
        return key not in self._tried and not self._state.baselines.get(key, {}).get("whole")

    def _begin(self, key: str | None) -> None:
        if key and key in self._offered and self._is_missing(key) and not self._signals.received:
            from orchestrator.baselines.fitting import Fitting

            self._running = key, Fitting(*self._offered[key])

    def _record(self) -> None:
        assert self._running
        key, fitting = self._running
        self._tried.add(key)
        self._journal.record("baselines", baselines=key, **fitting.outcome())
        self.close()


def _without_ray(prepared: Prepared) -> Prepared:
    """Read from its shards, it holds nothing in the object store and outlives the cluster."""
    others = [_without_ray(fold) for fold in prepared.other_folds]
    return replace(prepared, engine="local", held={}, other_folds=others)


def _is_read_without_ray(experiment: Experiment) -> bool:
    """A function may well return a Ray dataset."""
    from orchestrator.data.kinds.sources import is_ray_dataset

    return not any(is_function(s) or is_ray_dataset(s) for s in experiment.data.sources().values())
