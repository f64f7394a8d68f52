"""Starting and ending the process that keeps a Ray ready."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import filelock
import psutil

from orchestrator.cluster import standby
from orchestrator.cluster.standby import Standby
from orchestrator.errors import RunError

IDLE_SECONDS = 3600
READY = "ready"
_ENDING_SECONDS = 90


def up(slots: int | None) -> str:
    """Returns when Ray is ready, with a sentence that says so."""
    folder = standby.folder()
    with filelock.FileLock(folder / "lock"):
        if found := Standby.running():
            if not found.mismatch() and slots in (None, found.slots):
                return "It is up already."
            _end(found)
        words = ["-P", "-m", "orchestrator.cluster.keeper", str(slots or 0), str(IDLE_SECONDS)]
        with (folder / "up.log").open("w") as log:
            keeper = subprocess.Popen(
                [sys.executable, *words],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd=folder,
                text=True,
                start_new_session=True,
            )
        assert keeper.stdout
        try:
            with keeper.stdout:
                said = next((line for line in keeper.stdout if line.startswith(READY)), None)
        except KeyboardInterrupt:
            _stop(keeper.pid)
            raise
    if not said:
        raise RunError(f"Ray could not be started. See {folder / 'up.log'}.")
    return "Ray is up. Jobs on this machine use it until `orchestrator down`."


def down() -> bool:
    """Whether there was anything to end."""
    with filelock.FileLock(standby.folder() / "lock"):
        if found := Standby.running():
            _end(found)
    return found is not None


def _end(found: Standby) -> None:
    if busy := [file.stem for file in standby.folder().glob("*.job") if _is_held(str(file))]:
        raise RunError(
            f"A job still uses it, in process {busy[0]}. Interrupt that, or wait for it."
        )
    _stop(found.pid)
    found.withdraw()


def _stop(pid: int) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        keeper = psutil.Process(pid)
        family = keeper.children(recursive=True)
        keeper.terminate()
        with contextlib.suppress(psutil.TimeoutExpired):
            keeper.wait(_ENDING_SECONDS)
        for process in (keeper, *family):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def job_lock() -> filelock.BaseFileLock:
    """Held by a job for as long as it uses that Ray."""
    return filelock.FileLock(standby.folder() / f"{os.getpid()}.job")


def jobs_at_work() -> bool:
    return any(_is_held(str(file)) for file in standby.folder().glob("*.job"))


def _is_held(file: str) -> bool:
    try:
        with filelock.FileLock(file, timeout=0):
            if not psutil.pid_exists(int(Path(file).stem)):
                Path(file).unlink(missing_ok=True)
            return False
    except filelock.Timeout:
        return True
