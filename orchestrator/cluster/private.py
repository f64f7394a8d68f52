"""A Ray of the job's own, which listens on loopback only and ends with this process.

A child process starts it, because Ray reads from the environment, as it is imported, whether to
listen on every interface.
"""

import contextlib
import functools
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from orchestrator.cluster.worker_variables import PRIVATE_RAY_VARIABLES
from orchestrator.errors import RunError
from orchestrator.forking.client import RAY_IMPORTS
from orchestrator.forking.owner import ForkServer

_LONGEST_TEMP_DIR = 36
"""Ray puts sockets about 65 characters below it, and on a Mac their paths may have 103 at most."""

_HEAD = """
import json, sys, ray
ray.init("local", include_dashboard=False, log_to_driver=False, logging_level="ERROR",
         **json.loads(sys.argv[1]))
print("address", ray.get_runtime_context().gcs_address, flush=True)
sys.stdin.readline()
ray.shutdown()
"""


def ray_temp_dir() -> Path:
    """Where Ray keeps its files. It heeds TMPDIR on Linux only."""
    system = os.environ.get("TMPDIR") if sys.platform == "linux" else None
    return Path(os.environ.get("RAY_TMPDIR") or system or "/tmp", "ray")


@dataclass(frozen=True)
class Head:
    address: str
    raylet: psutil.Process

    def is_running(self) -> bool:
        return is_running(self.raylet)


def is_running(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.Error:
        return False


def _environment() -> dict[str, str]:
    """Of a private Ray's processes."""
    environment = PRIVATE_RAY_VARIABLES | os.environ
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
    """The one for a private Ray. A job enters this early, so that it imports during the checks."""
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
    """`options` go to `ray.init`."""
    with subprocess.Popen(
        [sys.executable, "-P", "-c", _HEAD, json.dumps(options)],
        env=_environment(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,  # Ctrl-C is for the job, which needs Ray for its checkpoints
    ) as head:
        assert head.stdin and head.stdout
        try:
            meanwhile()
            if not (said := next((s for s in head.stdout if s.startswith("address ")), None)):
                raise RunError(f"A private Ray could not be started. See {ray_temp_dir()}.")
            host, _, port = said.split()[1].rpartition(":")
            # For 127.0.0.1, spelt so, `ray.init` would try this machine's outward address.
            family = psutil.Process(head.pid).children()
            raylet = next(process for process in family if process.name() == "raylet")
            yield Head(f"{_SPELLINGS.get(host, host)}:{port}", raylet)
        finally:
            _end(head)


def _end(head: subprocess.Popen[str]) -> None:
    """Nothing in it is worth keeping, and Ray's own shutdown takes over a second.

    Its processes are known by their session, since those of a raylet that has died are orphans.
    """
    for pid in psutil.pids():
        with contextlib.suppress(OSError):
            if os.getsid(pid) == head.pid:
                os.kill(pid, signal.SIGKILL)


_SPELLINGS = {"127.0.0.1": "[::ffff:127.0.0.1]", "[::1]": "[0::1]"}
