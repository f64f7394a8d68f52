"""What the ranks of a trial agree on: torchrun's variables, and their working directory."""

import contextlib
import os
import socket
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrator.programs.contract import Supervisor

RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK")
"""These variables say which of the ranks a worker is."""
_POLL_SECONDS = 0.02
_LEAVING_SECONDS = 11
"""After this long, the other ranks of a trial that is over have been killed."""


def rank_variables() -> dict[str, str]:
    """Return this worker's rank variables, which default to those of a lone worker."""
    return {name: os.environ.get(name, "1" if "SIZE" in name else "0") for name in RANK_VARIABLES}


def torchrun_variables(supervisor: Supervisor) -> dict[str, str]:
    """Return the variables that torchrun would set, with a new port for each trial."""
    ranks = rank_variables()
    announced: dict[str, Any] = {f"node of {supervisor.rank}": ranks["NODE_RANK"]}
    if not supervisor.rank:
        with socket.socket() as unused:
            unused.bind(("", 0))
            announced["rendezvous"] = [supervisor.host, unused.getsockname()[1]]
    supervisor.sync_ranks(**announced)
    node_keys = [f"node of {rank}" for rank in range(supervisor.workers)]
    shared = _wait_for(supervisor, node_keys)
    host, port = shared.get("rendezvous", (supervisor.host, 0))
    return ranks | {
        "MASTER_ADDR": host,
        "MASTER_PORT": str(port),
        "GROUP_RANK": ranks["NODE_RANK"],
        "GROUP_WORLD_SIZE": str(len({shared.get(key) for key in node_keys})),
        "ROLE_NAME": "default",
        "ROLE_RANK": ranks["RANK"],
        "ROLE_WORLD_SIZE": ranks["WORLD_SIZE"],
        "TORCHELASTIC_RUN_ID": f"trial-{port}",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
    }


@contextlib.contextmanager
def places_hidden(hidden: bool) -> Iterator[None]:
    """Hide the rank variables, since code that finds RANK takes itself for one of several."""
    before = {
        name: os.environ.pop(name) for name in RANK_VARIABLES if hidden and name in os.environ
    }
    try:
        yield
    finally:
        os.environ.update(before)


@contextlib.contextmanager
def common_directory(directory: str, supervisor: Supervisor) -> Iterator[str]:
    """Ranks on rank 0's machine run in its directory, as one may read what another has written.

    Rank 0 is the last to leave it.
    """
    if supervisor.workers == 1:
        yield directory
    elif supervisor.rank:
        of_rank_0 = _wait_for(supervisor, ["directory"]).get("directory", directory)
        try:
            yield of_rank_0 if Path(of_rank_0).is_dir() else directory
        finally:
            supervisor.sync_ranks(**{f"{supervisor.rank} has left": True})
    else:
        supervisor.sync_ranks(directory=directory)
        yield directory
        others = [f"{rank} has left" for rank in range(1, supervisor.workers)]
        _wait_for(supervisor, others, _LEAVING_SECONDS)


def _wait_for(supervisor: Supervisor, keys: list[str], patience: float = 0) -> dict[str, Any]:
    """Wait until the ranks share these keys, or `patience` seconds after the trial's end."""
    give_up_at = None
    while True:
        shared = supervisor.sync_ranks()
        if give_up_at is None and (shared.get("interrupt") or "over" in shared):
            give_up_at = time.monotonic() + patience
        has_timed_out = give_up_at is not None and time.monotonic() >= give_up_at
        if has_timed_out or all(key in shared for key in keys):
            return shared
        time.sleep(_POLL_SECONDS)
