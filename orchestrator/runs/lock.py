"""One driver for a run folder at a time."""

import contextlib
import errno
import fcntl
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import filelock

from orchestrator.errors import InputError, StorageError
from orchestrator.storage import Folder

FILE = ".lock"
_BEAT_SECONDS = 5
_STALE_SECONDS = 20


def is_driven(run: Folder) -> bool:
    """Whether some process is running the job now. It needs no right to write in the folder."""
    if not run.local:
        return _is_fresh(_claim(run))
    try:
        with (run.local / FILE).open("rb") as file:
            # Shared, so that one who looks does not take another who looks for the job.
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except OSError as error:
        return error.errno == errno.ENOSYS  # Without `flock`, the file itself is the lock.
    return False


@contextlib.contextmanager
def drive(run: Folder) -> Iterator[Callable[[], None]]:
    """Lock a run folder. A killed process's lock is freed on a disk, and expires in a bucket.

    Yields a function to call before writing, which raises if another process has taken over.
    """
    if not run.local:
        with contextlib.closing(_Lease(run)) as lease:
            yield lease.confirm
        return
    lock = filelock.FileLock(run.local / FILE)
    try:
        run.local.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=1)  # `is_driven` holds it for a moment
    except filelock.Timeout:
        raise _taken(run) from None
    except OSError as error:
        raise InputError(f"Cannot write to {run}: {error.strerror}.") from None
    try:
        yield lambda: None
    finally:
        lock.release()


def _taken(run: Folder) -> InputError:
    return InputError(
        f"Another process is already running the job in {run}. Follow it with `orchestrator "
        "status`, or stop it and then `resume`."
    )


def _claim(run: Folder) -> dict[str, Any]:
    try:
        return dict(run.read_json(FILE))
    except (FileNotFoundError, ValueError):
        return {"holder": None, "time": 0}


def _is_fresh(claim: dict[str, Any]) -> bool:
    return bool(time.time() - claim["time"] < _STALE_SECONDS)


class _Lease:
    """The lock in an object store. It is renewed only while no other process has taken it."""

    def __init__(self, run: Folder) -> None:
        self._run, self._id = run, uuid.uuid4().hex
        self._over, self._renewing = threading.Event(), threading.Lock()
        self._lost = False
        found = _claim(run)
        while _is_fresh(found):  # wait to see whether it beats, or is a killed process's
            time.sleep(1)
            latest = _claim(run)
            if latest != found and latest["holder"]:
                raise _taken(run)
            found = latest
        self._write()
        time.sleep(0.5)  # of two that claim at once, the later write wins
        if _claim(run)["holder"] != self._id:
            raise _taken(run)
        self._heartbeat = threading.Thread(target=self._beat, name="heartbeat", daemon=True)
        self._heartbeat.start()

    def confirm(self) -> None:
        if time.time() - self._renewed > _STALE_SECONDS / 2:
            self._renew()
        if self._lost:
            raise StorageError(
                f"Another process has taken over the job in {self._run}, so this one has stopped."
            )

    def close(self) -> None:
        self._over.set()
        self._heartbeat.join()
        with contextlib.suppress(OSError):  # it will expire
            if _claim(self._run)["holder"] == self._id:
                self._run.remove(FILE)

    def _beat(self) -> None:
        while not self._over.wait(_BEAT_SECONDS):
            with contextlib.suppress(OSError):
                self._renew()

    def _renew(self) -> None:
        def renew() -> None:
            self._lost = self._lost or _claim(self._run)["holder"] != self._id
            if not self._lost:
                self._write()

        with self._renewing:
            self._run.patiently(renew)  # as one step: after an outage the holder is read again

    def _write(self) -> None:
        now = time.time()
        self._run.write_json(FILE, {"holder": self._id, "time": now})
        self._renewed = now
