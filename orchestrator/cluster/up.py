"""`up` and `down`: having the shared Ray stay between jobs, and letting it go."""

import contextlib
import time

import psutil

from orchestrator.cluster import local_ray
from orchestrator.cluster.local_ray import LocalRay
from orchestrator.cluster.private import is_running
from orchestrator.environment import in_batch_job
from orchestrator.errors import RunError

_ENDING_SECONDS = 10


def up(slots: int | None) -> str:
    """Start a Ray that stays between jobs. Return a sentence for the user once it is ready."""
    if in_batch_job():
        return "Nothing was started: under a batch system, each job has a Ray of its own."
    for ray in _kept():
        if ray.mismatch():
            local_ray.tell(ray.socket_path, "down")  # It ends after its last job.
        elif slots in (None, ray.slots):
            return "It is up already."
    try:
        with local_ray.using("up", slots=slots):
            return "Ray is up. Jobs on this machine use it until `orchestrator down`."
    except PermissionError as error:
        raise RunError(f"{error} Remove it, or set RAY_TMPDIR.") from None


def down() -> bool:
    """End the Ray of `up`, and return whether there was one."""
    kept = _kept()
    for ray in kept:
        if ray.jobs:
            raise RunError(
                f"A job still uses it, in process {ray.jobs[0]}. Interrupt that, or wait for it."
            )
        with contextlib.suppress(psutil.NoSuchProcess):
            keeper = psutil.Process(ray.keeper)
            local_ray.tell(ray.socket_path, "down")
            deadline = time.monotonic() + _ENDING_SECONDS  # A job may have come just now.
            while is_running(keeper) and time.monotonic() < deadline:
                time.sleep(0.05)
    return bool(kept)


def _kept() -> list[LocalRay]:
    return [ray for ray in local_ray.running() if ray.kept]
