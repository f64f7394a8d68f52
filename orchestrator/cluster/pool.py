"""The slots of one job: starting them, giving them work, and noticing when they break."""

import itertools
import logging
import pickle
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import ray

from orchestrator.cluster import internals
from orchestrator.cluster.mailbox import Mailbox
from orchestrator.cluster.messages import Answer, Letter, Order, WorkerSetup
from orchestrator.cluster.resources import Shape
from orchestrator.cluster.trainer import SlotTrainer
from orchestrator.config.scaling import ScalingConfig
from orchestrator.errors import RunError
from orchestrator.failure import Failure

logger = logging.getLogger(__name__)

GRACE_SECONDS = 3.0
"""After one rank fails, how long the others have to fail too, before the slot counts as broken."""


class Lease(Protocol):
    """Hears how an order goes. Exactly one of `done`, `failed` and `lost` ends it."""

    def heard(self, events: list[dict[str, Any]]) -> Answer: ...

    def done(self, result: Any) -> bool:
        """Returns whether the slot is still fit for work."""
        ...

    def failed(self, failure: Failure) -> None:
        """The order itself is at fault, so another try would end the same way."""
        ...

    def lost(self, reason: str) -> None:
        """A worker died or hung."""
        ...


@dataclass
class _Slot:
    trainer: SlotTrainer
    ready: int = 0
    lease: Lease | None = None
    order: Any = None
    endings: dict[int, Letter] = field(default_factory=dict)
    deadline: float | None = None


class Pool:
    """Slots of one shape. It does its work inside `poll`, on the caller's thread."""

    def __init__(self, shape: Shape, scaling: ScalingConfig, private: bool) -> None:
        self._shape, self._scaling, self._private = shape, scaling, private
        self._slots: dict[int, _Slot] = {}
        self._numbers = itertools.count()
        self._failed_starts = 0
        mailbox: Any = ray.remote(Mailbox)
        self._mailbox = mailbox.options(
            num_cpus=0,
            max_concurrency=100_000,
            label_selector=internals.this_node(),
            enable_task_events=False,
        ).remote()
        self._letters = self._mailbox.exchange.remote({})

    @property
    def ready(self) -> int:
        return sum(slot.ready == self._shape.workers for slot in self._slots.values())

    @property
    def idle(self) -> int:
        return self.ready - self.busy

    @property
    def busy(self) -> int:
        return sum(slot.lease is not None for slot in self._slots.values())

    def resize(self, size: int) -> None:
        """Start or release slots. Those at work are never released."""
        while len(self._slots) < size:
            self._start()
        spare = sorted((s.ready, n) for n, s in self._slots.items() if s.lease is None)
        for _, number in spare[: len(self._slots) - size]:
            self._drop(number)

    def lease(self, order: Order, lease: Lease) -> None:
        """Give an order to an idle slot."""
        number, slot = next(
            (n, s) for n, s in self._slots.items() if s.ready == self._shape.workers and not s.lease
        )
        slot.lease, slot.order = lease, ray.put(order)
        # In a list the reference passes through unopened.
        self._mailbox.order.remote(number, self._shape.workers, [slot.order])

    def poll(self, timeout: float, before_answering: Callable[[], None]) -> None:
        """Pass on what the workers have said, waiting up to `timeout` for them to say something."""
        ends = {slot.trainer.ended: number for number, slot in self._slots.items()}
        ready, _ = ray.wait([self._letters, *ends], timeout=timeout)
        if self._letters in ready:
            letters = ray.get(self._letters)
            answers = {t: self._read(n, rank, pickle.loads(text)) for t, n, rank, text in letters}
            before_answering()
            packed = {ticket: pickle.dumps(answer) for ticket, answer in answers.items()}
            self._letters = self._mailbox.exchange.remote(packed)
        for number in [ends[ref] for ref in ready if ref in ends]:
            self._bury(number)
        for number, slot in list(self._slots.items()):
            if slot.deadline and time.monotonic() > slot.deadline:
                self._settle(number)

    def close(self) -> None:
        if not self._private:  # a private cluster is about to be stopped whole
            for number in list(self._slots):
                self._drop(number)
            ray.kill(self._mailbox)

    def _start(self) -> None:
        number = next(self._numbers)
        imports = [str(Path(entry).absolute()) for entry in sys.path]
        setup = WorkerSetup(self._mailbox, number, self._shape.cpus, str(Path.cwd()), imports)
        started = SlotTrainer(setup, self._shape, self._scaling.timeout, self._private)
        started.fit()
        self._slots[number] = _Slot(started)

    def _drop(self, number: int) -> None:
        self._slots.pop(number).trainer.cancel()

    def _read(self, number: int, rank: int, letter: Letter) -> Answer:
        slot = self._slots.get(number)
        if slot and letter.end == "ready":
            slot.ready += 1
            self._failed_starts = 0
            return Answer()
        if not slot or not slot.lease:
            return Answer(proceed=False)  # the last words of a slot that was given up
        answer = slot.lease.heard(letter.events)
        if letter.end:
            slot.endings[rank] = letter
            if len(slot.endings) == self._shape.workers:
                self._settle(number)
            elif letter.failure:
                slot.deadline = slot.deadline or time.monotonic() + GRACE_SECONDS
        return answer

    def _bury(self, number: int) -> None:
        """Ray Train has given up on the slot's workers."""
        slot = self._slots[number]
        cause = slot.trainer.cause_of_end()
        logger.warning("Slot %d ended: %s", number, cause)
        if slot.lease:
            self._settle(number)
            return
        self._drop(number)
        self._failed_starts += slot.ready < self._shape.workers
        if self._failed_starts > max(self._scaling.max_failures, 1):
            raise RunError(f"The workers could not be started: {cause.strip()}")

    def _settle(self, number: int) -> None:
        """End a lease, on whatever the ranks have said of it by now."""
        slot = self._slots[number]
        lease, endings = slot.lease, [slot.endings[rank] for rank in sorted(slot.endings)]
        assert lease is not None
        slot.lease, slot.order, slot.endings, slot.deadline = None, None, {}, None
        # Ranks that all ended alike have made the same collective calls.
        alike = len({(e.end, e.failure and e.failure.message) for e in endings}) == 1
        sound = alike and len(endings) == self._shape.workers and not endings[0].spoiled
        if fault := next((e.failure for e in endings if e.end == "failed"), None):
            lease.failed(fault)
        elif sound and endings[0].end == "done":
            sound = lease.done(endings[0].result)
        else:
            sound = False
            lease.lost(self._reason(endings))
        if not sound:
            self._drop(number)

    def _reason(self, endings: list[Letter]) -> str:
        said = " ".join(e.failure.message for e in endings if e.failure).lower()
        if "timed out" in said or "timeout" in said:
            return (
                f"a collective timed out: one worker kept the others waiting for "
                f"{self._scaling.timeout:g} s (scaling.timeout)"
            )
        return "a worker died, perhaps with its node or for lack of memory"
