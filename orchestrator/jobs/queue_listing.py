"""`orchestrator queue`: finding the clusters that are meant, and asking each for its jobs."""

import contextlib
import dataclasses
import json
import os
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from orchestrator.cluster import local_ray
from orchestrator.cluster.connect import choose_address, joined
from orchestrator.control.queueing.actor import list_queue
from orchestrator.errors import InputError, RunError
from orchestrator.forking import client

_MARK = "orchestrator-queue: "
"""Begins the line of a Ray job's log that carries the list back."""


def queued_jobs(address: str | None, say: Callable[[str], None]) -> list[dict[str, Any]]:
    """Without an address: on each Ray of this machine that a job might choose. None is started."""
    address = address or os.environ.get("RAY_ADDRESS")
    if address == "local":
        raise InputError("A job with the address `local` has a Ray of its own, and so no queue.")
    if address and address.startswith(("http://", "https://")):
        return _through_dashboard(address)
    chosen = choose_address(address, say)
    jobs = _on_cluster(chosen) if chosen else []
    if not address:
        for shared in local_ray.running():
            jobs += _on_local_ray(shared)
    return jobs


def print_for_submitter() -> None:
    """The cluster's side of `_through_dashboard`."""
    print(_MARK + json.dumps(queued_jobs(None, print)))


def _on_cluster(address: str) -> list[dict[str, Any]]:
    with joined(address, uuid.uuid4().hex):
        return [dataclasses.asdict(entry) for entry in list_queue()]


def _on_local_ray(shared: local_ray.LocalRay) -> list[dict[str, Any]]:
    """A connection to its keeper holds it meanwhile, since Ray kills a process that loses it."""
    with client.connect(shared.socket_path) or contextlib.nullcontext():
        held = local_ray.ask_keeper(shared.socket_path, "status")
        return _on_cluster(held.address) if held and held.jobs else []


def _through_dashboard(address: str) -> list[dict[str, Any]]:
    """A dashboard cannot call an actor, so a small Ray job does."""
    from orchestrator.jobs.submission.bundle import Bundle
    from orchestrator.jobs.submission.client import Jobs

    cluster = Jobs(address)
    with tempfile.TemporaryDirectory() as scratch:
        archive = Path(scratch, "job.zip")
        Bundle([]).write(archive, {"action": "queue"})
        name = cluster.start(archive, [], {})
    log = list(cluster.lines(name, follow=True))
    for line in log:
        if line.startswith(_MARK):
            return list(json.loads(line.removeprefix(_MARK)))
    cause = cluster.status(name).message or "\n".join(log[-5:])
    raise RunError(f"The queue at {address} could not be read:\n{cause}")
