"""What the controller is told. A trial is named by its key, and a slot by its number."""

from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.cluster.resources import Node, Shape
from orchestrator.control.queueing.claims import Grant
from orchestrator.failure import Failure
from orchestrator.search.messages import FromScheduler
from orchestrator.worker.protocol import WorkerMessage


@dataclass(frozen=True)
class Tick:
    """Time has passed."""


@dataclass(frozen=True)
class Delayed:
    """The controller was kept from its work, as by a store that was away. No worker is to blame."""

    seconds: float


@dataclass(frozen=True)
class Interrupted:
    """The job has got a signal, or `orchestrator stop` has been run."""


@dataclass(frozen=True)
class StopRequested:
    """`orchestrator stop --trial` has been run."""

    trial: str


@dataclass(frozen=True)
class TestRequested:
    """The winner is to be scored on the test split."""

    __test__ = False  # for pytest, which goes by the name
    trial: str


@dataclass(frozen=True)
class ClusterMeasured:
    nodes: Sequence[Node]
    spare_a_cpu: bool = False
    """Whether Ray tasks of the user's are waiting for a CPU."""


@dataclass(frozen=True)
class SlotGranted:
    """Its resources are ours, and its workers are starting."""

    slot: int
    shape: Shape


@dataclass(frozen=True)
class SlotExited:
    slot: int
    cause: str
    lost_resources: bool = False
    """Another job took its resources before it had workers."""


@dataclass(frozen=True)
class WorkerReported:
    slot: int
    rank: int
    message: WorkerMessage


@dataclass(frozen=True)
class DataReady:
    trial: str | None
    """None stands for the data that all trials have in common."""


@dataclass(frozen=True)
class DataFailed:
    trial: str
    failure: Failure


Event = (
    Tick
    | Delayed
    | Interrupted
    | StopRequested
    | TestRequested
    | ClusterMeasured
    | Grant
    | SlotGranted
    | SlotExited
    | WorkerReported
    | DataReady
    | DataFailed
    | FromScheduler
)
