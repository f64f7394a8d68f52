"""Joining a Ray cluster or the user's local Ray, or starting a private one."""

import contextlib
import gc
import json
import logging
import os
import socket
import sys
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import psutil
import ray
from ray.exceptions import AuthenticationError

from orchestrator.cluster import local_ray
from orchestrator.cluster.private import fork_server, is_running, private_ray, ray_temp_dir
from orchestrator.cluster.worker_variables import py_executable, setup_hook
from orchestrator.environment import in_batch_job, variables
from orchestrator.errors import InputError, RunError
from orchestrator.storage import Folder

_ADDRESS_FILE = "ray_current_cluster"
_CONNECT_SECONDS = 3
_STARTING = "Starting a private Ray on this machine."


@dataclass(frozen=True)
class Connection:
    private: bool
    """Whether the cluster listens on loopback alone."""
    fork_token: str | None = None
    """The token of the fork servers. It is None where Ray's processes start as usual."""
    raylet: psutil.Process | None = None
    """Only a private Ray has its raylet here."""
    most_slots: int | None = None
    name: str = "The job's Ray"

    def check(self) -> None:
        if self.raylet and not is_running(self.raylet):
            raise RayLost(f"{self.name} has ended, and the workers with it.")


class RayLost(RunError):
    pass


@contextlib.contextmanager
def connect(
    address: str | None,
    notify: Callable[[str], None],
    meanwhile: Callable[[], object] = lambda: None,
) -> Iterator[Connection]:
    """Be connected for the length of the block.

    `meanwhile` is done before joining, and while a private Ray starts.
    """
    if ray.is_initialized():
        if address:
            raise InputError(f"Cannot join {address}: this process is connected to Ray already.")
        notify("Using the Ray cluster that this process is connected to.")
        yield Connection(private=False)
        return
    if address := choose_address(address or os.environ.get("RAY_ADDRESS"), notify):
        meanwhile()
        notify(f"Joining the Ray cluster at {address}.")
        with joined(address, uuid.uuid4().hex) as token:
            yield Connection(private=False, fork_token=token)
        return
    notify(_STARTING)
    with (
        fork_server() as server,
        private_ray(meanwhile) as head,
        joined(head.address, server.token) as token,
    ):
        yield Connection(private=True, fork_token=token, raylet=head.raylet)


@contextlib.contextmanager
def connect_job(
    address: str | None,
    notify: Callable[[str], None],
    meanwhile: Callable[[], object],
) -> Iterator[Connection]:
    """Connect as `connect` does, but share a local Ray with the user's other jobs."""
    named = address or os.environ.get("RAY_ADDRESS") or ray.is_initialized()
    if not (named or in_batch_job()):
        running = local_ray.running()
        is_up = any(other.kept and not other.mismatch() for other in running)
        address = None if is_up else choose_address(None, notify)
        if not address:
            _notify_of_choice(running, notify)
            with _connect_shared(notify, meanwhile) as connection:
                yield connection
            return
    with connect(address, notify, meanwhile) as connection:
        yield connection


def _notify_of_choice(running: list[local_ray.LocalRay], notify: Callable[[str], None]) -> None:
    suitable = [other for other in running if not other.mismatch()]
    if suitable and suitable[0].kept:
        notify("Using the Ray of `orchestrator up`.")
        return
    if suitable:
        notify("Sharing the private Ray of your other jobs on this machine.")
        return
    for other in running:
        why = other.mismatch()
        if other.kept:
            notify(f"`orchestrator up` is not used, as {why}. Run `up` from here to renew it.")
        elif other.jobs:
            notify(f"The Ray of your job in process {other.jobs[0]} is not shared, as {why}.")
    notify(_STARTING)


@contextlib.contextmanager
def _connect_shared(
    notify: Callable[[str], None], meanwhile: Callable[[], object]
) -> Iterator[Connection]:
    with contextlib.ExitStack() as stack:
        try:
            shared = stack.enter_context(local_ray.using("job", meanwhile))
        except OSError as error:
            notify(f"Your other jobs cannot share this Ray: {error}")
            connection = stack.enter_context(connect("local", lambda text: None, meanwhile))
        else:
            raylet = psutil.Process(shared.raylet)
            hook = {"worker_process_setup_hook": setup_hook(shared.changes())}
            token = stack.enter_context(joined(shared.address, shared.fork_token, hook))
            name = "The Ray of `orchestrator up`" if shared.kept else Connection.name
            connection = Connection(True, token, raylet, shared.slots, name)
        yield connection


