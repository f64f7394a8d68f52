"""Fitting baselines beside a job's trials: on the leader's data, and in the end the winner's."""

from __future__ import annotations

import hashlib
import json
import time
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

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
"""A job waits at most this long for its baselines at its end."""
_POLL_SECONDS = 0.1
_RANKING_SECONDS = 2
_SCORING_KEYS = {*LOSS_KEYS, "metrics"}
"""The settings of `train` that change what baselines score. Other trials share theirs."""


def warm_up(experiment: Experiment) -> None:
    """Start the baselines' process early, if the settings show that the data is a table."""
    if not runner_for(experiment).has_data or experiment.data.transform or experiment.data.collate:
        return
    if experiment.data.inferred_kind() == "table":
        process.warm_up()


class _RunningFit(NamedTuple):
    key: str
    fitting: Fitting


class Baselines:
    """The baselines of one job. Call it from the journal's thread. Only `finish` blocks."""

    def __init__(self, journal: Journal, signals: Signals) -> None:
        self._journal, self._state, self._signals = journal, journal.state, signals
        self._offered: dict[str, tuple[Callable[[], Prepared], TrainConfig, str]] = {}
        self._tried: set[str] = set()
        self._running: _RunningFit | None = None
        self._first_started: TrialState | None = None
        self._ranking_due = 0.0
        journal.listeners.append(self._on_event)

    def offer(self, trial: str, experiment: Experiment, prepared: Prepared) -> None:
        """Register the data that a trial is about to use, so that baselines can be fitted on it."""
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
        """Record a finished fit and start the leader's. No fit starts before a trial has."""
        if self._running and self._running.fitting.wait(0):
            self._record()
        if self._first_started and not self._running and time.monotonic() > self._ranking_due:
            self._ranking_due = time.monotonic() + _RANKING_SECONDS
            if any(map(self._is_missing, self._offered)):
                self._begin((self._state.best or self._first_started).baselines)

    def finish(
        self,
        winner: TrialState,
        experiment: Experiment,
        prepare: Callable[[], Prepared],
        tick: Callable[[], None],
    ) -> None:
        """Wait for the winner's baselines. `prepare` gives its data if it ran before a resume."""
        if not (key := winner.baselines):
            return
        if key not in self._offered and _is_read_without_ray(experiment):
            self._offered[key] = prepare, experiment.train, experiment.data.inferred_kind()
        if self._running and self._running.key != key:
            self.close()
        if not self._running:
            self._begin(key)
        if self._running:
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not self._running.fitting.wait(_POLL_SECONDS):
                if self._signals.received or time.monotonic() > deadline:
                    break
                tick()
            self._record()

    def close(self) -> None:
        if self._running:
            self._running.fitting.close()
        self._running = None

    def _on_event(self, event: Event) -> None:
        if event["event"] == "started" and self._first_started is None:
            self._first_started = self._state.trials[event["trial"]]

    def _is_missing(self, key: str) -> bool:
        """Return whether these baselines are still needed. Each resume retries incomplete ones."""
        return key not in self._tried and not self._state.baselines.get(key, {}).get("whole")

    def _begin(self, key: str | None) -> None:
        if key and key in self._offered and self._is_missing(key) and not self._signals.received:
            from orchestrator.baselines.fitting import Fitting

            self._running = _RunningFit(key, Fitting(*self._offered[key]))

    def _record(self) -> None:
        assert self._running
        key, fitting = self._running
        self._tried.add(key)
        self._journal.record("baselines", baselines=key, **fitting.outcome())
        self.close()


def _without_ray(prepared: Prepared) -> Prepared:
    """Return the data as read from its shards, so that it outlives the cluster."""
    others = [_without_ray(fold) for fold in prepared.other_folds]
    return replace(prepared, engine="local", held={}, other_folds=others)


def _is_read_without_ray(experiment: Experiment) -> bool:
    """Return whether no source is a Ray dataset, or a function that might return one."""
    from orchestrator.data.kinds.sources import is_ray_dataset

    return not any(is_function(s) or is_ray_dataset(s) for s in experiment.data.sources().values())
