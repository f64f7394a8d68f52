"""The temporary folder of a project's copy, and what becomes of it if its process is killed."""

import atexit
import contextlib
import fcntl
import json
import os
import shutil
import tempfile
from pathlib import Path

from orchestrator.programs.file_copies import move, stamps_below
from orchestrator.usercode.project_files import MIRROR, SCRATCH_PREFIX

PARENT = "_parent_"
"""Stands for `..` in the name of a file that a trial has written."""
_LOCK = "lock"
_ATTEMPT = "attempt.json"
"""While a trial runs in a scratch folder, this file there says where its files belong."""
_CLAIM = ".scratch"
"""This file in a running trial's folder names the scratch folder of its latest attempt."""


class Scratch:
    """A temporary folder, which is locked for as long as its process lives."""

    def __init__(self) -> None:
        remove_abandoned_copies()
        self.path = Path(tempfile.mkdtemp(prefix=SCRATCH_PREFIX)).resolve()
        self._lock = (self.path / f"{_LOCK}.new").open("w")
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        (self.path / f"{_LOCK}.new").rename(self.path / _LOCK)
        self._owner = os.getpid()
        atexit.register(self.close)

    def begin_attempt(self, directory: str, written: Path) -> None:
        """Arrange that what is written from now on moves to `written`, even after a kill."""
        (written.parent / _CLAIM).write_bytes(os.fsencode(self.path))
        attempt = {"directory": directory, "written": str(written.absolute())}
        (self.path / _ATTEMPT).write_text(json.dumps(attempt))

    def end_attempt(self, written: Path) -> None:
        (self.path / _ATTEMPT).unlink(missing_ok=True)
        if _has_claim(self.path, written):
            (written.parent / _CLAIM).unlink()

    def close(self) -> None:
        if os.getpid() == self._owner:  # and no fork of the user's code
            atexit.unregister(self.close)
            _remove(self.path)
            self._lock.close()


def name_in_run(path: str, directory: str) -> str:
    """Return the name of a file that a trial has written, relative to its working directory."""
    parts = os.path.relpath(path, directory).split("/")
    return "/".join(PARENT if part == ".." else part for part in parts)


def rescue_killed_attempt(written: Path) -> None:
    if (written.parent / _CLAIM).exists():
        remove_abandoned_copies()


def remove_abandoned_copies() -> None:
    """Remove the copies of ended processes. A worker is usually killed, and leaves its own."""
    for lock in Path(tempfile.gettempdir()).resolve().glob(f"{SCRATCH_PREFIX}*/{_LOCK}"):
        with contextlib.suppress(OSError), lock.open("r+") as file:
            if not lock.parent.is_symlink() and lock.parent.stat().st_uid == os.getuid():
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove(lock.parent)


def _remove(scratch: Path) -> None:
    with contextlib.suppress(OSError, ValueError):  # As a rule, no trial was running.
        _rescue(scratch)
    shutil.rmtree(scratch, ignore_errors=True)


def _rescue(scratch: Path) -> None:
    attempt = json.loads((scratch / _ATTEMPT).read_text())
    written = Path(attempt["written"])
    if not _has_claim(scratch, written):  # The trial has run again, or its folder is another's now.
        return
    began = (scratch / _ATTEMPT).stat().st_ctime_ns
    for path, stamp in stamps_below(str(scratch / MIRROR)).items():
        if stamp.is_file_or_link and os.lstat(path).st_ctime_ns > began:
            move(Path(path), written / name_in_run(path, attempt["directory"]))
    (written.parent / _CLAIM).unlink()


def _has_claim(scratch: Path, written: Path) -> bool:
    try:
        return (written.parent / _CLAIM).read_bytes() == os.fsencode(scratch)
    except FileNotFoundError:
        return False
