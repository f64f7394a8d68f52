"""The Ray that one user's jobs share on a machine: finding its keeper, or starting one.

A keeper (`keeper.py`) listens on a Unix socket, whose name is a digest of all that jobs must have
in common to share it. It stays for as long as anyone is connected. The system closes the
connection of a job that is killed, so no record can go stale. `up` has it stay between jobs,
and `down` lets it go.
"""

import contextlib
import hashlib
import json
import os
import site
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from orchestrator.cluster.private import fork_server, is_running, ray_temp_dir
from orchestrator.environment import in_batch_job
from orchestrator.errors import RunError
from orchestrator.forking import client
from orchestrator.usercode.package_files import own_files

_ALSO_READ_AT_START = (
    *("OMP_NUM_THREADS", "CUBLAS_", "NVIDIA_", "NCCL_", "GLOO_"),
    *("AWS_", "GOOGLE_", "AZURE_", "HADOOP_"),
)
"""Ray's or a GPU's processes read these as they start, besides those that a fork server does."""
_TERMINAL_VARIABLES = (
    *("LANG", "LC_", "RAY_ADDRESS", "RAY_TMPDIR", "PYTHONIOENCODING", "PYTHONDONTWRITEBYTECODE"),
    *("PYTHONSTARTUP", "PYTHON_BASIC_REPL", "PYTHON_FROZEN_MODULES"),
)
"""These differ between a user's shells and notebooks, and change nothing that a trial computes."""
_RANK_VARIABLES = {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK"}
_LONGEST_FOLDER = 70
"""On a Mac a socket's path may have 103 characters."""
_TRIES = 5
_STATUS_SECONDS = 5
_ENDING_SECONDS = 10
_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class LocalRay:
    """What a keeper says of its Ray. `keeper`, `raylet` and `jobs` are process ids."""

    socket_path: str
    keeper: int
    raylet: int
    jobs: list[int]
    address: str
    fork_token: str
    kept: bool
    """Whether `orchestrator up` keeps it between jobs."""
    slots: int | None
    """The most trials that a job may run at once."""
    traits: dict[str, str]
    environment: dict[str, str]
    """The environment of the keeper, and so of every process of its Ray."""

    def mismatch(self) -> str | None:
        """Return why this process cannot share the Ray, or None if it can."""
        ours = traits()
        for name in [*ours, *self.traits]:
            if ours.get(name) != self.traits.get(name):
                return f"it was started with another {name}"
        return None

    def changes(self) -> dict[str, str | None]:
        """Return the variables that make its environment this process's. None removes one."""
        names = {*self.environment, *os.environ} - _RANK_VARIABLES
        return {n: os.environ.get(n) for n in names if os.environ.get(n) != self.environment.get(n)}


def traits() -> dict[str, str]:
    """Return what jobs must have in common to share a Ray.

    A running process cannot change any of it.
    """
    found = {"Python": sys.prefix, "version of a package": _packages(), "group": str(os.getegid())}
    if sys.platform == "linux":
        found["CPU affinity"] = str(sorted(os.sched_getaffinity(0)))
    for name, value in sorted(os.environ.items()):
        is_read = client.is_read_on_import(name) or name.startswith(_ALSO_READ_AT_START)
        if is_read and not name.startswith(_TERMINAL_VARIABLES):
            found[name] = value
    if _has_relative_import_path():
        found["directory for its relative PYTHONPATH"] = str(Path.cwd())
    return found


def folder() -> Path:
    """Return the folder of the keepers' sockets and logs. Only its user may enter it."""
    path = ray_temp_dir().with_name(f"orchestrator-{os.getuid()}")
    if len(bytes(path)) > _LONGEST_FOLDER:
        return Path("/tmp", f"{path.name}-{_digest(str(path))}")
    return path


def socket_path() -> str:
    """Return the socket of the keeper that suits this process."""
    return str(folder() / f"{_digest(client.namespaces())}-{_digest(traits())}")


def running() -> list[LocalRay]:
    """Return this user's shared Rays that are ready, without starting one."""
    paths = folder().glob(f"{_digest(client.namespaces())}-*")
    found = (ask_keeper(str(path), "status") for path in sorted(paths) if path.is_socket())
    return [ray for ray in found if ray]


def ask_keeper(path: str, request: str) -> LocalRay | None:
    """Send a request that starts nothing. Return None if there is no Ray behind that socket."""
    with contextlib.suppress(OSError):
        if connection := client.connect(path):
            with connection:
                connection.settimeout(_STATUS_SECONDS)
                _send(connection, {"request": request})
                return _receive(connection)
    return None


@contextlib.contextmanager
def using(
    request: str, meanwhile: Callable[[], object] = lambda: None, slots: int | None = None
) -> Iterator[LocalRay]:
    """Find or start the Ray that suits this process. It stays for the length of the block.

    Raises PermissionError if the folder of the sockets is not this user's alone.
    """
    path = socket_path()
    message = {"request": request, "pid": os.getpid(), "traits": traits(), "slots": slots}
    for _ in range(_TRIES):  # A keeper may end just as it is asked.
        with _connected(path) as connection:
            _send(connection, message)
            meanwhile()
            if ray := _receive(connection):
                yield ray
                return
    raise RunError(f"A private Ray could not be started. See {path}.log.")


@contextlib.contextmanager
def early_fork_server(address: str | None) -> Iterator[None]:
    """Start the fork server of a job that will likely use a local Ray, to import meanwhile.

    A keeper starts its fork server at once, but Ray only when a job asks for that.
    """
    named = address or os.environ.get("RAY_ADDRESS")
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        yield
        return
    with contextlib.ExitStack() as stack:
        if named == "local" or (not named and in_batch_job()):
            stack.enter_context(fork_server())
        elif not named:
            with contextlib.suppress(OSError):  # The job meets it again, and tells the user.
                stack.enter_context(_connected(socket_path()))
        yield


@contextlib.contextmanager
def _connected(path: str) -> Iterator[socket.socket]:
    with client.connect_or_start(path, _start_keeper) as connection:
        try:
            yield connection
        finally:
            with contextlib.suppress(OSError):  # A fork of this process may have a copy of it.
                connection.shutdown(socket.SHUT_RDWR)


def _start_keeper(listener: socket.socket) -> None:
    directory = Path.cwd() if _has_relative_import_path() else folder()
    with Path(f"{listener.getsockname()}.log").open("w") as log:
        starter = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "orchestrator.cluster.keeper",
                str(listener.fileno()),
                directory,
            ],
            cwd=Path(__file__).parents[2],  # so that it is this copy of the package
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[listener.fileno()],
            start_new_session=True,
        )
    threading.Thread(target=starter.wait, daemon=True).start()  # It forks, and ends at once.


