"""The state machine that decides all that happens to a job's trials.

An event goes in, and commands come out. It has no thread, socket, file or clock of its own.
"""

from collections.abc import Callable
from typing import Any

from orchestrator.config.experiment import Experiment
from orchestrator.control import events
from orchestrator.control.commands import Command, PrepareData, Record, StartTrial
from orchestrator.control.giving_way import GivingWay
from orchestrator.control.lifecycle import Lifecycle
from orchestrator.control.population import Population
from orchestrator.control.promotions import Promotions
from orchestrator.control.queueing.claims import Grant
from orchestrator.control.search import Search
from orchestrator.control.sizing import Sizing
from orchestrator.control.slots import Slots, Work
from orchestrator.control.supervisor import Supervisor
from orchestrator.control.trials import IN_LINE, ON_A_SLOT, Phase, Trial, Trials
from orchestrator.control.verdicts import Verdicts
from orchestrator.errors import OrchestratorError
from orchestrator.runs.recorder import Recorder
from orchestrator.runs.state import JobState
from orchestrator.search.messages import (
    Decided,
    Dismissed,
    Promoted,
    SchedulerEnded,
    SchedulerIdle,
    SearcherCalled,
    Settled,
)
from orchestrator.search.planner import Planner
from orchestrator.search.replay import Replay
from orchestrator.worker.runners import runner_for

_ACTIVE = (*IN_LINE, Phase.RUNNING, Phase.WAITING, Phase.ORPHANED)
"""The phases in which a trial has a claim on a slot."""
_FEW_SLOTS = 2
"""A job that needs no more slots than this gains too little from packing to restart them."""


