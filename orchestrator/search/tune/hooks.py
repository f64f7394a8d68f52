"""The searcher, the scheduler and the callback that the Tuner is given."""

# The hooks of a CallbackList take keywords alone, unlike their declarations.
# mypy: disable-error-code="override, no-untyped-call"

import logging
import math
import time
from collections.abc import Sequence
from typing import Any

from ray.tune.callback import Callback, CallbackList
from ray.tune.experiment import Trial
from ray.tune.schedulers import (
    HyperBandScheduler,
    MedianStoppingRule,
    TrialScheduler,
)
from ray.tune.search import Searcher

from orchestrator.search.components import cannot_pause
from orchestrator.search.messages import SearcherCalled
from orchestrator.search.replay import MetricWatch, Result, Step
from orchestrator.search.tune.trials import REPEATED, NotSaved, TuneTrials
from orchestrator.storage import Folder

logger = logging.getLogger(__name__)

_COPY_SECONDS = 10


class AnnouncedTrials(NotSaved, Searcher):
    """Suggests the trials that the controller has drawn."""

    def __init__(self, trials: TuneTrials) -> None:
        super().__init__()
        self._trials = trials

    def suggest(self, trial_id: str) -> Any:
        """None means "not now". Tune keeps no relay for a paused trial once a search is over."""
        trials = self._trials
        trials.receive()
        while not (trials.open or trials.announced or trials.search_is_over):
            trials.receive(wait=True)  # Without a trial, Tune would sleep for a second.
        if not trials.announced:
            return None if trials.open else self.FINISHED
        if trials.awaits_relay() or (trials.closing and len(trials.live) >= trials.most_live):
            return None
        announced = trials.announced.popleft()
        trials.keys[trial_id] = announced.trial
        return dict(announced.params)

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        pass

    def on_pause(self, trial_id: str) -> None:
        self._trials.post(SearcherCalled("on_pause", self._trials.keys[trial_id]))

    def on_unpause(self, trial_id: str) -> None:
        self._trials.post(SearcherCalled("on_unpause", self._trials.keys[trial_id]))


