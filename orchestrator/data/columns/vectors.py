"""Lists of numbers from cells: Arrow lists, or text such as [0.1, 0.2]."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from orchestrator.data.columns.numerals import is_number_type
from orchestrator.data.io import Chunk, arrays
from orchestrator.data.io.arrays import Floats


def read_vectors(chunk: Chunk, name: str) -> tuple[Floats, NDArray[np.int64]] | None:
    """Return all the numbers and how many each row has, or None if the cells are not lists."""
    column = arrays.whole(chunk.table[name])
    if arrays.is_text(column):
        return _from_text(column)
    if not _is_list(column.type):
        return None
    ends = np.arange(len(column) + 1)
    while _is_list(column.type):  # Nested lists are flattened.
        lengths = np.nan_to_num(arrays.floats(pc.list_value_length(column))).astype(np.int64)
        ends = np.append(0, lengths.cumsum())[ends]
        column = column.flatten()
    return (arrays.floats(column), np.diff(ends)) if is_number_type(column.type) else None


def _is_list(kind: pa.DataType) -> bool:
    tests = (pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list)
    return any(test(kind) for test in tests)


def _from_text(column: pa.Array) -> tuple[Floats, NDArray[np.int64]] | None:
    if arrays.matches(column, r"(?s)^\[.*\]$").sum() < len(column) - column.null_count:
        return None
    spaced = pc.replace_substring_regex(column, r"[\[\],\s]+", " ")
    bare = pc.utf8_trim(pc.replace_substring_regex(spaced, "null|None", "nan"), " ")
    lists = pc.split_pattern(arrays.without(bare, arrays.among(bare, [""])), " ")
    try:
        values = arrays.floats(lists.flatten())
    except pa.ArrowInvalid:
        return None
    return values, np.nan_to_num(arrays.floats(pc.list_value_length(lists))).astype(np.int64)
