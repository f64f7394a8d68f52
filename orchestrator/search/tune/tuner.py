"""The controller's end of the Tuner. The journal is the only record, so a resume has a new one."""

import contextlib
import logging
import queue
import tempfile
import threading
from collections.abc import Callable, Mapping
from typing import Any

from ray import tune
from ray.exceptions import RayError
from ray.tune.schedulers import TrialScheduler

from orchestrator import environment
from orchestrator.config.experiment import Experiment
from orchestrator.errors import RunError
from orchestrator.runs import layout
from orchestrator.runs.state import JobState
from orchestrator.search.components import build_callbacks, build_scheduler
from orchestrator.search.messages import (
    Announce,
    Decided,
    Dismissed,
    FromScheduler,
    Report,
    Retire,
    SchedulerEnded,
    SchedulerIdle,
    ToScheduler,
)
from orchestrator.search.planner import may_pause
from orchestrator.search.replay import Replay, Result
from orchestrator.search.schedulers import open_scheduler
from orchestrator.search.tune.hooks import (
    AnnouncedTrials,
    Callbacks,
    ReportingScheduler,
)
from orchestrator.search.tune.relay import Relay
from orchestrator.search.tune.scheduler import OwnScheduler
from orchestrator.search.tune.trials import (
    Added,
    Awaited,
    Close,
    Idle,
    Post,
    ToTuner,
    TuneTrials,
    final_result,
    name_of,
)
from orchestrator.storage import Folder

_TUNE_VARIABLES = {
    "RAY_AIR_NEW_OUTPUT": "0",  # or else Tune prints its own settings to the log, even if silent
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_GLOBAL_CHECKPOINT_S": "1e9",  # Tune's own snapshots are never read
    "TUNE_MAX_PENDING_TRIALS_PG": "10000",  # the controller knows how many there is room for
    "TUNE_RESULT_BUFFER_LENGTH": "1",  # a worker may be waiting for the verdict
}
Letter = tuple[str, Result]
"""A result, and the queue of the relay that is to return it."""


class TunerThread:
    """Only the controller's thread calls its methods."""

    def __init__(
        self,
        experiment: Experiment,
        state: JobState,
        replay: Replay,
        run: Folder,
        mailbox: Any,
        relay_resources: Mapping[str, float],
        post: Post,
    ) -> None:
        self._post = post
        self._messages: queue.SimpleQueue[ToTuner] = queue.SimpleQueue()
        self._sent = 0
        self._open: dict[str, Result] = {}
        """The last result of each trial that has yet to end in Tune."""
        self._may_pause = may_pause(experiment)
        self._unknown_to_scheduler: set[str] = set()
        self._held: dict[str, list[Letter]] = {}

        def send_result(key: str, result: Result) -> None:
            mailbox.put.remote([(name_of(key), result)])

        trials = TuneTrials(self._messages, post, send_result, self._may_pause)
        self._stack = contextlib.ExitStack()
        self._stack.enter_context(environment.variables(**_TUNE_VARIABLES))
        scratch = self._stack.enter_context(tempfile.TemporaryDirectory())
        relay = tune.with_parameters(Relay, mailbox=mailbox)
        callbacks: list[tune.Callback] = []
        if experiment.sweep.callbacks or self._may_pause:  # With any, Tune imports MLflow.
            users_callbacks = build_callbacks(experiment.sweep)
            callbacks.append(Callbacks(users_callbacks, trials, run / layout.TUNE))
        tuner = tune.Tuner(
            tune.with_resources(relay, tune.PlacementGroupFactory([dict(relay_resources)])),
            tune_config=tune.TuneConfig(
                search_alg=AnnouncedTrials(trials),
                scheduler=_scheduler(experiment, state, replay, trials),
                num_samples=-1,
                reuse_actors=True,
                trial_name_creator=trials,
                trial_dirname_creator=trials,
            ),
            run_config=tune.RunConfig(
                name=f"sweep-{state.id[:8]}",
                storage_path=scratch,
                callbacks=callbacks,
                # A trial's own failure is no error of its relay, and others end the job.
                failure_config=tune.FailureConfig(fail_fast="raise"),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        )
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._fit, args=(tuner, trials), name="tuner")
        self._thread.daemon = True
        self._thread.start()

    def send(self, command: ToScheduler) -> list[Letter]:
        """Pass a command to the Tuner, and return the letters for the mailbox."""
        self._sent += 1
        if isinstance(command, Report):
            self._messages.put(Awaited(command.trial))
            self._open[command.trial] = command.result
            letter = name_of(command.trial), command.result
            # HyperBand would halve a bracket too soon if it saw this before the next trial.
            if self._unknown_to_scheduler:
                self._held.setdefault(command.trial, []).append(letter)
                return []
            return [letter]
        self._messages.put(command)
        if isinstance(command, Announce):
            self._open[command.trial] = command.earlier[-1] if command.earlier else {}
            if self._may_pause:
                self._unknown_to_scheduler.add(command.trial)
            return [(name_of(command.trial), result) for result in command.earlier]
        if isinstance(command, Retire):
            self._open.pop(command.trial, None)
            held = self._held.pop(command.trial, [])
            return [*held, (name_of(command.trial), final_result(command.last))]
        return []

    def on_posted(
        self, item: Added | Idle | FromScheduler | list[FromScheduler]
    ) -> tuple[list[FromScheduler], list[Letter]]:
        """Convert a post of the Tuner to events for the controller, and letters for the mailbox."""
        if isinstance(item, Idle):
            if item.messages != self._sent:  # It has had more to do since.
                return [], []
            return [SchedulerIdle()], []
        if not isinstance(item, Added):
            answers = item if isinstance(item, list) else [item]
            self._forget_ended(answers)
            return answers, []
        self._unknown_to_scheduler.remove(item.trial)
        if self._unknown_to_scheduler:
            return [], []
        held, self._held = self._held, {}
        return [], [letter for letters in held.values() for letter in letters]

    def _forget_ended(self, answers: list[FromScheduler]) -> None:
        for answer in answers:
            if isinstance(answer, Dismissed) or (
                isinstance(answer, Decided) and answer.verdict == "stop"
            ):
                self._open.pop(answer.trial, None)

    def end_trials(self) -> list[Letter]:
        """End the open trials. Return the letters to send before `join` is called."""
        self._messages.put(Close())
        return [(name_of(key), final_result(last)) for key, last in self._open.items()]

    def join(self, meanwhile: Callable[[], None]) -> None:
        """Wait for the Tuner, and raise its error, such as a callback's at a last result."""
        with self._stack:
            while self._thread.is_alive():
                meanwhile()
        if self._error:
            raise self._error

    def _fit(self, tuner: tune.Tuner, trials: TuneTrials) -> None:
        try:
            # At its end Tune warns of each trial that has no log files.
            with environment.log_level("ray.tune.analysis.experiment_analysis", logging.ERROR):
                tuner.fit()
        except RayError as error:
            self._error = RunError(f"A process of Ray Tune was lost. Resume the job. {error}")
        except BaseException as error:
            self._error = error
        if self._error:
            self._post(self._error)
        elif not trials.search_is_over:
            self._post(SchedulerEnded())
        else:
            self._post(None)  # It only wakes the controller's thread.


def _scheduler(
    experiment: Experiment, state: JobState, replay: Replay, trials: TuneTrials
) -> TrialScheduler:
    sweep = experiment.sweep
    if sweep.tune_scheduler:
        inner = build_scheduler(sweep, state.objectives)
        return ReportingScheduler(inner, trials, state.metric, replay.steps)
    return OwnScheduler(open_scheduler(experiment, state, replay), trials)