class ReportingScheduler(NotSaved, TrialScheduler):
    """Passes on the verdicts of one of Tune's schedulers. `past` is first replayed to it."""

    def __init__(
        self, inner: TrialScheduler, trials: TuneTrials, metric: str, past: Sequence[Step]
    ) -> None:
        super().__init__()
        self._inner: Any = inner
        self._trials, self._first_metric = trials, metric
        self._inner_metric = MetricWatch(inner.metric, "sweep.scheduler")
        # HyperBand would let each ended trial use up a bracket, so it starts new ones.
        self._past = () if isinstance(inner, HyperBandScheduler) else past
        self._stopping: Trial | None = None
        """The trial that Tune is ending for the result that it has just had."""

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        return True

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        past, self._past = self._past, ()
        self._replay(past, tune_controller, trial.trainable_name)
        self._inner.on_trial_add(tune_controller, trial)
        self._trials.on_added(trial)

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: Result) -> str:
        self._trials.judged[self._trials.key_of(trial)] = result
        decision = self._ask(tune_controller, trial, result)
        if decision in (self.PAUSE, self.NOOP) and not self._trials.may_pause:
            if not isinstance(self._inner, MedianStoppingRule):  # which only offers others a turn
                raise cannot_pause(self._inner)
            decision = self.CONTINUE
        if decision == self.CONTINUE:
            self._trials.decide(trial, "continue")
        self._stopping = trial if decision == self.STOP else None
        return decision

    def on_trial_complete(self, tune_controller: Any, trial: Trial, result: Result) -> None:
        awaiting_result = trial is not self._stopping and REPEATED not in result
        self._trials.on_ended(trial, awaiting_result)
        if self._trials.has_failed(trial) or not self._is_usable(result):
            self._inner.on_trial_error(tune_controller, trial)
        elif not self._trials.is_abandoned(trial):
            self._inner.on_trial_complete(tune_controller, trial, result)

    def on_trial_remove(self, tune_controller: Any, trial: Trial) -> None:
        self._trials.on_ended(trial, awaiting_result=False)
        if not self._trials.is_abandoned(trial):
            self._inner.on_trial_remove(tune_controller, trial)

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        """Tune starts new trials by itself. It would also go on with paused ones without end."""
        trials = self._trials
        if not trials.may_pause:
            return None
        paused = {key: t for key, t in trials.open.items() if t.status == Trial.PAUSED}
        if not paused or len(trials.live) >= trials.most_live:
            return None
        if not trials.search_is_over:
            chosen: Trial | None = self._inner.choose_trial_to_run(tune_controller)
            if chosen in paused.values():
                return chosen
            if trials.live or trials.announced:
                return None
        # One that was paused at its very end is kept until now, since HyperBand still counts it.
        over = [t for key, t in paused.items() if trials.search_is_over or key in trials.retired]
        for trial in over:
            tune_controller.stop_trial(trial)
        if not over:
            trials.report_idle()
        return None

    def debug_string(self) -> str:
        return ""

    def _ask(self, controller: Any, trial: Trial, result: Result) -> str:
        if not self._is_usable(result):
            return self.STOP
        if not self._inner_metric.is_in(result):
            return self.CONTINUE
        return str(self._inner.on_trial_result(controller, trial, result))

    def _is_usable(self, result: Result) -> bool:
        """Tune's ASHA would never stop a NaN, and an infinity would spoil its cutoff."""
        return math.isfinite(result.get(self._first_metric, math.nan))

    def _replay(self, past: Sequence[Step], controller: Any, trainable: str) -> None:
        """Replay the trials that earlier processes ended.

        Unfinished ones come through the Tuner.
        """
        stubs: dict[str, Trial] = {}
        stopped = set()
        for what, key, params, result in past:
            if what == "result" and key not in stopped:
                if key not in stubs:
                    stubs[key] = Trial(trainable, config=params, stub=True)
                    stubs[key].set_status(Trial.TERMINATED)
                    self._inner.on_trial_add(controller, stubs[key])
                if self._ask(controller, stubs[key], dict(result)) == self.STOP:
                    stopped.add(key)
            elif what in ("failed", "ended") and (stub := stubs.pop(key, None)):
                if what == "failed" or not self._is_usable(result):
                    self._inner.on_trial_error(controller, stub)
                else:
                    self._inner.on_trial_complete(controller, stub, dict(result))


class Callbacks(NotSaved, CallbackList):
    """Runs the user's callbacks, and copies what they log to `logs`."""

    def __init__(self, callbacks: list[Callback], trials: TuneTrials, logs: Folder) -> None:
        super().__init__(callbacks)
        self._trials, self._logs = trials, logs
        self._uncopied: set[Trial] = set()
        self._copied_at = time.monotonic()

    def on_trial_start(self, **info: Any) -> None:
        self._trials.on_started(info["trial"])
        super().on_trial_start(**info)

    def on_trial_result(self, **info: Any) -> None:
        if REPEATED not in info["result"]:
            super().on_trial_result(**info)
            self._uncopied.add(info["trial"])

    def on_trial_complete(self, **info: Any) -> None:
        """No relay raises, since Tune would then start a new process for the next trial."""
        if self._trials.has_failed(info["trial"]):
            super().on_trial_error(**info)
        else:
            super().on_trial_complete(**info)
        self._copy(info["trial"])

    def on_step_end(self, **info: Any) -> None:
        self._trials.notice_pauses()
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
        """Copy a trial's logs over those of an earlier process, since its results were replayed."""
        self._uncopied.discard(trial)
        if len(self) and trial.last_result.get("step") and trial.local_path:
            written, kept = (
                Folder.at(trial.local_path),
                self._logs / self._trials(trial),
            )
            try:
                written.copy_to(kept)
                for name in set(kept.files()) - set(written.files()):
                    kept.remove(name)
            except OSError:  # a logger's own process may be moving its files
                logger.warning(f"The logs of {trial} could not be copied.", exc_info=True)
                self._uncopied.add(trial)
