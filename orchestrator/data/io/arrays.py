"""Between Arrow, numpy and Python values.

pyarrow's own conversions import pandas, which costs each worker half a second and much memory.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Mask = NDArray[np.bool_]
_DTYPES = {pa.from_numpy_dtype(np.dtype(code)).id: np.dtype(code) for code in "bBhHiIqQfd"}


def whole(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return a column as one array."""
    if not isinstance(column, pa.ChunkedArray):
        return column
    if column.num_chunks == 0:
        return pa.nulls(0, column.type)
    return column.chunk(0) if column.num_chunks == 1 else pa.concat_arrays(column.chunks)


def is_text(column: pa.Array | pa.ChunkedArray) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def to_arrow(values: NDArray[Any]) -> pa.Array:
    """Convert a one-dimensional array of numbers or booleans."""
    data = np.packbits(values, bitorder="little") if values.dtype == bool else values
    buffer = pa.py_buffer(np.ascontiguousarray(data))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [None, buffer])


def texts(values: Sequence[str]) -> pa.Array:
    encoded = [value.encode(errors="replace") for value in values]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(encoded), buffers)


def struct_fields(column: pa.StructArray) -> dict[str, pa.Array]:
    """Return the fields of a column of structs, such as a pattern's groups, by their names."""
    names = [field.name for field in column.type]
    return dict(zip(names, column.flatten(), strict=True))


def rows(table: pa.Table) -> list[list[Any]]:
    return [list(row) for row in zip(*(c.to_pylist() for c in table.columns), strict=True)]


def to_numpy(column: pa.Array | pa.ChunkedArray, dtype: type[Any]) -> NDArray[Any]:
    """Convert a column. The result may be a view, and has arbitrary values for nulls."""
    array = whole(column)
    if array.type.id not in _DTYPES:
        array = array.cast(pa.from_numpy_dtype(dtype), safe=False)
    if len(array) == 0:
        return np.empty(0, dtype)
    stored = np.frombuffer(array.buffers()[1], _DTYPES[array.type.id], array.offset + len(array))
    return stored[array.offset :].astype(dtype, copy=False)


def present(column: pa.Array | pa.ChunkedArray) -> Mask:
    return mask(pc.is_valid(column)) if column.null_count else np.ones(len(column), bool)


def mask(column: pa.Array | pa.ChunkedArray) -> Mask:
    """Convert a column of booleans, with False for null."""
    array = whole(column)
    if len(array) == 0:
        return np.empty(0, bool)
    packed = np.frombuffer(array.buffers()[1], np.uint8)
    bits = np.unpackbits(packed, count=array.offset + len(array), bitorder="little")
    values: Mask = bits[array.offset :].view(bool)
    return values & present(array)


def floats(column: pa.Array | pa.ChunkedArray) -> Floats:
    """Convert a column to float64, with NaN for null."""
    values = to_numpy(column, np.float64)
    return np.where(present(column), values, np.nan) if column.null_count else values


def may_be_among(column: pa.Array, values: Sequence[str]) -> bool:
    """Tell by the cells' first bytes alone whether one could be empty, or be one of `values`."""
    _, offset_buffer, content = column.buffers()
    if column.type != pa.string() or not content:
        return True
    offsets = np.frombuffer(offset_buffer, np.int32, len(column) + 1, 4 * column.offset)
    starts, ends = offsets[:-1], offsets[1:]
    if (starts == ends).any():
        return True
    is_initial = np.zeros(256, bool)
    is_initial[[value.encode(errors="replace")[0] for value in values if value]] = True
    return bool(is_initial.take(np.frombuffer(content, np.uint8).take(starts)).any())


def matches(column: pa.Array, pattern: str) -> Mask:
    return mask(pc.match_substring_regex(column, pattern))


def among(column: pa.Array, values: Sequence[str]) -> Mask:
    return mask(pc.is_in(column, options=_value_set(tuple(values))))


@functools.lru_cache(maxsize=64)
def _value_set(values: tuple[str, ...]) -> pc.SetLookupOptions:
    return pc.SetLookupOptions(texts(values))


def without(column: pa.Array, unwanted: Mask) -> pa.Array:
    """Put null in the unwanted places."""
    if not unwanted.any():
        return column
    return pc.if_else(to_arrow(unwanted), pa.nulls(len(column), column.type), column)


def distinct(column: pa.Array) -> tuple[pa.Array, NDArray[np.intp]]:
    """Return the distinct values, and each row's index among them. A null's is one past the end."""
    encoded = pc.dictionary_encode(column)
    places = np.where(present(column), to_numpy(encoded.indices, np.int32), len(encoded.dictionary))
    return encoded.dictionary, places.astype(np.intp)
