"""Copying files that may be large, and telling cheaply whether a file has changed."""

import contextlib
import errno
import os
import shutil
import stat
from pathlib import Path
from typing import NamedTuple

from orchestrator.usercode.project_files import BYTECODE, SCRATCH_PREFIX


class Stamp(NamedTuple):
    inode: int
    mode: int
    size: int
    modified: float

    @property
    def is_file_or_link(self) -> bool:
        return stat.S_ISREG(self.mode) or stat.S_ISLNK(self.mode)


def stamps_below(folder: str) -> dict[str, Stamp]:
    """Return the stamp of every file, link and folder by path. A folder's ignores its content."""
    stamps, pending = {}, [folder]
    while pending:
        with contextlib.suppress(OSError), os.scandir(pending.pop()) as items:
            for item in items:
                if item.name == BYTECODE:
                    continue
                try:
                    found = item.stat(follow_symlinks=False)
                except FileNotFoundError:  # The code is running.
                    continue
                if item.is_dir(follow_symlinks=False):
                    pending.append(item.path)
                    stamps[item.path] = Stamp(found.st_ino, found.st_mode, 0, 0)
                else:
                    stamps[item.path] = Stamp(
                        found.st_ino, found.st_mode, found.st_size, found.st_mtime
                    )
    return stamps


def copy_file(source: str | Path, target: str | Path) -> None:
    """Copy a file. Holes stay holes, and a file system that can share blocks does so."""
    try:
        with Path(source).open("rb") as reading, Path(target).open("wb") as writing:
            _copy_ranges(reading.fileno(), writing.fileno())
    except (AttributeError, OSError):  # Not every system, or pair of file systems, has those calls.
        shutil.copyfile(source, target)
    shutil.copystat(source, target)


def _copy_ranges(source: int, target: int) -> None:
    size, position = os.fstat(source).st_size, 0
    while position < size:
        try:
            position = os.lseek(source, position, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:  # which says that the rest is a hole
                raise
            break
        count = os.lseek(source, position, os.SEEK_HOLE) - position
        if not (copied := os.copy_file_range(source, target, count, position, position)):
            raise OSError(errno.EIO, "Nothing was copied.")
        position += copied
    os.ftruncate(target, size)


def copy_link(source: Path, target: Path) -> None:
    """Copy a link. One into a scratch folder, such as Lightning's last.ckpt, becomes relative."""
    leads_to = str(source.readlink())
    if leads_to.startswith("/") and SCRATCH_PREFIX in leads_to:
        leads_to = os.path.relpath(leads_to, source.parent)
    target.symlink_to(leads_to)


def move(file: Path, target: Path) -> None:
    """Move a file or a link, replacing whatever is at the target."""
    target.parent.mkdir(parents=True, exist_ok=True)
    remove(target)
    if file.is_symlink():
        copy_link(file, target)
    else:
        shutil.move(file, target)


def remove(path: str | Path) -> None:
    """Remove a file, a link or a folder, if there is one. A link is not followed."""
    path = Path(path)
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()
