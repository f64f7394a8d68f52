"""What a job tells the queue, and what it is answered.

A claim is whole in itself and holds durations, not times. So a new queue needs no history, and
the clocks of the nodes need not agree.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from orchestrator.cluster.resources import Place, Placements, Shape

MOST_PENDING = 4
"""The slots that a job asks of an autoscaler, beyond those for which there is room."""


@dataclass(frozen=True)
class HeldSlot:
    number: int
    shape: Shape
    seconds: float = 0.0
    """The time since its workers became ready."""
    is_idle: bool = False
    is_leaving: bool = False
    """Its trial has been told to write a checkpoint and leave."""


@dataclass(frozen=True)
class Demand:
    """The part of a claim that the job's controller knows."""

    shape: Shape
    wanted: int
    """The number of slots that it wants, including those that it holds."""
    held: Sequence[HeldSlot] = ()
    can_pause: bool = True
    can_grow: bool = False
    """The cluster has an autoscaler."""
    unchanged_for: float = 0.0
    """Seconds since the number of its slots last changed, or else since it came."""
    served: float = 0.0
    """The seconds for which it had held any slot before that."""


@dataclass(frozen=True)
class Claim:
    owner: str
    priority: int
    demand: Demand
    places: Mapping[int, Sequence[Place]]
    """For each held slot, where its workers are."""


@dataclass(frozen=True)
class Grant:
    slots: int
    """How many slots the job may hold or ask Ray for."""
    leave: frozenset[int] = frozenset()
    """The slots that it is to give back."""
    placements: Placements = ()
    """The nodes of its new slots. If there are none, any node will do."""
    reason: str | None = None
    """Why it has no slot."""


EVERYTHING = Grant(sys.maxsize)
"""The grant of a job that has the cluster to itself."""
