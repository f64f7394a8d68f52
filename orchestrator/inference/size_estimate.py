"""Estimating the size of data without reading it all."""

import math
import os
from typing import Any, NamedTuple

import pyarrow.parquet

from orchestrator.config.data import BUILTIN_PREFIX, OBJECT_PREFIX, is_function
from orchestrator.data.io.files import File, find_files, format_of
from orchestrator.data.kinds.image_sources import list_images
from orchestrator.datainfo import DataInfo
from orchestrator.errors import InputError
from orchestrator.storage import Folder

LARGE_BYTES = 512 * 2**20
"""Some 20 s of CSV for a small model in one process: about what starting Ray's processes costs."""

_SAMPLED_BYTES = 2**18


class SizeEstimate(NamedTuple):
    stored: int = 0
    """Bytes in files. Image files count as their pixels, at the model's size."""
    rows: int | None = None

    @property
    def is_large(self) -> bool:
        return self.stored >= LARGE_BYTES


def location_of(data: Any) -> str | None:
    """Return the data's path or URI, or None if it does not lie in files."""
    if not isinstance(data, str | os.PathLike):
        return None
    location = os.fspath(data)
    if is_function(location) or location.startswith((BUILTIN_PREFIX, OBJECT_PREFIX)):
        return None
    return location


def image_files(data: Any, info: DataInfo) -> list[File]:
    location = location_of(data) if info.kind == "images" else None
    return [file for file, _ in list_images(location)] if location else []


def estimate_size(data: Any, info: DataInfo) -> SizeEstimate:
    try:
        return _estimate(data, info)
    except (InputError, OSError, pyarrow.ArrowException):
        return SizeEstimate()  # Opening the data will say what is wrong with it.


def _estimate(data: Any, info: DataInfo) -> SizeEstimate:
    if images := image_files(data, info):
        return SizeEstimate(len(images) * math.prod(info.input_shape), len(images))
    location = location_of(data)
    if not location or info.kind in ("series", "dataset"):
        return SizeEstimate()
    files = _files(location, info)
    sizes = [Folder(file.location).info().size or 0 for file in files]
    total = sum(sizes)
    rows_in_first = _estimate_rows(files[0], sizes[0]) if sizes and sizes[0] else None
    if not rows_in_first:
        return SizeEstimate(total)
    return SizeEstimate(total, round(rows_in_first * total / sizes[0]))


def _files(location: str, info: DataInfo) -> list[File]:
    folder = Folder.at(location)
    if info.kind == "tokens" and folder.is_folder():
        arrays = [name for name in folder.files() if name.endswith(".npy")]
        if arrays:
            return [File((folder / name).location) for name in arrays]
    return find_files(location)


def _estimate_rows(file: File, size: int) -> float | None:
    """Read a Parquet file's count of rows, or extrapolate from a text file's first lines."""
    form = format_of(file.location)
    with file.open() as handle:
        if form == "parquet":
            return int(pyarrow.parquet.ParquetFile(handle).metadata.num_rows)
        if form not in ("csv", "json") or file.compression:
            return None
        start: bytes = handle.read(_SAMPLED_BYTES)
    return start.count(b"\n") * size / len(start) or None
