"""The Tuner's scheduler: ASHA or the user's, with its verdicts passed on to the slots."""

import math
from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import HyperBandScheduler, MedianStoppingRule, TrialScheduler

from orchestrator.search.components import cannot_pause
from orchestrator.search.planner import Planner
from orchestrator.search.replay import Replay, Result
from orchestrator.search.trials import NotSaved, TuneTrials


class JournalScheduler(NotSaved, TrialScheduler):
    """`own` says that `scheduler` is ours, and takes further scores of a trial that it stopped."""

    def __init__(
        self,
        planner: Planner,
        trials: TuneTrials,
        scheduler: TrialScheduler,
        replay: Replay,
        own: bool,
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._planner, self._trials, self._replay, self._own = planner, trials, replay, own
        self._inner: Any = scheduler
        if scheduler.metric is None:
            scheduler.set_search_properties(planner.state.metric, planner.state.mode)
        # HyperBand would let each ended trial use up a bracket, so it starts new ones.
        self._untold = [] if isinstance(scheduler, HyperBandScheduler) else replay.steps

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        return True

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        self._tell_ended_trials(tune_controller, trial.trainable_name)
        self._inner.on_trial_add(tune_controller, trial)
        self._trials.added(trial, self._replay.results[self._trials.ours[trial.trial_id].key])

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: Result) -> str:
        decision = self._ask(tune_controller, trial, result)
        if decision in (self.PAUSE, self.NOOP) and not self._planner.can_pause:
            if not isinstance(self._inner, MedianStoppingRule):  # which only offers others a turn
                raise cannot_pause(self._inner)
            decision = self.CONTINUE
        recorded = self._trials.ours[trial.trial_id].verdicts.get(result["step"])
        if recorded is not None and self._own:  # it stands, though ASHA knows more by now
            decision = self.CONTINUE if recorded else self.STOP
        elif recorded is False or (recorded is None and self._planner.out_of_time()):
            decision = self.STOP
        self._trials.judged(trial, decision == self.CONTINUE)
        return decision

    def on_trial_complete(self, tune_controller: Any, trial: Trial, result: Result) -> None:
        self._trials.ended(trial)
        if self._trials.has_failed(trial.trial_id) or not self._is_usable(result):
            self._inner.on_trial_error(tune_controller, trial)
        elif not self._trials.closing:
            self._inner.on_trial_complete(tune_controller, trial, result)

    def on_trial_remove(self, tune_controller: Any, trial: Trial) -> None:
        self._trials.ended(trial)
        if not self._trials.closing:
            self._inner.on_trial_remove(tune_controller, trial)

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        """Tune starts new trials by itself. It would also go on with paused ones without end."""
        trials = self._trials
        if not (paused := [t for t in trials.open.values() if t.status == Trial.PAUSED]):
            return None
        if not (trials.closing or self._planner.out_of_time()):
            if not trials.has_room(for_paused=True):
                return None
            chosen: Trial | None = self._inner.choose_trial_to_run(tune_controller)
            if chosen in paused:
                return chosen
            if trials.live or trials.queue.running or trials.queue.waiting:
                return None
            self._planner.notice("The scheduler goes on with no paused trial, so they are stopped.")
        for trial in paused:
            tune_controller.stop_trial(trial)
        return None

    def debug_string(self) -> str:
        return ""

    def _ask(self, controller: Any, trial: Trial, result: Result) -> str:
        if not self._is_usable(result):
            return self.STOP
        if not self._trials.holds(result, self._inner.metric, "sweep.scheduler"):
            return self.CONTINUE
        return str(self._inner.on_trial_result(controller, trial, result))

    def _is_usable(self, result: Result) -> bool:
        """ASHA would never stop a NaN, and an infinity would spoil its cutoff."""
        return math.isfinite(result.get(self._planner.state.metric, math.nan))

    def _tell_ended_trials(self, controller: Any, trainable: str) -> None:
        """Those of earlier processes, once. Unfinished ones tell their own, through the Tuner."""
        steps, self._untold = self._untold, []
        told: dict[str, Trial] = {}
        stopped = set()
        for what, ours, result in steps:
            if what == "result" and ours.key not in stopped:
                if ours.key not in told:
                    told[ours.key] = Trial(trainable, config=ours.params, stub=True)
                    told[ours.key].set_status(Trial.TERMINATED)
                    self._inner.on_trial_add(controller, told[ours.key])
                decision = self._ask(controller, told[ours.key], result)
                if decision == self.STOP and not self._own:
                    stopped.add(ours.key)
            elif what in ("failed", "ended") and (trial := told.pop(ours.key, None)):
                if what == "failed" or not self._is_usable(result):
                    self._inner.on_trial_error(controller, trial)
                else:
                    self._inner.on_trial_complete(controller, trial, result)
