"""A made-up cluster with a clock of its own, on which the real controller runs in milliseconds.

It is for the tests of failures and timeouts, and for the benchmarks of searchers.
"""

import heapq
import itertools
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from orchestrator.cluster.resources import Capacity, Node, Shape
from orchestrator.config.experiment import Experiment
from orchestrator.control import commands
from orchestrator.control.events import (
    ClusterMeasured,
    DataReady,
    Event,
    SlotExited,
    SlotGranted,
    WorkerReported,
)
from orchestrator.control.sizing import Sizing
from orchestrator.failure import Failure
from orchestrator.runs.state import JobState
from orchestrator.runs.trial_state import TrialState
from orchestrator.search.messages import ToScheduler
from orchestrator.search.replay import Replay
from orchestrator.search.schedulers import Scheduler, open_scheduler
from orchestrator.training.contract import Outcome
from orchestrator.worker.protocol import Reply, Tested, WorkerMessage

Scores = Sequence[float | None]
"""A trial's score after each epoch. At None the trial diverges."""
_Process = Generator[float | WorkerMessage, Any, WorkerMessage]
"""A simulated worker yields seconds to sleep or a message to answer, and returns its ending."""


@dataclass
class Workload:
    """What the trials do. It stands for the run folder too, and so outlives a resume."""

    curve: Callable[[TrialState], Scores | str]
    """It returns a trial's scores, or the text of the error that the trial fails with."""
    seconds: Callable[[TrialState], float] = lambda trial: 0.01
    """It returns the duration of a trial's epoch."""
    steps_per_epoch: int = 1
    planned_epochs: int | None = None
    """Set this if the curves end early, as by patience. 0 is for code of unknown length."""
    checkpoint_every: int | None = None
    """The epochs between checkpoints. A trial also writes one when it pauses."""
    checkpoints: dict[str, int] = field(default_factory=dict)
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    epochs_trained: int = 0


@dataclass
class _Slot:
    shape: Shape
    process: _Process | None = None
    hung: bool = False


