"""The one loop of a job: events from the backend to the controller, and its commands back."""

import contextlib
import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from orchestrator.control.commands import Answer, Command, DiscardFiles, Record, StartTrial
from orchestrator.control.controller import Controller
from orchestrator.control.events import Delayed, Event, Tick
from orchestrator.control.sizing import Sizing
from orchestrator.runs.journal import Journal
from orchestrator.search.replay import Replay

TICK_SECONDS = 0.1
_DELAY_SECONDS = 2
"""A turn of the loop that takes longer than this has kept the workers waiting."""
_HANDLING_SECONDS = 1
_LEAST_WAIT = 0.001
_AFTER_A_SYNC = (Answer, StartTrial, DiscardFiles)
"""These commands change a trial's folder, which must never be ahead of the journal."""


class Backend(Protocol):
    sizing: Sizing

    def open_scheduler(self, replay: Replay) -> None:
        """Start the scheduler, before the first command for it."""

    def now(self) -> float: ...

    def receive(self, timeout: float) -> list[Event]:
        """Return the events since the last call, waiting at most `timeout` for the first."""

    def execute(self, commands: Sequence[Command]) -> None: ...

    def host(self, loop: Callable[[], None]) -> None:
        """Run the loop to its end, on a thread of the backend's choice."""

    def close(self) -> None: ...


class Inbox:
    """A queue from other threads to the loop's. An exception that is posted is raised there."""

    def __init__(self) -> None:
        self._items: queue.SimpleQueue[tuple[Any, threading.Event | None]] = queue.SimpleQueue()
        self._waiting: list[threading.Event] = []

    def post(self, item: Any, wait: bool = False) -> None:
        """Add an item. With `wait`, block until the loop has acted on it, or has taken too long."""
        handled = threading.Event() if wait else None
        self._items.put((item, handled))
        if handled:
            handled.wait(_HANDLING_SECONDS)

    def take(self, timeout: float) -> list[Any]:
        """Return all the items. Those that the last call returned now count as handled."""
        while self._waiting:
            self._waiting.pop().set()
        taken = []
        with contextlib.suppress(queue.Empty):
            taken.append(self._items.get(timeout=timeout))
            while True:
                taken.append(self._items.get_nowait())
        self._waiting = [handled for _, handled in taken if handled]
        return [item for item, _ in taken]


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
            ticks = now >= tick_at or tick_at - now > 2 * TICK_SECONDS  # The clock was set back.
            if ticks:
                events += [*self._on_tick(), Tick()]
                tick_at = now + TICK_SECONDS
            self._handle(events, now, ticks)
            if self._controller.is_done:
                self._journal.sync()
                return
            events = backend.receive(min(max(_LEAST_WAIT, tick_at - backend.now()), TICK_SECONDS))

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
