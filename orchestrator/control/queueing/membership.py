"""A job's place in the queue: a thread that renews its claim and passes on the grants."""

import contextlib
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayActorError

from orchestrator.control.queueing import actor
from orchestrator.control.queueing.actor import Entry
from orchestrator.control.queueing.claims import EVERYTHING, Claim, Grant
from orchestrator.errors import RunError

_POLL_SECONDS = 0.05
_LEAVING_SECONDS = 2
_HUNG_SECONDS = 60


class Membership:
    """While no queue answers, a job keeps its last grant. Whichever job notices starts a new one.

    The renewals have a thread, since the job's loop may be held up for longer than a claim lasts.
    """

    def __init__(self, post: Callable[[Grant | Exception], None]) -> None:
        self._post, self._job = post, uuid.uuid4().hex
        self._queue: Any = None
        self._is_host = False
        self._find_or_start_queue()
        # A job that has found no queue is alone, and need not wait for its own to start.
        self.first_grant = EVERYTHING if self._is_host else Grant(0)
        self._latest: tuple[Claim, Entry] | None = None
        self._wake = threading.Event()
        self._stopped = False
        self._thread = threading.Thread(target=self._keep_renewing, name="queue", daemon=True)
        self._thread.start()

    def claim(self, claim: Claim, entry: Entry) -> None:
        self._latest = claim, entry
        self._wake.set()

    def stop_renewing(self) -> None:
        """This asks nothing of Ray, which may be gone."""
        self._stopped = True
        self._wake.set()

    def leave(self) -> None:
        self.stop_renewing()
        self._thread.join()
        if self._is_host:
            ray.kill(self._queue)
        elif self._queue:
            ray.wait([self._queue.withdraw.remote(self._job)], timeout=_LEAVING_SECONDS)

    def _find_or_start_queue(self) -> None:
        self._queue, self._is_host = actor.find_queue(), False
        if self._queue is None:
            self._queue = actor.start_queue()
            self._is_host = self._queue is not None

    def _keep_renewing(self) -> None:
        try:
            self._renew_until_stopped()
        except Exception as error:
            if not self._stopped:
                self._post(RunError(f"The cluster's queue has failed. Resume the job. {error}"))

    def _renew_until_stopped(self) -> None:
        last: Grant | None = None
        is_replaced = False
        trusted_from = 0.0
        while not self._stopped:
            self._wake.wait(actor.RENEW_SECONDS)
            self._wake.clear()
            if self._stopped or self._latest is None:
                continue
            if self._queue is None:
                self._find_or_start_queue()
                self._wake.set()
                time.sleep(_POLL_SECONDS)
                continue
            try:
                grant = self._answer_to(self._queue.renew.remote(self._job, *self._latest))
            except (RayActorError, OutOfMemoryError):  # the latter if Ray has killed it for memory
                self._queue, self._is_host = None, False
                is_replaced = last is not None
                self._wake.set()
                continue
            if is_replaced:  # Its first grants leave out the jobs that have yet to find it.
                is_replaced = False
                trusted_from = time.monotonic() + actor.SETTLING_SECONDS
            if grant and grant != last and time.monotonic() >= trusted_from:
                self._post(grant)
                last = grant

    def _answer_to(self, call: Any) -> Grant | None:
        """Wait for the grant. A queue that hangs is killed, which fails the call."""
        kill_at = time.monotonic() + _HUNG_SECONDS
        while not self._stopped:
            with contextlib.suppress(TimeoutError):
                grant: Grant | None = ray.get(call, timeout=_POLL_SECONDS)
                return grant
            if time.monotonic() > kill_at:
                ray.kill(self._queue)
        return None