def _send(connection: socket.socket, message: dict[str, Any]) -> None:
    with contextlib.suppress(ConnectionError):  # Then there will be no answer either.
        connection.sendall(json.dumps(message).encode() + b"\n")


def _receive(connection: socket.socket) -> LocalRay | None:
    try:
        with connection.makefile("rb") as lines:
            answer = json.loads(lines.readline())
    except (ConnectionError, ValueError):
        return None
    if answer and "error" in answer:
        raise RunError(answer["error"])
    return LocalRay(**answer) if answer else None


def _has_relative_import_path() -> bool:
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return any(entry and not Path(entry).is_absolute() for entry in entries)


def _packages() -> str:
    """Return a stamp that changes when a package is installed or removed, or ours is edited."""
    ours = own_files().values()
    folders = [Path(path) for path in (*site.getsitepackages(), site.getusersitepackages())]
    paths = [*ours, *filter(Path.is_dir, folders)]
    return f"{min(ours)} {max(path.stat().st_mtime_ns for path in paths)}"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


def up(slots: int | None) -> str:
    """Start a Ray that stays between jobs. Return a sentence for the user once it is ready."""
    if in_batch_job():
        return "Nothing was started: under a batch system, each job has a Ray of its own."
    for ray in _kept():
        if ray.mismatch():
            ask_keeper(ray.socket_path, "down")  # It ends after its last job.
        elif slots in (None, ray.slots):
            return "It is up already."
    try:
        with using("up", slots=slots):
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
            ask_keeper(ray.socket_path, "down")
            deadline = time.monotonic() + _ENDING_SECONDS  # A job may have come just now.
            while is_running(keeper) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
    return bool(kept)


def _kept() -> list[LocalRay]:
    return [ray for ray in running() if ray.kept]
