"""The shape of a slot, and how many of them a cluster holds."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from orchestrator.config.scaling import ScalingConfig
from orchestrator.errors import InputError

Node = Mapping[str, float]
Placements = tuple[tuple[str, ...], ...]
"""For each of some slots, the id of each worker's node."""

WHOLE_CARD = 10_000
"""Ray counts a GPU in ten-thousandths."""
_ROUNDING_ERROR = 1e-9
_ACCELERATOR_AMOUNT = 0.001
"""A worker asks for this much of its type of accelerator, only to be on a node that has it."""
MOST_ON_A_CARD = 8
"""Processes take turns on a GPU, so more gain little."""
MOST_THREADS = 8
"""The limit of `cpus_per_worker: auto`. Small models get slower, not faster, with more."""


class Place(NamedTuple):
    """Where a worker is, by Ray's ids."""

    node: str
    card: str | None = None
    """The card is None without a GPU, and until the worker has started."""


@dataclass(frozen=True)
class Shape:
    """What one slot reserves. `cpus` and `gpus` are for each worker."""

    workers: int
    cpus: int
    gpus: float
    accelerator: str | None = None

    @property
    def resources(self) -> dict[str, float]:
        """The resources of one worker, as Ray names them."""
        wanted: dict[str, float] = {"CPU": self.cpus}
        if self.gpus:
            wanted["GPU"] = self.gpus
        if self.accelerator:
            wanted[f"accelerator_type:{self.accelerator}"] = _ACCELERATOR_AMOUNT
        return wanted

    def slots_on(self, nodes: Sequence[Node]) -> int:
        return sum(self._workers_on(node) for node in nodes) // self.workers

    def _workers_on(self, node: Node) -> int:
        if self.accelerator and not node.get(f"accelerator_type:{self.accelerator}"):
            return 0
        by_cpu = int(node.get("CPU", 0) // self.cpus)
        if not self.gpus:
            return by_cpu
        return min(by_cpu, int(node.get("GPU", 0)) * int(1 / self.gpus + _ROUNDING_ERROR))

    def __str__(self) -> str:
        gpus = f" and {self.gpus:g} {self.accelerator or 'GPU'}" if self.gpus else ""
        return f"{_counted(self.workers, 'worker')} with {_counted(self.cpus, 'CPU')}{gpus} each"


@dataclass(frozen=True)
class Capacity:
    nodes: Sequence[Node]
    """The nodes that are alive now."""
    possible: Sequence[Node] = ()
    """All the nodes that an autoscaler may run. A fixed cluster has none here."""
    open_ended: bool = False
    """It has an autoscaler, but what that may start is not known."""

    @property
    def largest(self) -> Sequence[Node]:
        return self.possible or self.nodes

    def most_slots(self, shape: Shape) -> int:
        return sys.maxsize if self.open_ended else shape.slots_on(self.largest)


def plan_shape(scaling: ScalingConfig, device: str, trials: int, capacity: Capacity) -> Shape:
    """Settle each `auto` for up to `trials` at a time, and refuse what can never fit."""
    refuse_cuda_without_gpu(scaling, device)
    nodes, workers = capacity.largest, scaling.workers
    gpus = _gpus_per_worker(scaling, device, nodes)
    one_cpu_each = Shape(workers, 1, gpus, scaling.accelerator_type)
    if scaling.cpus_per_worker != "auto":
        shape = replace(one_cpu_each, cpus=scaling.cpus_per_worker)
    else:
        shape = _with_spare_cpus(one_cpu_each, trials, nodes)
    if not capacity.most_slots(shape):
        cpus, cards = (int(sum(node.get(kind, 0) for node in nodes)) for kind in ("CPU", "GPU"))
        raise InputError(
            f"A trial needs {_counted(workers * shape.cpus, 'CPU')} and {workers * gpus:g} GPU "
            f"({shape}), but the cluster {'can grow to' if capacity.possible else 'has'} only "
            f"{_counted(cpus, 'CPU')} and {cards} GPU available, "
            f"on {_counted(len(nodes), 'node')}. "
            "Change scaling.workers, cpus_per_worker, gpus_per_worker or accelerator_type."
        )
    return shape


def _with_spare_cpus(shape: Shape, trials: int, nodes: Sequence[Node]) -> Shape:
    """Give the workers, as threads, the CPUs that remain once as many trials as fit have a slot.

    One CPU of each node stays free: threads wait for each other, so all stall when Ray or the
    driver needs a core.
    """
    spare = without_one_cpu(nodes)
    slots = max(1, min(trials, shape.slots_on(nodes)))
    for cpus in range(MOST_THREADS, 1, -1):
        wider = replace(shape, cpus=cpus)
        if wider.slots_on(spare) >= slots:
            return wider
    return shape


def refuse_cuda_without_gpu(scaling: ScalingConfig, device: str) -> None:
    if device == "cuda" and scaling.gpus_per_worker == 0:
        raise InputError(
            "train.device is cuda, but with scaling.gpus_per_worker: 0 a worker sees no GPU. "
            "Leave out one of the two. Trials share a card with a fraction, such as 0.25."
        )


def without_one_cpu(nodes: Sequence[Node]) -> list[Node]:
    return [{**node, "CPU": max(node.get("CPU", 0) - 1, 0)} for node in nodes]


def _gpus_per_worker(scaling: ScalingConfig, device: str, nodes: Sequence[Node]) -> float:
    if scaling.gpus_per_worker == "pack":  # The threads are planned for a full card.
        return 1 / MOST_ON_A_CARD
    if scaling.gpus_per_worker != "auto":
        return scaling.gpus_per_worker
    found = device == "auto" and any(node.get("GPU") for node in nodes)
    return 1 if device == "cuda" or scaling.accelerator_type or found else 0


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
