"""What the controller knows of its slots, and how the work on one has ended."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from orchestrator.cluster.resources import Placements, Shape
from orchestrator.control.commands import Command, ReleaseSlot, RequestSlots
from orchestrator.control.trials import Trial
from orchestrator.worker.protocol import WorkerMessage

GRACE_SECONDS = 3.0
"""After one rank fails, how long the others have to fail too, before the slot counts as broken."""


@dataclass
class Work:
    """One trial's use of a slot."""

    trial: Trial
    last_progress: float
    endings: dict[int, WorkerMessage] = field(default_factory=dict)
    """Each rank's last message."""
    give_up_at: float | None = None
    """When to stop waiting for the other ranks' endings."""
    delayed: float = 0.0
    """The longest that the controller has kept its workers waiting."""
    shared: dict[str, Any] = field(default_factory=dict)
    """The values that the ranks have shared with each other."""
    gives_way: bool = False
    """The trial is to write a checkpoint and leave, since another job has a right to the slot."""

    def ended_alike(self, workers: int) -> bool:
        """Whether all ranks ended in the same way.

        They have then made the same collective calls, and can take another trial.
        """
        ways = {
            (ending.state, ending.failure.message if ending.failure else None)
            for ending in self.endings.values()
        }
        return len(self.endings) == workers and len(ways) == 1

    def first_ending(self, state: str) -> WorkerMessage | None:
        for rank in sorted(self.endings):
            if self.endings[rank].state == state:
                return self.endings[rank]
        return None


@dataclass
class Slot:
    number: int
    shape: Shape
    ready_ranks: int = 0
    work: Work | None = None

    @property
    def is_ready(self) -> bool:
        return self.ready_ranks == self.shape.workers


class Slots:
    def __init__(self, send: Callable[[Command], None]) -> None:
        self._send = send
        self._slots: dict[int, Slot] = {}
        self._requested: RequestSlots | None = None

    def __iter__(self) -> Iterator[Slot]:
        return iter(list(self._slots.values()))

    def __len__(self) -> int:
        return len(self._slots)

    def __getitem__(self, number: int) -> Slot:
        return self._slots[number]

    def get(self, number: int) -> Slot | None:
        """Return the slot, or None if it has been released."""
        return self._slots.get(number)

    def add(self, number: int, shape: Shape) -> None:
        self._slots[number] = Slot(number, shape)
        self._requested = None

    def idle(self, shape: Shape) -> Slot | None:
        for slot in self._slots.values():
            if not slot.work and slot.is_ready and slot.shape == shape:
                return slot
        return None

    def resize(self, size: int, shape: Shape, placements: Placements) -> None:
        """Release idle slots or request more, to reach `size`.

        Those that are not ready go first.
        """
        free = [slot for slot in self._slots.values() if not slot.work]
        for slot in sorted(free, key=lambda slot: (slot.shape == shape, slot.ready_ranks)):
            if slot.shape != shape or len(self) > size:
                self.release(slot, kill=not slot.is_ready)
        request = RequestSlots(max(0, size - len(self)), shape, placements)
        if request != self._requested:
            self._requested = request
            self._send(request)

    def release(self, slot: Slot, *, kill: bool) -> None:
        del self._slots[slot.number]
        self._send(ReleaseSlot(slot.number, kill))


def reason_for_loss(
    endings: list[WorkerMessage], silence: float, shape: Shape, limit: float
) -> str:
    """Explain to the user why a slot was lost.

    `silence` is the seconds for which it had not reported, and `limit` its timeout. The errors'
    text is searched, since Gloo's timeouts have no type. That decides only the explanation.
    """
    errors = " ".join(ending.failure.message for ending in endings if ending.failure).lower()
    waited = f"one worker kept the others waiting for {limit:g} s (scaling.timeout)"
    if "lack of memory" in errors:
        return "its process was killed, perhaps for lack of memory"
    if "timed out" in errors or "timeout" in errors:
        return f"a collective timed out: {waited}"
    if shape.gpus and shape.workers > 1 and silence >= limit:  # NCCL raises nothing, but aborts.
        return f"a collective seems to have timed out, and NCCL ended its worker: {waited}"
    return "a worker died, perhaps with its node or for lack of memory"
