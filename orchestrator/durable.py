"""Writing to a local disk so that a crash or a power cut leaves the old file or the new one."""

import contextlib
import errno
import os
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_MANY_FILES = 64
"""More files than this are synced in parallel, since a disk then commits many at once."""
_FSYNC_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)


@contextlib.contextmanager
def drafting(target: Path) -> Iterator[Path]:
    """Yield a temporary path, whose file replaces the target if the block succeeds."""
    with drafting_together([target]) as [draft]:
        yield draft


@contextlib.contextmanager
def drafting_together(targets: Sequence[Path]) -> Iterator[list[Path]]:
    """Yield a temporary path for each target. No target is replaced unless the block succeeds."""
    drafts = [target.with_name(f".{uuid.uuid4().hex}.tmp") for target in targets]
    for folder in {target.parent for target in targets}:
        folder.mkdir(parents=True, exist_ok=True)
    try:
        yield drafts
        # A draft must be on the disk before it replaces a file, or a power cut could take both.
        if any(target.exists() for target in targets):
            for draft in drafts:
                _fsync(draft)
        for draft, target in zip(drafts, targets, strict=True):
            draft.replace(target)
    finally:
        for draft in drafts:
            draft.unlink(missing_ok=True)


def sync_folder(folder: Path, files: Sequence[Path]) -> None:
    """Flush a folder's files to the disk, and then the folder entries that lead to them."""
    if len(files) > _MANY_FILES:
        with ThreadPoolExecutor(_MANY_FILES) as pool:
            list(pool.map(_fsync_if_readable, files))
    else:
        for file in files:
            _fsync_if_readable(file)
    for parent in {file.parent for file in files} | {folder}:
        _fsync_if_readable(parent)
    _fsync_if_readable(folder.parent)


def _fsync(path: Path) -> None:
    """Flush a file's content, or a folder's list of names, where the file system can."""
    if path.is_symlink():
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _FSYNC_UNSUPPORTED:
            raise
    finally:
        os.close(descriptor)


def _fsync_if_readable(path: Path) -> None:
    with contextlib.suppress(PermissionError):  # A parent may allow entering, but not reading.
        _fsync(path)