@contextlib.contextmanager
def joined(
    address: str, token: str, runtime_env: Mapping[str, Any] | None = None
) -> Iterator[str | None]:
    """Join a cluster for the block. Yield the token, if Ray's processes are to be forked."""
    forks = sys.platform == "linux" and not _has_own_interpreter()
    runtime_env = dict(runtime_env or {})
    if forks:
        runtime_env["py_executable"] = py_executable(token)
    is_lost = False
    try:
        join(address, runtime_env or None)
        yield token if forks else None
    except RayLost:
        is_lost = True  # Leaving it would hang or crash, before the job's record is complete.
        raise
    finally:
        if not is_lost:
            _leave()


def _leave() -> None:
    """Ray ends the process if another thread collects one of its objects meanwhile."""
    was_collecting = gc.isenabled()
    gc.disable()
    ray.shutdown()
    if was_collecting:
        gc.enable()


def _has_own_interpreter() -> bool:
    """Whether this runs as a Ray job whose submitter has chosen how its processes start."""
    config = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR") or "{}")
    runtime_env = config.get("runtime_env") or {}
    return any(runtime_env.get(key) for key in ("py_executable", "image_uri", "container"))


def choose_address(address: str | None, notify: Callable[[str], None]) -> str | None:
    """Return the address to join, which is known to answer, or None for a private cluster."""
    if address == "local":
        return None
    if address and address != "auto":
        if "://" in address:
            raise InputError(
                f"{address} is not the address of a Ray head, which looks like host:6379. "
                "Run the command on a node of the cluster."
            )
        if not _is_reachable(address):
            raise InputError(
                f"No Ray cluster answers at {address}. Check the host and port that `ray start "
                "--head` printed, or leave out --address and RAY_ADDRESS for a private Ray."
            )
        return address
    started_here = _address_of_ray_start(notify, of_any_user=address == "auto")
    if started_here and _is_reachable(started_here):
        return started_here
    if address:
        raise InputError("The address is 'auto', but no cluster from `ray start` is running here.")
    if started_here:
        # ray.init would trust the stale address and wait for many minutes.
        notify(f"The cluster that `ray start` began at {started_here} no longer answers.")
    return None


def _address_of_ray_start(notify: Callable[[str], None], of_any_user: bool) -> str | None:
    """Read the address that `ray start` has left.

    Another user's is not trusted unasked, since all users share the folder, and a job sends its
    code to that address.
    """
    file = ray_temp_dir() / _ADDRESS_FILE
    try:
        if not file.is_file():
            return None
        with file.open(errors="replace") as opened:
            owners = {file.lstat().st_uid, os.fstat(opened.fileno()).st_uid}
            if of_any_user or owners == {os.getuid()}:
                return opened.read().strip()
    except OSError:
        return None
    notify(
        f"{file} is another user's, so that cluster is not joined. To join it, use --address auto."
    )
    return None


def _is_reachable(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=_CONNECT_SECONDS).close()
    except (OSError, ValueError, OverflowError):
        return False
    return True


def join(address: str, runtime_env: Any = None) -> None:
    try:
        if not ray.__version__.startswith(("2.59.", "2.60.")):
            ray.init(address, logging_level=logging.WARNING, runtime_env=runtime_env)
            return
        # These send a token only to a cluster whose address they have found by themselves.
        with tempfile.TemporaryDirectory() as found, variables(RAY_TMPDIR=found, RAY_ADDRESS=""):
            Folder.at(ray_temp_dir()).write(_ADDRESS_FILE, address.encode())
            ray.init(logging_level=logging.WARNING, runtime_env=runtime_env)
    except (AuthenticationError, ConnectionError, RuntimeError) as error:
        cause = " ".join(str(error.__cause__ or error).split())
        # Where this machine has no token at all, Ray 2.59 only quotes the refusal in another error.
        if isinstance(error, AuthenticationError) or "InvalidAuthToken" in cause:
            raise InputError(
                f"The cluster at {address} wants its token. Put it in RAY_AUTH_TOKEN or "
                "~/.ray/auth_token; `ray get-auth-token` prints it on the head."
            ) from None
        raise InputError(f"Cannot join the Ray cluster at {address}: {cause}") from None
