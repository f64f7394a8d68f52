"""Hashes of what files and arrays hold."""

import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache

import numpy as np

from orchestrator.data.io.blocks import Block
from orchestrator.data.io.files import File
from orchestrator.storage import Folder

_LARGE = 16 << 20
_AT_ONCE = 1024


def of_files(locations: Sequence[str]) -> Iterator[bytes]:
    with ThreadPoolExecutor(4) as pool:
        for start in range(0, len(locations), _AT_ONCE):
            yield from pool.map(_of_file, locations[start : start + _AT_ONCE])


def of_arrays(arrays: Block) -> Iterator[bytes]:
    for name, values in sorted(arrays.items()):
        yield f"{name} {values.dtype.str} {values.shape}".encode()
        yield hashlib.sha256(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data).digest()


def _of_file(location: str) -> bytes:
    path = Folder(location).local
    if path and path.is_file():
        status = path.stat()
        if status.st_size > _LARGE:
            return _remembered(location, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return _read(location)


@lru_cache(maxsize=4096)
def _remembered(location: str, *version: int) -> bytes:
    """Hash each version of a file once, although a sweep asks for each of its trials."""
    return _read(location)


def _read(location: str) -> bytes:
    with File(location).open() as handle:
        return hashlib.file_digest(handle, "sha256").digest()
