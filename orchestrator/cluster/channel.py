"""What a worker gets as it starts, and its line to the controller through the mailbox."""

import pickle
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import ray

from orchestrator.cluster.mailbox import DRIVER
from orchestrator.cluster.resources import Place
from orchestrator.worker.protocol import Reply, TrialRequest, WorkerMessage

if TYPE_CHECKING:
    from orchestrator.data.prepare.prepared import Prepared


@dataclass(frozen=True)
class WorkerSetup:
    directory: str
    import_path: list[str]
    launches: bool = False
    """Its trials are scripts or commands, so it needs neither torch nor a process group."""
    fork_token: str | None = None
    """The token of the job's fork servers, if Ray's processes come from those."""
    mailbox: Any = None
    slot: int = 0
    threads: int = 1
    has_gpu: bool = False


@dataclass(frozen=True)
class Placed:
    """A worker has its resources. It can be killed through `actor`."""

    actor: Any
    on_card: Place | None = None
    """The worker's node and card, if it has a GPU."""


@dataclass(frozen=True)
class RayDelivery:
    pickled: bytes
    """Unpickling the request may import the user's code."""
    reference: Any
    """The reference to the prepared data in Ray's object store."""

    def request(self) -> TrialRequest:
        request: TrialRequest = pickle.loads(self.pickled)
        return request

    def data(self) -> "Prepared":
        prepared: Prepared = ray.get(self.reference)
        return prepared


@dataclass(frozen=True)
class RayChannel:
    """One rank's end. The mailbox gets only plain values, so that it need import nothing."""

    mailbox: Any
    slot: int
    rank: int

    def ask(self, message: WorkerMessage) -> Reply:
        reply = self.mailbox.get.remote(("reply", self.slot, self.rank), self._letters(message))
        return Reply(*ray.get(reply))

    def send(self, message: WorkerMessage | Placed) -> None:
        self.mailbox.put.remote(self._letters(message))

    def next_request(self) -> RayDelivery | None:
        """Wait for the next request. Return None when the slot is to end."""
        request = ray.get(self.mailbox.get.remote(("request", self.slot, self.rank)))
        return RayDelivery(*request) if request else None

    def _letters(self, message: WorkerMessage | Placed) -> list[tuple[str, Any]]:
        return [(DRIVER, (self.slot, self.rank, pickle.dumps(message)))]
