"""The function that Ray Train runs on each worker of a slot."""

import contextlib
import importlib
import os
import sys
from typing import Any

import ray

from orchestrator.cluster.channel import RayChannel, WorkerSetup
from orchestrator.cluster.worker_variables import forget_ray_settings
from orchestrator.forking.owner import Forker
from orchestrator.forking.server import limit_threads
from orchestrator.worker.protocol import WorkerMessage
from orchestrator.worker.serving import IsolatingWorker, Worker


def serve(setup: WorkerSetup) -> None:
    _adopt_drivers_paths(setup)
    rank, workers = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    channel = RayChannel(setup.mailbox, setup.slot, rank)
    with contextlib.closing(Forker(setup.fork_token)) as forker:
        fields: dict[str, Any] = {
            "rank": rank,
            "workers": workers,
            "distributed": workers > 1,
            "host": ray.util.get_node_ip_address(),
            "forker": forker,
        }
        if setup.launches:
            os.environ["OMP_NUM_THREADS"] = str(setup.threads)
            worker = Worker(channel, **fields)
        else:
            limit_threads(setup.threads)
            worker = IsolatingWorker(channel, setup.has_gpu, **fields)
        channel.send(WorkerMessage(state="ready"))
        while delivery := channel.next_request():
            worker.handle(delivery)


def _adopt_drivers_paths(setup: WorkerSetup) -> None:
    """Let the user's imports and relative paths mean here what they meant on the driver."""
    with contextlib.suppress(OSError):
        os.chdir(setup.directory)
    forget_ray_settings()
    importlib.invalidate_caches()
    sys.path += [entry for entry in setup.import_path if entry not in sys.path]
