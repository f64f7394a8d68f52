"""Joining a Ray cluster, or starting a private one."""

import contextlib
import logging
import os
import socket
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import ray
from ray.exceptions import AuthenticationError

from orchestrator.cluster import internals
from orchestrator.errors import InputError

_LONGEST_TEMP_DIR = 40
"""Ray puts sockets about 65 characters below it, and their paths may have 107 at most."""


@contextlib.contextmanager
def connect(address: str | None, say: Callable[[str], None]) -> Iterator[bool]:
    """Be connected for the length of the block. Yields whether the cluster is private."""
    if ray.is_initialized():
        if address:
            raise InputError(f"Cannot join {address}: this process is connected to Ray already.")
        say("Using the Ray cluster that this process is connected to.")
        yield False
        return
    address = _choose(address or os.environ.get("RAY_ADDRESS"), say)
    try:
        if address:
            say(f"Joining the Ray cluster at {address}.")
            _join(address)
            yield False
        else:
            say("Starting a private Ray on this machine.")
            with internals.loopback_only(), internals.no_api_server():
                _init("local", **private_options())
                yield True
    finally:
        ray.shutdown()


def _choose(address: str | None, say: Callable[[str], None]) -> str | None:
    """The address to join, which is known to answer; None for a private cluster."""
    if address == "local":
        return None
    if address and address != "auto":
        if "://" in address:
            raise InputError(
                f"{address} is not the address of a Ray head, which looks like host:6379. "
                "Run the command on a node of the cluster."
            )
        if not _answers(address):
            raise InputError(
                f"No Ray cluster answers at {address}. Check the host and port that `ray start "
                "--head` printed, or leave out --address and RAY_ADDRESS for a private Ray."
            )
        return address
    started_here = internals.address_of_ray_start()
    if started_here and _answers(started_here):
        return started_here
    if address:
        raise InputError("The address is 'auto', but no cluster from `ray start` is running here.")
    if started_here:
        # ray.init would trust the stale address and wait for many minutes.
        say(f"The cluster that `ray start` began at {started_here} no longer answers.")
    return None


def _answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=3).close()
    except (OSError, ValueError, OverflowError):
        return False
    return True


def _join(address: str) -> None:
    try:
        _init(address)
    except AuthenticationError:
        raise InputError(
            f"The cluster at {address} wants its token. Put it in RAY_AUTH_TOKEN or "
            "~/.ray/auth_token; `ray get-auth-token` prints it on the head."
        ) from None
    except (ConnectionError, RuntimeError) as error:
        cause = " ".join(str(error.__cause__ or error).split())
        raise InputError(f"Cannot join the Ray cluster at {address}: {cause}") from None


def _init(address: str, **options: Any) -> None:
    internals.follow_uv_setting()
    ray.init(address, logging_level=logging.WARNING, **options)


def private_options() -> dict[str, Any]:
    return {
        "include_dashboard": False,
        "_temp_dir": _short_temp_dir(),
        # Ray Data's passes come seconds apart, and a new process for each would cost more.
        "_system_config": {"idle_worker_killing_time_threshold_ms": 60_000},
    }


def _short_temp_dir() -> str | None:
    wanted = os.environ.get("RAY_TMPDIR") or os.environ.get("TMPDIR") or "/tmp"
    if len(os.fsencode(wanted)) + len("/ray") <= _LONGEST_TEMP_DIR:
        return None
    return tempfile.mkdtemp(prefix="ray-", dir="/tmp")
