"""The journal's files. Read in the order of their names, they hold its lines.

`00000007.jsonl` is segment 7, and `00000001.00000006.jsonl` has replaced segments 1 to 6.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import IO

from orchestrator.storage import Folder

_OPEN_BYTES = 64 << 10
_MERGED_BYTES = 32 << 20
_NAME = re.compile(r"\d+(\.\d+)?\.jsonl")
_KEPT_FOR_READERS = 2
"""This many replaced segments are kept, since a reader may have listed them."""


def _span(name: str) -> tuple[int, int]:
    numbers = name.split(".")[:-1]
    return int(numbers[0]), int(numbers[-1])


def _current(names: list[str]) -> list[str]:
    """Return the segments in order, without those that a merged one has replaced."""
    current: list[str] = []
    ours = filter(_NAME.fullmatch, names)
    for name in sorted(ours, key=lambda name: (_span(name)[0], -_span(name)[1])):
        if not current or _span(name)[0] > _span(current[-1])[1]:
            current.append(name)
    return current


def names(folder: Folder) -> list[str]:
    return _current(folder.names())


@dataclass
class Position:
    """How much of one segment a reader has taken."""

    offset: int = 0
    lines: int = 0


def read(folder: Folder, positions: dict[str, Position]) -> list[tuple[str, Position, bytes]]:
    """Return each segment's name, how much of it has been read under any name, and the rest."""
    while True:
        sizes = _sizes(folder)
        try:
            # The newest first, since it is the next to be replaced.
            found = [_rest(folder, name, sizes[name], positions) for name in reversed(sizes)]
            return list(reversed(found))
        except FileNotFoundError:
            if _sizes(folder).keys() == sizes.keys():  # or else the job has just merged some
                raise


def _sizes(folder: Folder) -> dict[str, int]:
    if folder.local:
        return {name: (folder.local / name).stat().st_size for name in names(folder)}
    sizes = folder.sizes()
    return {name: sizes[name] for name in _current(list(sizes))}


def _rest(
    folder: Folder, name: str, size: int, positions: dict[str, Position]
) -> tuple[str, Position, bytes]:
    """Read what is new in a segment. One that replaces others begins with their lines."""
    first, last = _span(name)
    parts = [taken for part, taken in positions.items() if first <= _span(part)[0] <= last]
    start = Position(sum(part.offset for part in parts), sum(part.lines for part in parts))
    if size <= start.offset:
        return name, start, b""
    if not folder.local:
        return name, start, folder.read(name)[start.offset :]
    with (folder.local / name).open("rb") as file:
        file.seek(start.offset)
        return name, start, file.read()


def whole_lines(content: bytes) -> bytes:
    """Return the complete lines. A kill can cut the last short, and a power cut leaves zeros."""
    sound = content.partition(b"\0")[0]
    return sound[: sound.rfind(b"\n") + 1]


class DiskWriter:
    """Writes a journal on a disk, where each process adds to a segment of its own."""

    def __init__(self, folder: Folder) -> None:
        self._folder, self._number = folder, _next_number(folder)
        self._file: IO[bytes] | None = None

    def write(self, content: bytes) -> int:
        """Append to the segment, and return how many bytes were written."""
        if not self._file:
            assert self._folder.local
            self._folder.local.mkdir(parents=True, exist_ok=True)
            self._file = (self._folder.local / f"{self._number:08d}.jsonl").open("xb", buffering=0)
        return self._file.write(content)

    def close(self) -> None:
        if self._file and not self._file.closed:
            with contextlib.suppress(OSError):  # All was written, and a resume mends a lost end.
                os.fsync(self._file.fileno())
            self._file.close()


class ObjectWriter:
    """Writes a journal in an object store.

    An object cannot grow, and some stores take only one write a second to it, so no name is
    written twice. Each write is a new object, which replaces the small one before it, and full
    ones are merged. What was replaced is deleted in the background.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._first = self._number = _next_number(folder)
        self._open = b""
        """The content of the segments from `_first` on."""
        self._replaced: list[str] = []
        self._deleting: ThreadPoolExecutor | None = None

    def write(self, content: bytes) -> int:
        if len(self._open) >= _OPEN_BYTES:
            self._merge()
            self._first, self._open = self._number, b""
        self._folder.write(_name(self._first, self._number), self._open + content)
        if self._open:
            self._replaced.append(_name(self._first, self._number - 1))
        self._number, self._open = self._number + 1, self._open + content
        self._delete_replaced(keep=_KEPT_FOR_READERS)
        return len(content)

    def close(self) -> None:
        self._delete_replaced(keep=0)
        if self._deleting:
            self._deleting.shutdown()
            self._deleting = None

    def _merge(self) -> None:
        """Merge the last segments, so that each is over twice the size of all after it."""
        sizes = self._folder.sizes()
        last = sorted(_mergeable(sizes), key=_span)
        if len(last) > 1:
            content = b"".join(whole_lines(self._folder.read(name)) for name in last)
            self._folder.write(_name(_span(last[0])[0], _span(last[-1])[1]), content)
            self._replaced += last

    def _delete_replaced(self, keep: int) -> None:
        """Delete replaced segments in the background. Readers skip any that remain."""
        while len(self._replaced) > keep:
            self._deleting = self._deleting or ThreadPoolExecutor(4, "journal")
            self._deleting.submit(self._folder.remove, self._replaced.pop(0))


def _name(first: int, last: int) -> str:
    return f"{first:08d}.jsonl" if first == last else f"{first:08d}.{last:08d}.jsonl"


def _mergeable(sizes: dict[str, int]) -> Iterator[str]:
    total = 0
    for name in reversed(_current(list(sizes))):
        if total and (sizes[name] > 2 * total or total + sizes[name] > _MERGED_BYTES):
            return
        total += sizes[name]
        yield name


def _next_number(folder: Folder) -> int:
    return 1 + max((_span(name)[1] for name in names(folder)), default=0)
