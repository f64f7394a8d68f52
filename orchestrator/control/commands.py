"""What the controller wants done. Every `Record` is written before the commands after it act."""

from dataclasses import dataclass
from typing import Any

from orchestrator.cluster.resources import Placements, Shape
from orchestrator.control.queueing.claims import Demand
from orchestrator.search.messages import ToScheduler
from orchestrator.worker.protocol import Action, Reply


@dataclass(frozen=True)
class Record:
    """Add this to the journal. The job's state has it already."""

    entry: dict[str, Any]


@dataclass(frozen=True)
class RequestSlots:
    """Ask for `count` slots beyond those granted. This replaces the last request."""

    count: int
    shape: Shape
    placements: Placements = ()
    """The last `count` of these name the slots' nodes. If there are none, any node will do."""


@dataclass(frozen=True)
class ReleaseSlot:
    slot: int
    kill: bool
    """Its workers may be busy or hung, and so cannot be asked to return."""


@dataclass(frozen=True)
class PrepareData:
    """Prepare a trial's data. The answer is `DataReady` or `DataFailed`."""

    trial: str | None


@dataclass(frozen=True)
class DiscardFiles:
    """Delete the checkpoints of a trial that is on no slot."""

    trial: str
    model_too: bool
    """Whether to delete its model and history too, since it is about to train the same again."""


@dataclass(frozen=True)
class StartTrial:
    slot: int
    trial: str
    action: Action
    rungs: frozenset[int] | None
    """This becomes `TrialRequest.rungs`."""


@dataclass(frozen=True)
class Answer:
    slot: int
    rank: int
    reply: Reply


Command = (
    Record
    | Demand
    | RequestSlots
    | ReleaseSlot
    | PrepareData
    | DiscardFiles
    | StartTrial
    | Answer
    | ToScheduler
)
