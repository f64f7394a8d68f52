"""One driver for a run folder at a time."""

import contextlib
import threading
import time
import uuid
from collections.abc import Iterator

import filelock

from orchestrator.errors import InputError
from orchestrator.storage import Folder

_LOCK = ".lock"
_BEAT_SECONDS = 5
_STALE_SECONDS = 20


def is_driven(run: Folder) -> bool:
    """Whether some process is running the job now."""
    if not run.local:
        return _holder(run) is not None
    try:
        with filelock.FileLock(run.local / _LOCK, timeout=0):
            return False
    except filelock.Timeout:
        return True
    except OSError:
        return False  # nobody can be writing to a folder that is read-only


@contextlib.contextmanager
def drive(run: Folder) -> Iterator[None]:
    """On a disk the system frees the lock of a killed process; in an object store it expires."""
    if not run.local:
        with _heartbeat(run):
            yield
        return
    lock = filelock.FileLock(run.local / _LOCK)
    try:
        run.local.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=1)  # `is_driven` holds it for a moment
    except filelock.Timeout:
        raise _taken(run) from None
    except OSError as error:
        raise InputError(f"Cannot write to {run}: {error.strerror}.") from None
    try:
        yield
    finally:
        lock.release()


def _taken(run: Folder) -> InputError:
    return InputError(
        f"Another process is already running the job in {run}. Follow it with `orchestrator "
        "status`, or stop it and then `resume`."
    )


def _holder(run: Folder) -> str | None:
    try:
        claim = run.read_json(_LOCK)
    except FileNotFoundError:
        return None
    return str(claim["holder"]) if time.time() - claim["time"] < _STALE_SECONDS else None


@contextlib.contextmanager
def _heartbeat(run: Folder) -> Iterator[None]:
    me, over = uuid.uuid4().hex, threading.Event()

    def claim() -> None:
        run.write_json(_LOCK, {"holder": me, "time": time.time()})

    def beat() -> None:
        while not over.wait(_BEAT_SECONDS):
            with contextlib.suppress(OSError):
                claim()

    if _holder(run):  # wait to see whether it beats, or is the claim of a killed process
        found = run.read(_LOCK)
        while _holder(run):
            if run.read(_LOCK) != found:
                raise _taken(run)
            time.sleep(1)
    claim()
    time.sleep(0.5)  # of two that claim at once, the later write wins
    if _holder(run) != me:
        raise _taken(run)
    beating = threading.Thread(target=beat, name="heartbeat", daemon=True)
    beating.start()
    try:
        yield
    finally:
        over.set()
        beating.join()
        run.remove(_LOCK)
