"""The named actor that answers each claim with a grant, and the functions that reach it."""

import contextlib
import time
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayActorError

from orchestrator.cluster.capacity import nodes_by_id, on_this_node
from orchestrator.cluster.resources import Node
from orchestrator.control.queueing.claims import Claim, Grant
from orchestrator.control.queueing.policy import decide
from orchestrator.errors import RunError

NAME, NAMESPACE = "queue", "orchestrator"
RENEW_SECONDS = 0.5
EXPIRY_SECONDS = 8.0
SETTLING_SECONDS = 1.0
"""After its first answer, a new queue has every job's claim within this time."""
_MEASURE_SECONDS = 1.0
_REST = 4
"""After a decision the queue makes none for this many times as long, and only answers."""
_POLL_SECONDS = 0.1
_ANSWER_SECONDS = 30
_REPLACEMENT_SECONDS = 3 * RENEW_SECONDS
"""Within this time another job starts a new queue, if there is any job."""


@dataclass(frozen=True)
class Entry:
    """A job, as `orchestrator queue` lists it."""

    folder: str
    status: str
    owner: str
    priority: int
    slots: int
    wanted: int
    reason: str | None


@dataclass(frozen=True)
class _Member:
    claim: Claim
    entry: Entry
    renewed_at: float


class Queue:
    """It keeps nothing that the jobs do not tell it again, so a new one can take its place."""

    def __init__(self) -> None:
        self._members: dict[str, _Member] = {}
        self._grants: dict[str, Grant] = {}
        self._nodes: dict[str, Node] = {}
        self._started_at = time.monotonic()
        self._measure_at = self._decide_at = 0.0

    def renew(self, job: str, claim: Claim, entry: Entry) -> Grant | None:
        """Store a job's claim. Return its grant, or None until a decision has included the job."""
        now = time.monotonic()
        self._members[job] = _Member(claim, entry, now)
        if now >= self._measure_at:
            self._nodes, self._measure_at = nodes_by_id(), now + _MEASURE_SECONDS
        if now >= self._decide_at:
            began = time.monotonic()
            self._drop_expired()
            claims = {name: member.claim for name, member in self._members.items()}
            self._grants = decide(claims, self._nodes)
            self._decide_at = began + (1 + _REST) * (time.monotonic() - began)
        return self._grants.get(job)

    def withdraw(self, job: str) -> None:
        self._members.pop(job, None)

    def entries(self) -> list[Entry] | None:
        """Return the jobs, or None while the queue is too new to know them all."""
        if time.monotonic() < self._started_at + SETTLING_SECONDS:
            return None
        self._drop_expired()
        return [member.entry for member in self._members.values()]

    def _drop_expired(self) -> None:
        oldest = time.monotonic() - EXPIRY_SECONDS
        self._members = {job: m for job, m in self._members.items() if m.renewed_at >= oldest}


def find_queue() -> Any:
    """Return the actor's handle, or None if there is no queue."""
    try:
        return ray.get_actor(NAME, NAMESPACE)
    except ValueError:
        return None


def start_queue() -> Any:
    """Start the actor and return its handle, or None if another job was quicker.

    The actor ends with the job that starts it, so nothing stays behind on a cluster.
    """
    actor: Any = ray.remote(Queue)
    options = {"num_cpus": 0, "resources": on_this_node(), "enable_task_events": False}
    try:
        return actor.options(name=NAME, namespace=NAMESPACE, **options).remote()
    except ValueError:
        return None


def list_queue() -> list[Entry]:
    """List the jobs by priority, and those that run before those that wait.

    A queue ends with the job that began it, so where there is none the others get time to notice.
    """
    began = last_seen = time.monotonic()
    while time.monotonic() < last_seen + _REPLACEMENT_SECONDS:
        queue = find_queue()
        if queue is not None:
            with contextlib.suppress(RayActorError, GetTimeoutError):
                entries: list[Entry] | None = ray.get(queue.entries.remote(), timeout=1)
                if entries is not None:
                    return sorted(entries, key=lambda entry: (-entry.priority, not entry.slots))
            last_seen = time.monotonic()
        if last_seen > began + _ANSWER_SECONDS:
            raise RunError(f"The cluster's queue has not answered for {_ANSWER_SECONDS} s.")
        time.sleep(_POLL_SECONDS)
    return []
