"""A worker's line to the driver."""

import pickle
from dataclasses import dataclass
from typing import Any

import ray

from orchestrator.cluster.mailbox import DRIVER
from orchestrator.cluster.messages import Reply, WorkerEvent


@dataclass(frozen=True)
class Channel:
    """One rank's end of the mailbox."""

    mailbox: Any
    slot: int
    rank: int

    def send(self, event: WorkerEvent) -> Reply:
        sent = [(DRIVER, (self.slot, self.rank, pickle.dumps(event)))]
        return Reply(*ray.get(self.mailbox.get.remote(("reply", self.slot, self.rank), sent)))

    def next_request(self) -> list[Any]:
        """The reference to a `TrialRequest`, or nothing when the slot is to end."""
        return list(ray.get(self.mailbox.get.remote(("request", self.slot, self.rank))))
