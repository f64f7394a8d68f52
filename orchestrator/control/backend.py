"""What all backends have in common: their interface, their job, and their inbox."""

import contextlib
import queue
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from orchestrator.config.experiment import Experiment
from orchestrator.control.commands import Command
from orchestrator.control.events import Event
from orchestrator.control.sizing import Sizing
from orchestrator.runs.journal import Journal
from orchestrator.search.planner import Planner
from orchestrator.search.replay import Replay
from orchestrator.storage import Folder

if TYPE_CHECKING:
    from orchestrator.data.prepare.prepared import Prepared

_HANDLING_SECONDS = 1


@dataclass(frozen=True)
class JobContext:
    experiment: Experiment
    run: Folder
    journal: Journal
    planner: Planner
    on_data: Callable[[str, Experiment, "Prepared"], None]
    """It is called with each trial's key, its settings and the data that it is about to use."""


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
