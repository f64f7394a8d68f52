"""Where a trial goes when it is on no slot: into line, to a pause, or to its end."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from orchestrator.config.experiment import Experiment
from orchestrator.control.commands import Command, PrepareData
from orchestrator.control.search import Search
from orchestrator.control.sizing import Packing
from orchestrator.control.trials import Phase, Trial, Trials
from orchestrator.errors import OrchestratorError
from orchestrator.failure import Failure
from orchestrator.runs.recorder import Recorder
from orchestrator.training.contract import Outcome
from orchestrator.worker.runners import runner_for

STOPPED_ON_REQUEST = "It was stopped by `orchestrator stop`."
_MOST_EQUAL_FAILURES = 3
"""The job ends when so many trials have failed in one way before any has had a validation."""


class Lifecycle:
    """The part of the controller that queues, pauses, retries and ends trials."""

    def __init__(
        self,
        experiment: Experiment,
        trials: Trials,
        search: Search,
        packing: Packing | None,
        log: Recorder,
        send: Callable[[Command], None],
    ) -> None:
        self._max_failures = experiment.scaling.max_failures
        self._has_model = runner_for(experiment).has_data
        self._trials, self._search, self._packing = trials, search, packing
        self._log, self._send = log, send
        self.signalled = False
        self.error: OrchestratorError | None = None
        """Why the job cannot go on. Its trials leave as after a signal."""

    @property
    def is_interrupted(self) -> bool:
        return self.signalled or self.error is not None

    def route(self, trial: Trial) -> None:
        """Decide what comes next for a trial that is on no slot and waits for no verdict."""
        if trial.verdict == "stop":
            self._search.conclude(trial)
        if self.can_end_as_it_stands(trial):
            self.end_as_it_stands(trial)
        elif trial.verdict == "pause" and not trial.record.stop_requested:
            if trial.phase is not Phase.PAUSED:
                self._trials.move(trial, Phase.PAUSED)
        elif trial.phase not in (Phase.PREPARING, Phase.QUEUED):
            self._trials.move(trial, Phase.PREPARING)
            self._send(PrepareData(trial.key))

    def can_end_as_it_stands(self, trial: Trial) -> bool:
        """Whether it can end now.

        Otherwise it goes to a slot once more, for a model that fits its record.
        """
        record = trial.record
        if trial.action == "test":
            return False
        checkpointed = record.is_checkpoint_current
        if record.stop_requested:
            return checkpointed or not record.verdicts or not self._has_model
        return checkpointed and trial.verdict == "stop"

    def end_as_it_stands(self, trial: Trial) -> None:
        record = trial.record
        self._end(trial, Outcome("stopped", record.steps, record.best_step, record.metrics))

    def _end(self, trial: Trial, outcome: Outcome) -> None:
        if trial.record.stop_requested and outcome.status in ("interrupted", "stopped"):
            outcome = replace(outcome, status="stopped", reason=STOPPED_ON_REQUEST)
        fields = vars(outcome) | {"metrics": dict(outcome.metrics)}
        self._log.record("ended", trial=trial.key, **fields)
        self._search.conclude(trial, failed=outcome.status == "diverged")
        self._trials.move(trial, Phase.ENDED)

    def on_done(self, trial: Trial, result: Any) -> None:
        if trial.action == "test":
            self._log.record("tested", trial=trial.key, **vars(result))
            self._trials.move(trial, Phase.ENDED)
        elif result.status != "interrupted" or trial.record.stop_requested:
            self._end(trial, result)
        elif self.met_memory_cap(result):
            self._record_pause(trial, reason=result.reason, steps=result.steps)
            self._search.conclude(trial, failed=True)
            self._trials.move(trial, Phase.HELD)
        else:
            self.retry(trial, steps=result.steps)

    def on_failed(self, trial: Trial, failure: Failure, gpus: float = 0) -> None:
        """Handle a failure of the trial itself, which another try would repeat."""
        packing = self._packing
        if trial.action == "test":
            self.error = failure.as_error("Scoring the test split failed:\n")
            self._trials.move(trial, Phase.ENDED)
        elif failure.cause == "storage" or failure.ends_job:
            self.error = failure.as_error()
            self.retry(trial)
        elif gpus and packing and packing.overflowed(trial.key, failure, gpus):
            self._log.notice(
                f"Trial {trial.key}: it ran out of GPU memory beside other trials. It goes on "
                "with a card to itself."
            )
            self.retry(trial)
        else:
            self._log.record("failed", trial=trial.key, error=str(failure), cause=failure.cause)
            self._search.conclude(trial, failed=True)
            self._trials.move(trial, Phase.ENDED)
            if self._is_hopeless(failure):
                self.error = failure.as_error()

    def _is_hopeless(self, failure: Failure) -> bool:
        trials = self._log.state.searched
        if not failure.of_every_trial or any(trial.verdicts for trial in trials):
            return False
        equal_failures = sum(trial.error == str(failure) for trial in trials)
        return equal_failures >= min(_MOST_EQUAL_FAILURES, self._log.state.planned)

    def on_lost(self, trial: Trial, reason: str) -> None:
        """Retry a trial whose worker died or hung, up to `scaling.max_failures` times."""
        limit = self._max_failures
        count = 1 + (trial.test_losses if trial.action == "test" else trial.record.losses)
        if self.is_interrupted:
            self.retry(trial)
        elif count > limit:
            text = f"Given up, as scaling.max_failures is {limit}: {reason}."
            self.on_failed(trial, Failure(text, cause="machine"))
        else:
            trial.test_losses = count
            text = f"{reason}. It goes on with new workers (failure {count} of at most {limit})."
            self.retry(trial, reason=text, lost=True)

    def retry(self, trial: Trial, **pause: Any) -> None:
        """Let a trial that has left its slot before its end go on from its checkpoint."""
        self._record_pause(trial, **pause)
        if trial.validation:
            self._trials.move(trial, Phase.ORPHANED)
        else:
            self.route(trial)

    def _record_pause(self, trial: Trial, **fields: Any) -> None:
        if trial.action == "train":
            fields = {"reason": None, "lost": False, **fields}
            self._log.record("paused", trial=trial.key, **fields)

    def met_memory_cap(self, result: Any) -> bool:
        """Whether the trial left for `train.max_memory_mb`.

        No other interruption has a reason. The worker's process stays that large.
        """
        if self.is_interrupted or not isinstance(result, Outcome):
            return False
        return result.status == "interrupted" and bool(result.reason)
