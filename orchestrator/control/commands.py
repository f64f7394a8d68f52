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
    """So many are wanted beyond those granted. It takes the place of the last request."""

    count: int
    shape: Shape
    placements: Placements = ()
    """The last `count` say where they are to be. Empty for anywhere."""


@dataclass(frozen=True)
class ReleaseSlot:
    slot: int
    kill: bool
    """Its workers may be busy or hung, and so cannot be asked to return."""


@dataclass(frozen=True)
class PrepareData:
    """Answered by `DataReady` or `DataFailed`."""

    trial: str | None


@dataclass(frozen=True)
class DiscardFiles:
    """Delete the checkpoints of a trial that is on no slot."""

    trial: str
    model_too: bool
    """And its model and history, since it is about to train the very same again."""


@dataclass(frozen=True)
class StartTrial:
    slot: int
    trial: str
    action: Action
    rungs: frozenset[int] | None
    """As in `TrialRequest`."""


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
