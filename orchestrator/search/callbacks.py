"""The Tuner's callback: the user's own, and keeping what they log with the run."""

# The hooks of a CallbackList take keywords alone, unlike their declarations.
# mypy: disable-error-code="override, no-untyped-call"

import logging
import time
from typing import Any

from ray.tune.callback import Callback, CallbackList
from ray.tune.experiment import Trial

from orchestrator.runs import layout
from orchestrator.search.trials import REPEATED, NotSaved, TuneTrials
from orchestrator.storage import Folder

logger = logging.getLogger(__name__)

_COPY_SECONDS = 10


class Callbacks(NotSaved, CallbackList):
    def __init__(self, callbacks: list[Callback], trials: TuneTrials, run: Folder) -> None:
        super().__init__(callbacks)
        self._trials, self._logs = trials, run / layout.TUNE
        self._uncopied: set[Trial] = set()
        self._copied_at = time.monotonic()

    def on_trial_start(self, **info: Any) -> None:
        self._trials.go_on(info["trial"])
        super().on_trial_start(**info)

    def on_trial_result(self, **info: Any) -> None:
        if REPEATED not in info["result"]:
            super().on_trial_result(**info)
            self._uncopied.add(info["trial"])

    def on_trial_complete(self, **info: Any) -> None:
        """No relay raises, since Tune would then start a new process for the next trial."""
        failed = self._trials.has_failed(info["trial"].trial_id)
        (super().on_trial_error if failed else super().on_trial_complete)(**info)
        self._copy(info["trial"])

    def on_step_end(self, **info: Any) -> None:
        self._trials.pause_with_tune()
        super().on_step_end(**info)
        if time.monotonic() > self._copied_at + _COPY_SECONDS:
            for trial in list(self._uncopied):
                self._copy(trial)
            self._copied_at = time.monotonic()

    def on_experiment_end(self, **info: Any) -> None:
        super().on_experiment_end(**info)
        for trial in info["trials"]:  # some loggers write only now
            self._copy(trial)

    def get_state(self) -> None:
        pass

    def _copy(self, trial: Trial) -> None:
        """In the place of an earlier process's files, since its results were all told again."""
        self._uncopied.discard(trial)
        if len(self) and trial.last_result.get("step") and trial.local_path:
            written, kept = Folder.at(trial.local_path), self._logs / self._trials(trial)
            try:
                written.copy_to(kept)
                for name in set(kept.files()) - set(written.files()):
                    kept.remove(name)
            except OSError:  # a logger's own process may be moving its files
                logger.warning(f"The logs of {trial} could not be copied.", exc_info=True)
                self._uncopied.add(trial)