class Controller:
    def __init__(
        self, experiment: Experiment, state: JobState, replay: Replay, sizing: Sizing
    ) -> None:
        self._now = state.updated
        self._commands: list[Command] = []
        self._log = Recorder(state, self._clock, lambda entry: self._send(Record(entry)))
        self._state, self._sizing = state, sizing
        self._runner = runner_for(experiment)
        self._planner = Planner(experiment, self._log)
        self._search = Search(experiment, self._planner, replay, self._send)
        self.trials, self.slots = Trials(), Slots(self._send)
        for record in state.unfinished.values():
            self.trials.add(Trial(record))
        self._lifecycle = Lifecycle(
            experiment, self.trials, self._search, sizing.packing, self._log, self._send
        )
        self._population = Population(
            experiment, self.trials, self._lifecycle, self._planner, self._log
        )
        self._verdicts = Verdicts(
            self.trials,
            self.slots,
            self._search,
            self._lifecycle,
            self._population,
            self._log,
            self._send,
            self._clock,
        )
        self._promotions = Promotions(
            experiment,
            self.trials,
            self.slots,
            self._search,
            self._lifecycle,
            self._planner,
            self._log,
            self._send,
        )
        can_pause = self._runner.can_pause and experiment.train.keep_checkpoints != 0
        self._giving_way = GivingWay(
            self.slots, sizing, can_pause, self._log, self._send, self._clock
        )
        self._supervisor = Supervisor(
            experiment,
            self.slots,
            self._lifecycle,
            self._verdicts,
            self._planner,
            self._log,
            self._clock,
            self._measure_gpu_share,
        )
        self._handlers = self._handlers_by_event()
        self._has_data = False
        self._added_unscheduled = False
        self._send(PrepareData(None))

    @property
    def error(self) -> OrchestratorError | None:
        return self._lifecycle.error

    @property
    def is_interrupted(self) -> bool:
        return self._lifecycle.is_interrupted

    @property
    def is_searching(self) -> bool:
        """Whether it has, or will have, trials for a scheduler."""
        return self._search.is_open and self._search.has_scheduler

    @property
    def is_done(self) -> bool:
        """Whether every trial has ended or is held, or has left its slot after an interruption."""
        if self.is_interrupted:
            return not self.trials.count(*ON_A_SLOT, Phase.ORPHANED)
        return self._added_unscheduled and len(self.trials) == self.trials.count(Phase.HELD)

    def handle(self, event: events.Event, now: float) -> list[Command]:
        self._now = now
        self._handlers[type(event)](event)
        if not self.is_interrupted:
            self._advance()
        return self.take_commands()

    def take_commands(self) -> list[Command]:
        """Return the pending commands.

        Some remain if a searcher has raised in the middle of a step.
        """
        commands, self._commands = self._commands, []
        return commands

    def _handlers_by_event(self) -> dict[type, Callable[[Any], None]]:
        return {
            events.Tick: self._on_tick,
            events.Delayed: self._supervisor.on_delayed,
            events.Interrupted: self._on_interrupted,
            events.StopRequested: self._on_stop_requested,
            events.TestRequested: self._on_test_requested,
            events.ClusterMeasured: self._on_cluster_measured,
            Grant: self._giving_way.on_grant,
            events.DataReady: self._on_data_ready,
            events.DataFailed: self._on_data_failed,
            Decided: self._verdicts.on_decided,
            Promoted: lambda event: self._promotions.on_promoted(event.trial),
            Dismissed: lambda event: self._promotions.on_dismissed(event.trial),
            Settled: lambda event: self._promotions.on_settled(),
            SchedulerIdle: self._on_scheduler_idle,
            SchedulerEnded: self._on_scheduler_ended,
            SearcherCalled: self._on_searcher_called,
            events.SlotGranted: self._on_slot_granted,
            events.SlotExited: self._supervisor.on_slot_exited,
            events.WorkerReported: self._supervisor.on_worker_reported,
        }

    def _clock(self) -> float:
        return self._now

    def _send(self, command: Command) -> None:
        self._commands.append(command)

    # What follows from any event: new trials, more or fewer slots, and work for the idle ones.

    def _advance(self) -> None:
        if self._has_data:
            self._admit_trials()
        self._sizing.repack(trial.key for trial in self.trials.within(*IN_LINE))
        self._giving_way.give_back_slots()
        self._start_trials()
        self._giving_way.resize(self._slots_needed(), self.trials.count(Phase.PAUSED))

    def _admit_trials(self) -> None:
        self._promotions.advance()
        self._population.advance()
        if self.trials.count(Phase.PAUSED) and self._planner.out_of_time():
            self._verdicts.stop_all(self.trials.within(Phase.PAUSED))
        while self._has_room():
            trial = self._next_trial()
            if trial is None:
                break
            self._search.admit(trial, max(len(self.slots), 1))
            if trial.last:
                self.trials.move(trial, Phase.REPLAYING)
                self._population.advance()
            else:
                self._lifecycle.route(trial)
        if self._search.is_open and not self._has_searched_trials():
            self._search.close()
            self._population.on_search_closed()
        if not self._search.is_open and not self._added_unscheduled:
            self._added_unscheduled = True
            for record in self._planner.add_unscheduled():
                self.trials.add(Trial(record))
            self._admit_trials()

    def _has_room(self) -> bool:
        """Whether another trial may be admitted. A scheduler that pauses gets one beyond the slots.

        HyperBand halves a bracket as soon as it knows of no trial that has yet to report.
        """
        if self.trials.count(*_ACTIVE) < max(len(self.slots), 1):
            return True
        looks_ahead = self._search.is_open and self._search.may_pause
        return looks_ahead and all(trial.has_started for trial in self.trials.within(*IN_LINE))

    def _next_trial(self) -> Trial | None:
        if trial := self.trials.first(Phase.BACKLOG):
            return trial
        if self._search.is_open and (record := self._search.draw_trial()):
            return self.trials.add(Trial(record))
        return None

    def _has_searched_trials(self) -> bool:
        if self._planner.remaining_trials() or self._promotions.is_open:
            return True
        return any(not t.record.repeat and t.phase is not Phase.HELD for t in self.trials)

    def _start_trials(self) -> None:
        while self.trials.count(Phase.QUEUED):
            slot = self.slots.idle(self._sizing.shape)
            if slot is None:
                return
            trial = self._first_in_queue()
            record = trial.record
            is_new = record.number > 0 and not record.repeat and not record.attempts
            if is_new and self._planner.out_of_time():  # It was drawn in time, but had to wait.
                self._lifecycle.end_as_it_stands(trial)
                continue
            if trial.action == "train":
                self._log.record("leased", trial=trial.key, slot=slot.number)
            slot.work = Work(trial, last_progress=self._now)
            trial.slot, trial.has_started = slot.number, True
            self.trials.move(trial, Phase.RUNNING)
            self._send(StartTrial(slot.number, trial.key, trial.action, self._rungs_of(trial)))

    def _first_in_queue(self) -> Trial:
        """Return the next trial to start. One that has lost a worker goes before the others."""
        queued = self.trials.within(Phase.QUEUED)
        for trial in queued:
            if trial.record.losses:
                return trial
        return queued[0]

    def _rungs_of(self, trial: Trial) -> frozenset[int] | None:
        if trial.verdict != "continue" or self._population.exists:
            return None
        return self._search.rungs if trial.in_scheduler else frozenset()

    def _slots_needed(self) -> int:
        """Count the slots to keep, with those for a search's repeats and for the winner's test."""
        needed = len(self.trials) - self.trials.count(Phase.HELD) + self._planner.remaining_trials()
        if self._search.is_open:
            needed = max(needed, self._planner.most_repeats)
        if not needed and self._runner.has_data and not self._state.winner:
            has_model = any(trial.best_step is not None for trial in self._state.searched)
            return 1 if has_model else 0
        return needed

    # The clock, the user, the cluster and the data.

    def _on_tick(self, event: events.Tick) -> None:
        self._supervisor.on_tick()
        self._promotions.watch_budget()
        needed = 0 if self.is_interrupted else self._slots_needed()
        self._giving_way.on_tick(needed, self.trials.count(Phase.PAUSED))

    def _on_interrupted(self, event: events.Interrupted) -> None:
        if not self.is_interrupted and self.trials.count(*ON_A_SLOT):
            self._log.record("notice", text="Writing checkpoints. Once more to leave at once.")
        self._lifecycle.signalled = True

    def _on_stop_requested(self, event: events.StopRequested) -> None:
        trial = self.trials.get(event.trial)
        if not trial or trial.action == "test" or trial.record.stop_requested:
            return
        self._log.record("stop_requested", trial=trial.key)
        self._log.notice(f"Stopping trial {trial.key}, as `orchestrator stop` asks.")
        if trial.phase in (*ON_A_SLOT, Phase.ORPHANED):
            return  # Its workers get it with their next reply.
        is_unannounced = trial.phase is Phase.BACKLOG
        if is_unannounced:
            self._search.recall(trial)
        if self._lifecycle.can_end_as_it_stands(trial):
            self._lifecycle.end_as_it_stands(trial)
            if is_unannounced and not trial.record.repeat:
                self._promotions.on_ended_unannounced(trial.key)
        elif trial.phase is Phase.PAUSED:
            self._lifecycle.route(trial)

    def _on_test_requested(self, event: events.TestRequested) -> None:
        self._lifecycle.route(self.trials.add(Trial(self._state.trials[event.trial], "test")))

    def _on_cluster_measured(self, event: events.ClusterMeasured) -> None:
        self._sizing.measure(event.nodes, event.spare_a_cpu)

    def _on_data_ready(self, event: events.DataReady) -> None:
        if event.trial is None:
            self._has_data = True
        elif (trial := self.trials.get(event.trial)) and trial.phase is Phase.PREPARING:
            self.trials.move(trial, Phase.QUEUED)

    def _on_data_failed(self, event: events.DataFailed) -> None:
        if (trial := self.trials.get(event.trial)) and trial.phase is Phase.PREPARING:
            self._lifecycle.on_failed(trial, event.failure)

    # The scheduler.

    def _on_scheduler_idle(self, event: SchedulerIdle) -> None:
        paused = self.trials.within(Phase.PAUSED)
        if paused and not self.trials.count(*_ACTIVE, Phase.LEAVING) and not self.is_interrupted:
            self._log.notice("The scheduler goes on with no paused trial, so they are stopped.")
            self._verdicts.stop_all(paused)

    def _on_scheduler_ended(self, event: SchedulerEnded) -> None:
        self._planner.end_search()
        searched = [trial for trial in self.trials if not trial.record.repeat]
        for trial in searched:
            trial.in_scheduler = False
        self._verdicts.stop_all(searched)

    def _on_searcher_called(self, event: SearcherCalled) -> None:
        if trial := self.trials.get(event.trial):
            self._search.call_hook(event.hook, trial)

    # The slots.

    def _on_slot_granted(self, event: events.SlotGranted) -> None:
        self.slots.add(event.slot, event.shape)

    def _measure_gpu_share(self, share: float | None) -> None:
        packing = self._sizing.packing
        worth_new_slots = self._slots_needed() > _FEW_SLOTS
        if packing and worth_new_slots and packing.measured(share):
            text = (
                f"A trial took {share:.0%} of its GPU's memory: up to {packing.together} on a card."
            )
            self._log.record("notice", text=text)
