"""Hashes that are equal for equal cells and rows, whatever file format holds them."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.columns.dates import is_date_type
from orchestrator.data.columns.keys import as_text
from orchestrator.data.columns.numerals import read_numerals
from orchestrator.data.columns.vectors import read_vectors
from orchestrator.data.io import Chunk, arrays, digests
from orchestrator.data.io.blocks import Array
from orchestrator.data.io.files import File
from orchestrator.data.io.names import pair_up
from orchestrator.data.prepare.draws import mix

MISSING = 0
"""The hash of a cell without a value."""
_LARGEST_EXACT = 2.0**53
_SHORT_BYTES = 40


@dataclass(frozen=True)
class RowKeys:
    names: Sequence[str]
    """The columns or arrays that tell rows apart."""

    def fit(self, chunk: Any) -> bool:
        """Tell whether the chunk has all the columns or arrays."""
        return len(pair_up(self.names, names_in(chunk))) == len(self.names)

    def of(self, chunk: Any) -> Array:
        keys = np.ones(len(chunk), np.uint64)
        present = pair_up(self.names, names_in(chunk))
        for name in self.names:
            if isinstance(chunk, Chunk):
                keys = mix(keys + cell_hashes(chunk, present[name]))
            else:
                keys = mix(keys + _array_hashes(chunk.arrays[present[name]]))
        return keys


def names_in(chunk: Any) -> list[str]:
    return list(chunk.table.column_names if isinstance(chunk, Chunk) else chunk.arrays)


def cell_hashes(chunk: Chunk, name: str) -> Array:
    """Hash each cell. A number counts by its value, so 1.50 in a CSV equals 1.5 in Parquet."""
    column = arrays.whole(chunk.table[name])
    if pa.types.is_boolean(column.type) or is_date_type(column.type):
        return _text_hashes(as_text(chunk, name))
    if column.type.num_fields or "binary" in str(column.type):
        return _nested_hashes(chunk, name)
    numerals = read_numerals(chunk, name)
    hashes = number_hashes(numerals.values)
    as_written = numerals.other | numerals.doubtful | (np.abs(numerals.values) >= _LARGEST_EXACT)
    if as_written.any():
        return np.where(as_written, _text_hashes(column.cast(pa.string())), hashes)
    return hashes


def group_hashes(groups: pa.Array) -> Array:
    """Hash the name of each row's group."""
    from pandas.util import hash_array

    values = groups.fill_null("").to_numpy(zero_copy_only=False)
    return np.asarray(hash_array(values))


def number_hashes(values: Array) -> Array:
    """Hash numbers. Fractions are rounded to float32, so that it agrees with float64."""
    with np.errstate(over="ignore", invalid="ignore"):
        rounded = np.where(values == np.rint(values), values, values.astype(np.float32))
    bits = (rounded.astype(np.float64) + 0.0).view(np.uint64)  # Adding 0 turns -0 into 0.
    return np.where(np.isnan(values), np.uint64(MISSING), mix(bits + np.uint64(1)))


def _text_hashes(column: pa.Array) -> Array:
    spellings, places = arrays.distinct(column)
    spellings = spellings.cast(pa.large_string())
    is_short = pc.binary_length(spellings).to_numpy() <= _SHORT_BYTES
    long = spellings.filter(arrays.to_arrow(~is_short)).cast(pa.large_binary())
    hashes = np.empty(len(spellings), np.uint64)
    hashes[is_short] = _short_text_hashes(spellings.filter(arrays.to_arrow(is_short)))
    hashes[~is_short] = _byte_hashes(long.to_pylist())
    return np.append(hashes, np.uint64(MISSING))[places]


def _short_text_hashes(texts: pa.Array) -> Array:
    """Pad texts such as dates and IDs to one length, and hash them eight bytes at a time."""
    hashes = np.ones(len(texts), np.uint64)
    if len(texts):
        padded = pc.ascii_rpad(texts, _SHORT_BYTES, "\0").buffers()[2]
        words = np.frombuffer(padded, "<u8", len(texts) * _SHORT_BYTES // 8)
        for word in words.reshape(len(texts), -1).T:
            hashes = mix(hashes + word)
    return hashes


def _nested_hashes(chunk: Chunk, name: str) -> Array:
    vectors = read_vectors(chunk, name)
    if vectors is None:
        return _byte_hashes(repr(cell).encode() for cell in chunk.table[name].to_pylist())
    values, lengths = vectors
    rows = np.split(values.astype(np.float32), lengths.cumsum()[:-1])
    return _byte_hashes(row.tobytes() for row in rows)


def _array_hashes(values: Array) -> Array:
    if values.dtype == object:  # Images, as files or as their bytes.
        files = digests.of_files([image.location for image in values if isinstance(image, File)])
        return _byte_hashes(
            next(files) if isinstance(image, File) else hashlib.sha256(image or b"").digest()
            for image in values
        )
    if values.dtype.kind in "US":
        return _byte_hashes(repr(row).encode() for row in values.tolist())
    if values.ndim == 1:
        return number_hashes(values.astype(np.float64))
    with np.errstate(over="ignore"):
        rows = values.reshape(len(values), -1).astype(np.float32)
    return _byte_hashes(row.tobytes() for row in rows)


def _byte_hashes(values: Iterable[bytes]) -> Array:
    joined = b"".join(hashlib.sha1(value, usedforsecurity=False).digest()[:8] for value in values)
    return np.frombuffer(joined, "<u8")
