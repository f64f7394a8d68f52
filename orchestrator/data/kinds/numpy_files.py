"""Named arrays in .npz and .npy files or in memory, read a chunk of rows at a time."""

import contextlib
import io
import math
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import IO, Any

import numpy as np

from orchestrator.data.io import blocks, digests
from orchestrator.data.io.blocks import Array, Block
from orchestrator.data.io.chunk import NumberedRows
from orchestrator.data.io.files import File, find_files, suffix
from orchestrator.data.kinds.base import Loaded, Source
from orchestrator.errors import InputError

CHUNK_VALUES = 2 << 20


@dataclass(frozen=True)
class ArrayChunk(NumberedRows):
    arrays: Block
    file: str
    rows: Array
    """The index of each row in its file."""

    def filter(self, keep: Array) -> "ArrayChunk":
        if keep.all():
            return self
        arrays = {name: values[keep] for name, values in self.arrays.items()}
        return replace(self, arrays=arrays, rows=self.rows[keep])


class _Reader:
    """Reads the rows of one array in the .npy format. It never unpickles."""

    def __init__(self, stream: IO[bytes], label: str) -> None:
        self._stream = stream
        self._label = label
        try:
            if np.lib.format.read_magic(stream) == (1, 0):
                header = np.lib.format.read_array_header_1_0(stream)
            else:
                header = np.lib.format.read_array_header_2_0(stream)
        except ValueError:
            raise InputError(f"{label} is not a NumPy array.") from None
        self.shape, fortran_order, self.dtype = header
        _check_array(self.dtype, self.shape, label)
        if fortran_order:
            self._stream = io.BytesIO(self._read(self.shape[::-1]).T.tobytes())

    def next_rows(self, rows: int) -> Array:
        values = self._read((rows, *self.shape[1:]))
        return values.astype(self.dtype.newbyteorder("="), copy=False)

    def _read(self, shape: tuple[int, ...]) -> Array:
        size = math.prod(shape) * self.dtype.itemsize
        content = self._stream.read(size)
        if len(content) < size:
            raise InputError(f"{self._label} ends before its last row. The file is cut short.")
        return np.frombuffer(content, self.dtype).reshape(shape)


@dataclass(frozen=True)
class ArrayFiles:
    """Named arrays in files, which all have the same number of rows."""

    members: Mapping[str, tuple[File, str | None]]
    """For each array its file, and its name there if that is an archive."""

    def __post_init__(self) -> None:
        with self._readers() as readers:
            _check_rows({name: reader.shape for name, reader in readers.items()}, self._name)

    def read(self) -> Iterator[ArrayChunk]:
        with self._readers() as readers:
            for rows in _row_ranges(readers["inputs"].shape):
                arrays = {name: reader.next_rows(len(rows)) for name, reader in readers.items()}
                yield ArrayChunk(arrays, self._name, rows)

    @property
    def _name(self) -> str:
        return str(self.members["inputs"][0])

    @contextlib.contextmanager
    def _readers(self) -> Iterator[dict[str, _Reader]]:
        with contextlib.ExitStack() as stack:
            readers = {}
            for name, (file, member) in self.members.items():
                stream = stack.enter_context(file.open())
                if member:
                    stream = stack.enter_context(zipfile.ZipFile(stream).open(member))
                readers[name] = _Reader(stream, f"{file} ({name})" if member else str(file))
            try:
                yield readers
            except zlib.error as error:
                raise InputError(f"Cannot read {self._name}: {error}") from None


def open_arrays(source: Any, required: Collection[str], optional: Collection[str] = ()) -> Source:
    """Open .npz files, an .npy file of inputs, an array of inputs, or a mapping of arrays."""
    if isinstance(source, str):
        files = find_files(source)
        parts = [_open_file(file, required, optional) for file in files]
        return Source(parts, partial(digests.of_files, [file.location for file in files]))
    given = source if isinstance(source, Mapping) else {"inputs": source}
    arrays = {
        name: np.asarray(given[name])
        for name in _present_names(given, required, optional, "The data")
    }
    for name, values in arrays.items():
        _check_array(values.dtype, values.shape, f"The data's {name}")
    _check_rows({name: values.shape for name, values in arrays.items()}, "The data")
    chunks = [
        ArrayChunk(blocks.view(arrays, rows[0], rows[-1] + 1), "the data", rows)
        for rows in _row_ranges(arrays["inputs"].shape)
    ]
    return Source([Loaded(chunk) for chunk in chunks], partial(digests.of_arrays, arrays))


def _open_file(file: File, required: Collection[str], optional: Collection[str]) -> ArrayFiles:
    members: dict[str, str | None] = {"inputs": None}
    if suffix(file.location) != "npy":
        with file.open() as handle:
            if not zipfile.is_zipfile(handle):
                problem = "not an .npz file" if handle.size() else "empty"
                raise InputError(f"{file} is {problem}.")
            archived = zipfile.ZipFile(handle).namelist()
            members = {member.removesuffix(".npy"): member for member in archived}
    names = _present_names(members, required, optional, str(file))
    return ArrayFiles({name: (file, members[name]) for name in names})


def _present_names(
    present: Collection[str], required: Collection[str], optional: Collection[str], label: str
) -> list[str]:
    if absent := [name for name in required if name not in present]:
        raise InputError(f"{label} has no array {absent[0]!r}. It has: {', '.join(present)}.")
    return [*required, *(name for name in optional if name in present and name not in required)]


def _check_array(dtype: np.dtype[Any], shape: tuple[int, ...], label: str) -> None:
    if dtype.hasobject:
        raise InputError(
            f"{label} holds Python objects, which are never loaded, since that can run code. "
            "Save numbers or strings; pad rows of different lengths and add an array `lengths`."
        )
    if dtype.kind not in "biufUS":
        raise InputError(f"{label} holds {dtype}, not numbers or strings.")
    if not shape or 0 in shape:
        raise InputError(f"{label} has the shape {list(shape)}, and so no rows of values.")


def _check_rows(shapes: Mapping[str, tuple[int, ...]], label: str) -> None:
    for name, shape in shapes.items():
        if shape[0] != shapes["inputs"][0]:
            raise InputError(f"{label} has {shapes['inputs'][0]} inputs but {shape[0]} {name}.")


def _row_ranges(shape: tuple[int, ...]) -> Iterator[Array]:
    step = max(1, CHUNK_VALUES // math.prod(shape[1:]))
    return (np.arange(start, min(start + step, shape[0])) for start in range(0, shape[0], step))
