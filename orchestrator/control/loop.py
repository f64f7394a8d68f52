"""The one loop of a job: events from the backend to the controller, and its commands back."""

from collections.abc import Callable

from orchestrator.control.backend import Backend
from orchestrator.control.commands import Answer, Command, DiscardFiles, Record, StartTrial
from orchestrator.control.controller import Controller
from orchestrator.control.events import ClusterMeasured, Delayed, Event, Tick
from orchestrator.control.giving_way import GivingWay
from orchestrator.control.queueing.claims import Grant
from orchestrator.control.slots import Slots
from orchestrator.runs.journal import Journal
from orchestrator.runs.recorder import Recorder

TICK_SECONDS = 0.1
_DELAY_SECONDS = 2
"""A turn of the loop that takes longer than this has kept the workers waiting."""
_SHORTEST_WAIT_SECONDS = 0.001
_AFTER_A_SYNC = (Answer, StartTrial, DiscardFiles)
"""These commands change a trial's folder, which must never be ahead of the journal."""


class Loop:
    def __init__(
        self,
        controller: Controller,
        backend: Backend,
        journal: Journal,
        on_tick: Callable[[], list[Event]],
    ) -> None:
        """`on_tick` does the job's other work, and returns what the user has asked for."""
        self._controller, self._backend = controller, backend
        self._journal, self._on_tick = journal, on_tick

    def run(self, *first: Event) -> None:
        """Run until the controller is done, and raise its error if it has one."""
        self._backend.host(lambda: self._run(list(first)))
        if self._controller.error:
            raise self._controller.error

    def _run(self, events: list[Event]) -> None:
        backend = self._backend
        tick_at = last_turn = backend.now()
        while True:
            now = backend.now()
            if now - last_turn > _DELAY_SECONDS:
                events.insert(0, Delayed(now - last_turn))
            last_turn = now
            clock_was_set_back = tick_at - now > 2 * TICK_SECONDS
            is_tick = now >= tick_at or clock_was_set_back
            if is_tick:
                events += [*self._on_tick(), Tick()]
                tick_at = now + TICK_SECONDS
            self._handle(events, now, sync=is_tick)
            if self._controller.is_done:
                self._journal.sync()
                return
            until_tick = max(_SHORTEST_WAIT_SECONDS, tick_at - backend.now())
            events = backend.receive(min(until_tick, TICK_SECONDS))

    def _handle(self, events: list[Event], now: float, sync: bool) -> None:
        """A worker is answered only once what it has said is in the journal."""
        commands: list[Command] = []
        try:
            for event in events:
                commands += self._controller.handle(event, now)
        finally:  # The state has the events of a step that raised, too.
            commands += self._controller.take_commands()
            for command in commands:
                if isinstance(command, Record):
                    self._journal.append(command.entry)
        if sync or any(isinstance(command, _AFTER_A_SYNC) for command in commands):
            self._journal.sync()
        self._backend.execute([c for c in commands if not isinstance(c, Record)])


class EarlyClaim:
    """Stands in for the loop while a sweep prepares its data, before it has a controller.

    It starts no slot. It claims the room of one if the user's own Ray tasks may need a CPU.
    """

    def __init__(self, backend: Backend, log: Recorder) -> None:
        self._backend, self._sizing = backend, backend.sizing
        self._giving_way = GivingWay(
            Slots(self._send), self._sizing, True, log, self._send, backend.now
        )

    def tick(self) -> None:
        for event in self._backend.receive(0):
            if isinstance(event, ClusterMeasured):
                self._sizing.measure(event.nodes, event.spare_a_cpu)
            elif isinstance(event, Grant):
                self._giving_way.on_grant(event)
                self._sizing.first_grant = event  # The controller begins with the latest.
        self._giving_way.on_tick(needed=int(self._sizing.spare_a_cpu), paused=0)

    def _send(self, command: Command) -> None:
        self._backend.execute([command])
