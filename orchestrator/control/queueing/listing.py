"""The jobs in the queue of the cluster that this process is connected to."""

import contextlib
import time

import ray
from ray.exceptions import GetTimeoutError, RayActorError

from orchestrator.control.queueing.actor import RENEW_SECONDS, Entry, find_queue
from orchestrator.errors import RunError

_POLL_SECONDS = 0.1
_ANSWER_SECONDS = 30


def list_queue() -> list[Entry]:
    """List the jobs by priority, and those that run before those that wait.

    A queue ends with the job that began it, so where there is none the others get time to notice.
    """
    began = last_seen = time.monotonic()
    while time.monotonic() < last_seen + 3 * RENEW_SECONDS:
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
