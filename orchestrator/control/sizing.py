"""How many slots a job should have, of what shape, and how many trials share a card."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from orchestrator.cluster.resources import (
    MOST_ON_A_CARD,
    WHOLE_CARD,
    Capacity,
    Node,
    Shape,
    plan_shape,
    without_one_cpu,
)
from orchestrator.config.experiment import Experiment
from orchestrator.control.queueing.claims import EVERYTHING, MOST_PENDING
from orchestrator.failure import Failure
from orchestrator.runs.state import JobState

_HEADROOM = 1.25
# Only the text of an error reaches the driver, and a script or cuBLAS gives no type at all.
_OUT_OF_MEMORY = re.compile(r"OutOfMemoryError|CUDA error: out of memory|STATUS_ALLOC_FAILED")


@dataclass
class Packing:
    """The state of `scaling.gpus_per_worker: pack`.

    Until a trial has been measured, each has a card to itself."""

    together: int | None = None
    alone: set[str] = field(default_factory=set)
    """The trials that have run out of memory beside others."""

    def measured(self, share: float | None) -> bool:
        """Take in the share of a card's memory that a trial used.

        Return whether it is the first.
        """
        if self.together or share is None:
            return False
        needed = max(share * _HEADROOM, 1 / MOST_ON_A_CARD)
        self.together = max(1, int(1 / needed))
        return True

    def overflowed(self, trial: str, failure: Failure, gpus: float) -> bool:
        """Take in a trial's failure on `gpus` of a card.

        Return whether to retry it on a whole one.
        """
        if gpus == 1 or not _OUT_OF_MEMORY.search(failure.message):
            return False
        self.alone.add(trial)
        self.together = max(1, round(1 / gpus) // 2)
        return True

    def gpus(self, waiting: Iterable[str]) -> float:
        """Return the share of a card for the next slot."""
        if not self.together or self.alone.intersection(waiting):
            return 1
        return (WHOLE_CARD // self.together) / WHOLE_CARD


class Sizing:
    def __init__(
        self, shape: Shape, concurrency: int, capacity: Capacity, packing: Packing | None = None
    ) -> None:
        self.shape = shape
        self.concurrency = concurrency
        self.packing = packing
        self.first_grant = EVERYTHING
        """It holds until the cluster's queue has answered."""
        self.can_grow = capacity.open_ended or bool(capacity.possible)
        self._capacity = capacity
        self.measure(capacity.nodes, spare_a_cpu=False)

    @classmethod
    def plan(cls, experiment: Experiment, state: JobState, capacity: Capacity) -> "Sizing":
        """Choose the shape and the number of a job's slots. Raise if no slot can ever fit."""
        asked = experiment.sweep.concurrency if state.kind == "sweep" else 1
        runs = state.planned * state.seeds
        concurrency = runs if asked == "auto" else asked
        # From the plan and not from what is left of it: the number of threads shapes the last
        # bits of a result, so a resume must come to the same.
        at_once = min(concurrency, runs)
        shape = plan_shape(experiment.scaling, experiment.train.device, at_once, capacity)
        if experiment.scaling.gpus_per_worker == "pack":
            return cls(replace(shape, gpus=1), concurrency, capacity, Packing())
        return cls(shape, concurrency, capacity)

    def measure(self, nodes: Sequence[Node], spare_a_cpu: bool) -> None:
        self._nodes = nodes
        self.spare_a_cpu = spare_a_cpu
        self.fit_now = self.shape.slots_on(nodes)
        self.fit_at_most = self._capacity.most_slots(self.shape)

    def repack(self, waiting: Iterable[str]) -> None:
        """Give the next slot the share of a card that the waiting trials call for."""
        if self.packing and (gpus := self.packing.gpus(waiting)) != self.shape.gpus:
            self.shape = replace(self.shape, gpus=gpus)
            self.measure(self._nodes, self.spare_a_cpu)

    def most_for(self, trials: int) -> int:
        """Count the slots that so many trials could use if the job had the cluster to itself."""
        room = max(self.fit_now, 1)
        if self.can_grow:
            room = max(room, min(self.fit_at_most, self.fit_now + MOST_PENDING))
        return min(trials, self.concurrency, room)

    def size_for(self, trials: int) -> int:
        most = self.most_for(trials)
        if self.spare_a_cpu and not self.can_grow:
            return min(most, self.shape.slots_on(without_one_cpu(self._nodes)))
        return most
