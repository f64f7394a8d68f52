"""One of our own schedulers, as a scheduler of Tune."""

from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import TrialScheduler

from orchestrator.search.messages import (
    Announce,
    Decided,
    Dismissed,
    Finish,
    FromScheduler,
    Promoted,
    Report,
    ToScheduler,
)
from orchestrator.search.replay import Result
from orchestrator.search.schedulers import Scheduler
from orchestrator.search.tune.trials import NotSaved, TuneTrials


class OwnScheduler(NotSaved, TrialScheduler):
    """It posts the answers to the controller, and then has Tune's trials follow them.

    A paused trial's checkpoint is in its own folder, so Tune saves and restores nothing.
    """

    def __init__(self, inner: Scheduler, trials: TuneTrials) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._inner, self._trials = inner, trials
        self._replaying: dict[str, Announce] = {}
        """Each of these is answered when its last earlier result has come through."""
        self._to_resume: list[str] = []
        trials.on_message = self._on_message

    def set_search_properties(self, metric: str | None, mode: str | None, **spec: Any) -> bool:
        return True

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        self._trials.on_added(trial)

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: Result) -> str:
        self._trials.receive()
        key = self._trials.key_of(trial)
        self._trials.awaited.discard(key)
        message: ToScheduler = Report(key, result)
        if announced := self._replaying.get(key):
            if result["step"] != announced.earlier[-1]["step"]:
                return self.CONTINUE
            message = self._replaying.pop(key)
        answers = self._inner.answer(message)
        verdict = next(a.verdict for a in answers if isinstance(a, Decided) and a.trial == key)
        # The controller's next trial is to have the relay that this one frees.
        self._pass_on(answers, wait=verdict != "continue" and not self._trials.closing)
        dismissed = [answer.trial for answer in answers if isinstance(answer, Dismissed)]
        for other in dismissed:
            if other != key:
                tune_controller.stop_trial(self._trials.open[other])
        if verdict == "stop" or key in dismissed:
            return self.STOP
        if verdict == "pause":
            tune_controller.pause_trial(trial, should_checkpoint=False)
            return self.NOOP
        return self.CONTINUE

    def on_trial_complete(self, tune_controller: Any, trial: Trial, result: Result) -> None:
        self.on_trial_remove(tune_controller, trial)

    def on_trial_remove(self, tune_controller: Any, trial: Trial) -> None:
        self._trials.open.pop(self._trials.key_of(trial), None)

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        """A promoted trial trains at once, and gets a relay by the time that it has a result."""
        trials = self._trials
        paused = {key: trial for key, trial in trials.open.items() if trial.status == Trial.PAUSED}
        for key in list(paused):
            if trials.search_is_over or key in trials.retired:
                tune_controller.stop_trial(paused.pop(key))
        self._to_resume = [key for key in self._to_resume if key in paused]
        if trials.awaits_relay():
            return None
        has_room = len(trials.live) < trials.most_live
        awaited = [key for key in paused if key in trials.awaited]
        chosen = awaited or (self._to_resume if has_room else [])
        return paused[chosen[0]] if chosen else None

    def debug_string(self) -> str:
        return ""

    def _on_message(self, message: ToScheduler) -> None:
        if isinstance(message, Announce) and message.earlier:
            self._replaying[message.trial] = message
            return
        if isinstance(message, Finish):
            self._to_resume += message.trials
        self._pass_on(self._inner.answer(message), wait=False)

    def _pass_on(self, answers: list[FromScheduler], wait: bool) -> None:
        decided = {answer.trial for answer in answers if isinstance(answer, Decided)}
        for answer in answers:
            if isinstance(answer, Promoted) and answer.trial not in decided:
                self._to_resume.append(answer.trial)
        if answers:
            self._trials.post(answers, wait)
