"""A job's slots on Ray: getting their resources, starting and ending them, and their mail."""

import itertools
import os
import pickle
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from orchestrator.cluster.capacity import on_this_node
from orchestrator.cluster.channel import Placed, WorkerSetup
from orchestrator.cluster.mailbox import DRIVER, Letter, Mailbox
from orchestrator.cluster.resources import Place, Placements, Shape
from orchestrator.cluster.slot import start_slot
from orchestrator.errors import RunError
from orchestrator.worker.protocol import WorkerMessage

_CLOSE_SECONDS = 60
_MOST_STARTING = max(4, os.cpu_count() or 1)
"""So many slots start at once.

Their helpers start on this machine, and a trainer's start has a time limit.
"""


@dataclass(frozen=True)
class Mail:
    slot: int
    rank: int
    message: WorkerMessage | Placed


@dataclass(frozen=True)
class Exited:
    slot: int
    cause: str


@dataclass
class _Slot:
    shape: Shape
    ended: Future[str]
    places: list[Place]
    workers: list[Any] = field(default_factory=list)


class Pool:
    """The slots of a job. One thread uses it, and gets `Mail`, `Exited` and errors by `post`."""

    def __init__(
        self, setup: WorkerSetup, timeout: float, private: bool, post: Callable[[Any], None]
    ) -> None:
        """Each slot gets `setup`, with its own number, threads and mailbox."""
        self._setup, self._timeout, self._private, self._post = setup, timeout, private, post
        self._slots: dict[int, _Slot] = {}
        self._ending: list[Future[str]] = []
        self._numbers = itertools.count()
        self._wanted = 0
        self._shape: Shape | None = None
        self._placements: Placements = ()
        self._reservations: list[PlacementGroup] = []
        self._granted: list[PlacementGroup] = []
        self._earlier_groups: set[str] = set()
        self._closed = False
        actor: Any = ray.remote(Mailbox)
        self.mailbox = actor.options(
            num_cpus=0, resources=on_this_node(), max_concurrency=100_000, enable_task_events=False
        ).remote()
        self._reader = threading.Thread(target=self._read_mail, name="mail", daemon=True)
        self._reader.start()

    def request(self, count: int, shape: Shape, placements: Placements) -> None:
        """Ask for `count` more slots. Without `placements`, they may be anywhere."""
        if (shape, placements) != (self._shape, self._placements):
            self._reserve(0)
        self._wanted, self._shape, self._placements = count, shape, placements
        # Now, or one that is no longer wanted could seize the room of a slot that is released.
        self._reserve(min(count, len(self._reservations)))

    def start_granted(self) -> list[tuple[int, Shape]]:
        """Start the requested slots whose resources have come. Call this often.

        A `fit` that waits for resources cannot be cancelled. So a placement group waits in its
        stead, which is also what an autoscaler sees, and makes way once `fit` has asked.
        """
        table = ray.util.placement_group_table
        granted = [group for group in self._reservations if table(group)["state"] == "CREATED"]
        if granted:
            self._earlier_groups = set(table())
        started = [self._start(group) for group in granted]
        placed = all(slot.workers for slot in self._slots.values())
        self._remove_granted(at_once=placed)
        if placed:  # Until then a new group might take the resources of a slot that is starting.
            self._reserve(min(self._wanted, _MOST_STARTING))
        return started

    def is_placed(self, number: int) -> bool:
        return number in self._slots and bool(self._slots[number].workers)

    def places(self) -> dict[int, list[Place]]:
        """Return where the workers of each slot are."""
        return {number: list(slot.places) for number, slot in self._slots.items()}

    def on_placed(self, number: int, placed: Placed) -> None:
        slot = self._slots.get(number)
        if not slot:  # It was released before it had workers.
            ray.kill(placed.actor)
            return
        slot.workers.append(placed.actor)
        if placed.on_card and Place(placed.on_card.node) in slot.places:
            slot.places.remove(Place(placed.on_card.node))
            slot.places.append(placed.on_card)

    def release(self, number: int, *, kill: bool) -> None:
        """End a slot, by asking its idle workers to return or by killing them.

        Either ends `fit`.
        """
        slot = self._slots.pop(number)
        self._ending.append(slot.ended)
        self._ending = [ended for ended in self._ending if not ended.done()]
        if kill:
            for worker in slot.workers:
                ray.kill(worker)
        else:
            self.send([(("request", number, rank), None) for rank in range(slot.shape.workers)])

    def send(self, letters: Sequence[Letter]) -> None:
        if letters:
            self.mailbox.put.remote(letters)

    def close(self, handle_posts: Callable[[], None]) -> None:
        """End all slots and wait for each `fit`, so that nothing is left on the cluster."""
        self._reserve(0)
        self._remove_granted(at_once=True)
        for number in list(self._slots):
            self.release(number, kill=True)
        deadline = time.monotonic() + _CLOSE_SECONDS
        while not all(ended.done() for ended in self._ending) and time.monotonic() < deadline:
            handle_posts()
        self._closed = True
        ray.kill(self.mailbox)
        self._reader.join()

    def _read_mail(self) -> None:
        try:
            while True:
                for slot, rank, pickled in ray.get(self.mailbox.get_all.remote(DRIVER)):
                    self._post(Mail(slot, rank, pickle.loads(pickled)))
        except Exception as error:
            if not self._closed:
                self._post(RunError(f"A process of Ray was lost. Resume the job. {error}"))

    def _start(self, group: PlacementGroup) -> tuple[int, Shape]:
        number, shape = next(self._numbers), self._shape
        assert shape is not None
        self._reservations.remove(group)
        self._granted.append(group)
        self._wanted -= 1
        nodes = list(ray.util.placement_group_table(group)["bundles_to_node_id"].values())
        setup = replace(
            self._setup,
            mailbox=self.mailbox,
            slot=number,
            threads=shape.cpus,
            has_gpu=shape.gpus > 0,
        )
        ended = start_slot(setup, shape, nodes, self._timeout, self._private)
        ended.add_done_callback(lambda ended: self._post(Exited(number, ended.result())))
        self._slots[number] = _Slot(shape, ended, [Place(node) for node in nodes])
        return number, shape

    def _remove_granted(self, *, at_once: bool) -> None:
        """Remove the granted placement groups once `fit` has asked for its own.

        Any sooner, and on a busy cluster another job would take the resources.
        """
        if not self._granted:
            return
        groups = ray.util.placement_group_table()
        new = [groups[name] for name in groups.keys() - self._earlier_groups]
        if at_once or any("CPU" in group["bundles"][0] for group in new):
            self._reserve(0)
            while self._granted:
                ray.util.remove_placement_group(self._granted.pop())

    def _reserve(self, count: int) -> None:
        while len(self._reservations) > count:
            ray.util.remove_placement_group(self._reservations.pop())
        while self._shape and len(self._reservations) < count:
            bundles = [self._shape.resources] * self._shape.workers
            selectors: Any = None
            to_come = self._wanted - len(self._reservations)
            if to_come <= len(self._placements):
                selectors = [{"ray.io/node-id": node} for node in self._placements[-to_come]]
            group = ray.util.placement_group(bundles, bundle_label_selector=selectors)
            self._reservations.append(group)
