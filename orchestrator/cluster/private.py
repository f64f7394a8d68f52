"""A Ray that listens on loopback only, and ends with this process: a job's, or a keeper's.

A child process starts it, because Ray reads from the environment, as it is imported, whether to
listen on every interface.
"""

import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from orchestrator.cluster import head
from orchestrator.cluster.worker_variables import PRIVATE_RAY_VARIABLES, TRAIN_VARIABLES
from orchestrator.errors import RunError
from orchestrator.forking.client import RAY_IMPORTS
from orchestrator.forking.owner import ForkServer

_LONGEST_TEMP_DIR = 36
"""Ray puts sockets about 65 characters below it, and on a Mac their paths may have 103 at most."""
_LOOPBACK_SPELLINGS = {"127.0.0.1": "[::ffff:127.0.0.1]", "[::1]": "[0::1]"}
"""Given the usual spelling, `ray.init` would try this machine's outward address."""


def ray_temp_dir() -> Path:
    """Return where Ray keeps its files. It heeds TMPDIR on Linux only."""
    system = os.environ.get("TMPDIR") if sys.platform == "linux" else None
    return Path(os.environ.get("RAY_TMPDIR") or system or "/tmp", "ray")


@dataclass(frozen=True)
class Head:
    address: str
    raylet: psutil.Process
    gcs_server: psutil.Process

    def is_running(self) -> bool:
        return is_running(self.raylet) and is_running(self.gcs_server)


def is_running(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def _environment() -> dict[str, str]:
    """Return the environment of a private Ray's processes."""
    environment = PRIVATE_RAY_VARIABLES | os.environ | TRAIN_VARIABLES
    environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    if len(bytes(ray_temp_dir())) > _LONGEST_TEMP_DIR:
        environment["RAY_TMPDIR"] = _short_temp_dir()
    return environment


@functools.cache
def _short_temp_dir() -> str:
    return tempfile.mkdtemp(prefix="ray-", dir="/tmp")


_servers: list[ForkServer] = []


@contextlib.contextmanager
def fork_server() -> Iterator[ForkServer]:
    """Start or reuse a private Ray's fork server.

    A job enters this early, so that it imports during the checks.
    """
    if _servers:
        yield _servers[0]
        return
    with contextlib.closing(ForkServer(_environment(), RAY_IMPORTS)) as server:
        _servers.append(server)
        try:
            yield server
        finally:
            _servers.remove(server)


@contextlib.contextmanager
def private_ray(meanwhile: Callable[[], object] = lambda: None, **options: int) -> Iterator[Head]:
    """Run a private Ray for the length of the block. `options` go to `ray.init`."""
    with subprocess.Popen(
        [sys.executable, "-P", head.__file__, json.dumps(options)],
        env=_environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,  # Ctrl-C is for the job, which needs Ray for its checkpoints
    ) as process:
        assert process.stdout
        try:
            meanwhile()
            yield _wait_for_head(process.pid, process.stdout)
        finally:
            head.kill_session(process.pid)


def _wait_for_head(pid: int, output: Iterable[str]) -> Head:
    """Read the address that `head.py` prints once its Ray runs, and find that Ray's processes."""
    line = next((line for line in output if line.startswith("address ")), None)
    if line is None:
        raise RunError(f"A private Ray could not be started. See {ray_temp_dir()}.")
    host, _, port = line.split()[1].rpartition(":")
    children = psutil.Process(pid).children()
    raylet = next(child for child in children if child.name() == "raylet")
    gcs_server = next(child for child in children if child.name() == "gcs_server")
    return Head(f"{_LOOPBACK_SPELLINGS.get(host, host)}:{port}", raylet, gcs_server)