class SimulatedBackend:
    def __init__(
        self,
        experiment: Experiment,
        state: JobState,
        workload: Workload,
        nodes: int = 1,
        latency: Callable[[], float] = lambda: 0.0,
    ) -> None:
        """Each node holds one slot. `latency` is that of a slot's start and of each verdict."""
        self._experiment, self._state = experiment, state
        self._workload, self._latency = workload, latency
        self._nodes = nodes
        self.sizing = Sizing.plan(experiment, state, Capacity(self._resources()))
        self.slots: dict[int, _Slot] = {}
        self.scheduler: Scheduler | None = None
        self._clock = self._verdicts_until = state.updated
        self._agenda: list[tuple[float, int, Callable[[], None]]] = []
        self._order, self._slot_numbers = itertools.count(), itertools.count()
        self._events: list[Event] = []
        self._request = commands.RequestSlots(0, self.sizing.shape)

    # What can be done to it.

    def after(self, seconds: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._agenda, (self._clock + seconds, next(self._order), action))

    def post(self, event: Event) -> None:
        self._events.append(event)

    def kill(self, number: int) -> None:
        if self.slots.pop(number, None):
            self.post(SlotExited(number, "A worker died."))

    def hang(self, number: int) -> None:
        self.slots[number].hung = True

    def set_nodes(self, count: int) -> None:
        self._nodes = count
        for number in list(self.slots)[count:]:
            self.kill(number)
        self.post(ClusterMeasured(self._resources()))

    def block(self, seconds: float) -> None:
        """Keep the controller from its work, as a store does that is away."""
        self._clock += seconds

    # What makes it a backend.

    def open_scheduler(self, replay: Replay) -> None:
        self.scheduler = self.scheduler or open_scheduler(self._experiment, self._state, replay)

    def now(self) -> float:
        return self._clock

    def host(self, loop: Callable[[], None]) -> None:
        loop()

    def close(self) -> None:
        self.slots.clear()

    def receive(self, timeout: float) -> list[Event]:
        deadline = self._clock + timeout
        self._grant_slots()
        while not self._events and self._agenda and self._agenda[0][0] <= deadline:
            due, _, action = heapq.heappop(self._agenda)
            self._clock = max(self._clock, due)
            action()
        if not self._events:
            self._clock = max(self._clock, deadline)
        events, self._events = self._events, []
        return events

    def execute(self, given: Sequence[commands.Command]) -> None:
        for command in given:
            if isinstance(command, commands.PrepareData):
                self.post(DataReady(command.trial))
            elif isinstance(command, commands.DiscardFiles):
                self._workload.checkpoints.pop(command.trial, None)
            elif isinstance(command, commands.RequestSlots):
                self._request = command
            elif isinstance(command, commands.ReleaseSlot):
                self.slots.pop(command.slot, None)
            elif isinstance(command, commands.StartTrial):
                self._start(command)
            elif isinstance(command, commands.Answer):
                self._resume(command.slot, command.reply)
            elif isinstance(command, ToScheduler):
                self._ask_scheduler(command)

    def _resources(self) -> list[Node]:
        return [{"CPU": self._experiment.scaling.workers}] * self._nodes

    def _grant_slots(self) -> None:
        shape, ready = self._request.shape, WorkerMessage(state="ready")
        count = min(self._request.count, self._nodes - len(self.slots))
        for _ in range(count):
            number = next(self._slot_numbers)
            self.slots[number] = _Slot(shape)
            self._request = commands.RequestSlots(self._request.count - 1, shape)
            self.post(SlotGranted(number, shape))
            self.after(self._latency(), partial(self._post_from_all_ranks, number, ready))

    def _ask_scheduler(self, command: ToScheduler) -> None:
        assert self.scheduler is not None
        answers = self.scheduler.answer(command)
        self._verdicts_until = max(self._verdicts_until, self._clock + self._latency())
        self.after(self._verdicts_until - self._clock, lambda: self._events.extend(answers))

    def _start(self, start: commands.StartTrial) -> None:
        if slot := self.slots.get(start.slot):
            assert slot.process is None, f"Slot {start.slot} has a trial already."
            slot.process = self._attempt(start, self._state.trials[start.trial])
            self._resume(start.slot, None)

    def _resume(self, number: int, reply: Reply | None) -> None:
        slot = self.slots.get(number)
        if not slot or not slot.process or slot.hung:
            return
        try:
            yielded = slot.process.send(reply)
        except StopIteration as end:
            slot.process = None
            self._post_from_all_ranks(number, end.value)
            return
        if isinstance(yielded, WorkerMessage):
            self.post(WorkerReported(number, 0, yielded))
        else:
            self.after(yielded, lambda: self._resume(number, None))

    def _post_from_all_ranks(self, number: int, message: WorkerMessage) -> None:
        """Post the message from every rank. Only the first has events."""
        if slot := self.slots.get(number):
            self.post(WorkerReported(number, 0, message))
            bare = WorkerMessage(
                state=message.state, result=message.result, failure=message.failure
            )
            for rank in range(1, slot.shape.workers):
                self.post(WorkerReported(number, rank, bare))

    def _attempt(self, start: commands.StartTrial, trial: TrialState) -> _Process:
        if start.action == "test":
            return WorkerMessage(state="done", result=Tested({}, None))
        scores = self._workload.curve(trial)
        if isinstance(scores, str):
            return WorkerMessage(state="failed", failure=Failure(scores))
        events: list[dict[str, Any]] = []
        outcome = self._workload.outcomes.get(trial.key)
        if outcome is None:
            outcome = yield from self._train(start, trial, scores, events)
        if outcome.status != "interrupted":
            self._workload.outcomes[trial.key] = outcome
        return WorkerMessage(events, state="done", result=outcome)

    def _train(
        self,
        start: commands.StartTrial,
        trial: TrialState,
        scores: Scores,
        events: list[dict[str, Any]],
    ) -> Generator[float | WorkerMessage, Any, Outcome]:
        """Send the messages that the real loop does, with a pulse after each epoch."""
        workload, metric = self._workload, self._state.metric
        size, earlier = workload.steps_per_epoch, set(trial.verdicts)
        epoch = workload.checkpoints.get(trial.key, 0)
        planned = len(scores) if workload.planned_epochs is None else workload.planned_epochs
        total = planned * size if planned else None
        events.append({"event": "started", "step": epoch * size, "total_steps": total})
        while epoch < len(scores):
            seconds = workload.seconds(trial)
            yield seconds
            workload.epochs_trained += 1
            epoch += 1
            if scores[epoch - 1] is None:
                reason = f"The loss is nan at step {epoch * size}."
                return self._outcome("diverged", scores[: epoch - 1], epoch, reason)
            best = self._best_epoch(scores[:epoch]) == epoch
            validation = {"event": "validated", "step": epoch * size, "best": best}
            validation["seconds"] = seconds
            events.append(validation | {"metrics": {metric: scores[epoch - 1]}})
            waits = epoch * size in earlier or start.rungs is None or epoch in start.rungs
            sent = list(events)
            events.clear()
            reply = yield WorkerMessage(sent, wants_verdict=waits)
            if epoch < len(scores) and reply.verdict == "stop":
                return self._outcome("stopped", scores[:epoch], epoch)
            leaves = epoch < len(scores) and (reply.verdict == "pause" or reply.interrupt)
            if leaves or (workload.checkpoint_every and epoch % workload.checkpoint_every == 0):
                workload.checkpoints[trial.key] = epoch
            if leaves:
                return self._outcome("interrupted", scores[:epoch], epoch)
        return self._outcome("completed", scores, epoch)

    def _best_epoch(self, scores: Scores) -> int:
        costs = [self._state.costs({self._state.metric: score or 0.0})[0] for score in scores]
        return costs.index(min(costs)) + 1

    def _outcome(
        self, status: Any, scores: Scores, epoch: int, reason: str | None = None
    ) -> Outcome:
        size = self._workload.steps_per_epoch
        if not scores:
            return Outcome(status, epoch * size, reason=reason)
        best = self._best_epoch(scores)
        metrics = {self._state.metric: scores[best - 1] or 0.0}
        return Outcome(status, epoch * size, best * size, metrics, reason)
