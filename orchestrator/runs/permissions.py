"""Closing what a job stores to users outside the owner's group.

The group's permissions, the setgid bit and a default ACL stay as they are.
"""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path

from orchestrator.storage import Folder

_OTHERS = stat.S_IRWXO


def make_private_folder(folder: Path) -> None:
    """Create a folder that is closed to others, or close an existing one that we own."""
    try:
        folder.mkdir(mode=0o777 & ~_OTHERS, parents=True)
    except FileExistsError:
        if not folder.is_dir():
            raise
        close_to_others(folder)


def make_private_store(database: Path, artifacts: Path, *, ours: bool) -> None:
    """Create an SQLite store that is closed to others. Close an existing one if it is `ours`."""
    if database.exists() and not ours:
        return
    database.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        database.touch(mode=0o666 & ~_OTHERS, exist_ok=False)  # SQLite takes it as a new database.
    close_to_others(database)
    if ours or not artifacts.exists():
        make_private_folder(artifacts)


def close_to_others(path: Path) -> None:
    """Close a path to others, unless another user owns it or everybody may write in it."""
    found = path.stat()
    if found.st_uid != os.geteuid() or found.st_mode & stat.S_IWOTH:
        return
    # The system drops the setgid bit at a chmod by anyone outside that group.
    in_group = os.geteuid() == 0 or found.st_gid in (os.getegid(), *os.getgroups())
    if found.st_mode & _OTHERS and (in_group or not found.st_mode & stat.S_ISGID):
        with contextlib.suppress(OSError):  # Some file systems have no permissions to change.
            path.chmod(stat.S_IMODE(found.st_mode) & ~_OTHERS)


def make_run_folder(run: Folder) -> None:
    """Create a private run folder. One that holds the user's files keeps its permissions."""
    if run.local and not run.names():
        make_private_folder(run.local)


@contextlib.contextmanager
def private_files(run: Folder) -> Iterator[None]:
    """Close the job's own files to others, if others may enter its folder.

    Workers take on the driver's umask.
    """
    if not run.local or not run.local.stat().st_mode & _OTHERS:
        yield
        return
    before = os.umask(0o077)
    os.umask(before | _OTHERS)
    try:
        yield
    finally:
        os.umask(before)
