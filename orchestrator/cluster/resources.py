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
        wanted = {"CPU": self.cpus, "GPU": self.gpus}
        wanted[f"accelerator_type:{self.accelerator}"] = 0.001 if self.accelerator else 0
        return {name: amount for name, amount in wanted.items() if amount}

    def slots_on(self, nodes: Sequence[Node]) -> int:
        return sum(self._workers_on(node) for node in nodes) // self.workers

    def _workers_on(self, node: Node) -> int:
        if self.accelerator and not node.get(f"accelerator_type:{self.accelerator}"):
            return 0
        by_cpu = int(node.get("CPU", 0) // self.cpus)
        if not self.gpus:
            return by_cpu
        return min(by_cpu, int(node.get("GPU", 0)) * int(1 / self.gpus + 1e-9))

    def __str__(self) -> str:
        gpus = f" and {self.gpus:g} {self.accelerator or 'GPU'}" if self.gpus else ""
        return f"{_some(self.workers, 'worker')} with {_some(self.cpus, 'CPU')}{gpus} each"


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
    lean = Shape(workers, 1, gpus, scaling.accelerator_type)
    if scaling.cpus_per_worker != "auto":
        shape = replace(lean, cpus=scaling.cpus_per_worker)
    else:
        # As many trials as fit come first; the CPUs left over become threads. But for one on
        # each node: threads wait for each other, so all stall when Ray or the driver needs a core.
        spare = without_one_cpu(nodes)
        slots = max(1, min(trials, lean.slots_on(nodes)))
        shapes = (replace(lean, cpus=cpus) for cpus in range(MOST_THREADS, 1, -1))
        shape = next((s for s in shapes if s.slots_on(spare) >= slots), lean)
    if not capacity.most_slots(shape):
        cpus, cards = (int(sum(node.get(kind, 0) for node in nodes)) for kind in ("CPU", "GPU"))
        raise InputError(
            f"A trial needs {_some(workers * shape.cpus, 'CPU')} and {workers * gpus:g} GPU "
            f"({shape}), but the cluster {'can grow to' if capacity.possible else 'has'} only "
            f"{_some(cpus, 'CPU')} and {cards} GPU available, on {_some(len(nodes), 'node')}. "
            "Change scaling.workers, cpus_per_worker, gpus_per_worker or accelerator_type."
        )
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


def _some(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
