"""Outputs that the user names: only what this package wrote is replaced."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

from orchestrator.errors import InputError
from orchestrator.redact import redact
from orchestrator.storage import Folder

_START_BYTES = 4096


def not_ours(output: object, what: str) -> InputError:
    return InputError(
        redact(f"{output} exists and is not {what}. Choose another output, or delete it yourself.")
    )


def require_ours(file: Folder, mark: bytes, what: str) -> None:
    """Refuse a file that exists, unless it is empty or has `mark` near its start."""
    if not file.exists():
        return
    if file.is_folder():
        raise not_ours(file, what)
    filesystem, path = file.arrow()
    with filesystem.open_input_stream(path, compression=None) as stream:
        start = stream.read(_START_BYTES)
    if start and mark not in start:
        raise not_ours(file, what)


@contextlib.contextmanager
def making_parents(path: Path) -> Iterator[None]:
    """Create the missing folders above `path`, and remove them again if the block fails."""
    absent = list(itertools.takewhile(lambda folder: not folder.exists(), path.parents))
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield
    except BaseException:
        for folder in absent:
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise
