"""From a trial's validation to the verdict on it, and back to its worker."""

from collections.abc import Callable

from orchestrator.control.commands import Answer, Command
from orchestrator.control.lifecycle import Lifecycle
from orchestrator.control.population import Population
from orchestrator.control.search import Search
from orchestrator.control.slots import Slot, Slots
from orchestrator.control.trials import ON_A_SLOT, Phase, Trial, Trials
from orchestrator.runs.recorder import Recorder
from orchestrator.runs.state import Event
from orchestrator.search.messages import Decided
from orchestrator.search.replay import Result
from orchestrator.training.contract import Verdict
from orchestrator.worker.protocol import Reply


class Verdicts:
    """The part of the controller that gets validations judged, and answers the workers."""

    def __init__(
        self,
        trials: Trials,
        slots: Slots,
        search: Search,
        lifecycle: Lifecycle,
        population: Population,
        log: Recorder,
        send: Callable[[Command], None],
        clock: Callable[[], float],
    ) -> None:
        self._trials, self._slots = trials, slots
        self._search, self._lifecycle = search, lifecycle
        self._population = population
        self._log, self._send, self._clock = log, send, clock

    def on_validated(self, trial: Trial, validation: Event) -> None:
        """Record a validation after which the worker has gone on without waiting."""
        self._search.report_to_searcher(trial, validation)
        self._record(trial, validation, "continue")

    def on_verdict_wanted(self, trial: Trial, validation: Event, out_of_time: bool) -> None:
        """Get a verdict for a worker that waits.

        A validation that is repeated, after a resume or the loss of a worker, is not judged again.
        """
        step = validation["step"]
        proceeded = trial.record.verdicts.get(step)
        ends_generation = trial.verdict != "stop" and self._population.pauses(trial, step)
        if ends_generation:
            trial.verdict = "pause"
        if proceeded is not None:
            verdict: Verdict = "continue" if proceeded else "stop"
            if proceeded and ends_generation:
                verdict = "pause"
            self._record(trial, validation, verdict)
            self._send_verdict(trial, verdict)
            return
        self._search.report(trial, validation)
        trial.validation = validation
        self._trials.move(trial, Phase.WAITING)
        if trial.in_search and out_of_time:
            trial.verdict = "stop"
        if trial.verdict != "continue" or not trial.in_scheduler:
            self._act(trial)

    def on_decided(self, event: Decided) -> None:
        trial = self._trials.get(event.trial)
        if not trial or not trial.in_scheduler:
            return
        if event.verdict == "continue" and event.step != trial.last.get("step"):
            return  # It has a later result still to see.
        if trial.verdict != "stop":
            trial.verdict = event.verdict
        trial.in_scheduler = event.verdict != "stop"
        self._act(trial, event.result)

    def stop_all(self, trials: list[Trial]) -> None:
        for trial in trials:
            trial.verdict = "stop"
            self._act(trial)

    def answer(self, slot: Slot, rank: int, verdict: Verdict = "continue") -> None:
        assert slot.work is not None
        trial = slot.work.trial
        called_off = self._lifecycle.is_interrupted or trial.record.stop_requested
        leave = trial.action == "train" and (called_off or slot.work.gives_way)
        self._send(Answer(slot.number, rank, Reply(verdict, leave, slot.work.shared)))

    def _act(self, trial: Trial, judged: Result | None = None) -> None:
        """Act on the trial's verdict. A running trial gets it at its next validation."""
        if trial.validation:
            validation, trial.validation = trial.validation, None
            self._search.update_searcher(trial, judged)
            self._record(trial, validation, trial.verdict)
            if trial.phase is Phase.WAITING:
                self._send_verdict(trial, trial.verdict)
        if trial.phase not in (*ON_A_SLOT, Phase.BACKLOG, Phase.HELD):
            self._lifecycle.route(trial)

    def _record(self, trial: Trial, validation: Event, verdict: Verdict) -> None:
        self._log.record(trial=trial.key, proceed=verdict != "stop", **validation)
        if verdict == "stop":  # Its score is final, so the next trial can be drawn already.
            self._search.conclude(trial)

    def _send_verdict(self, trial: Trial, verdict: Verdict) -> None:
        assert trial.slot is not None
        slot = self._slots[trial.slot]
        assert slot.work is not None
        slot.work.last_progress = self._clock()
        phase = Phase.RUNNING if verdict == "continue" else Phase.LEAVING
        if trial.phase is not phase:
            self._trials.move(trial, phase)
        self.answer(slot, 0, verdict)
