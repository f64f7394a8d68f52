"""Dates that count as such in a series alone: 20160801, Aug 2016, 08/2016, a frame's index."""

import dataclasses
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.io import Chunk, arrays

_YEAR = r"((?:1[7-9]|2[01])\d\d)"
_SPELLINGS = {
    rf"^{_YEAR}(\d\d)(\d\d)(?:\.0)?$": r"\1-\2-\3",
    rf"^(\d\d?)[-/]{_YEAR}$": r"\2-\1-01",
    rf"^{_YEAR}/(\d\d?)$": r"\1-\2-01",
    rf"^([A-Za-z]{{3,9}})\.?,?[ /-]?{_YEAR}$": r"1 \1 \2",
    rf"^{_YEAR}[ /-]([A-Za-z]{{3,9}})$": r"1 \2 \1",
}


def respelled(chunk: Chunk, column: str) -> Chunk:
    """With that column's dates in a form that tables have too."""
    cells = arrays.whole(chunk.table[column])
    if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type):
        cells = cells.cast(pa.float64(), safe=False).cast(pa.string())
    if not arrays.is_text(cells):
        return chunk
    for pattern, replacement in _SPELLINGS.items():
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    place = chunk.table.column_names.index(column)
    return dataclasses.replace(chunk, table=chunk.table.set_column(place, column, cells))


def with_named_index(source: Any) -> Any:
    """A frame's index is read only if it has a name, and one of dates holds the order."""
    if not hasattr(source, "iloc"):
        return source
    if source.index.inferred_type == "period":
        source = source.to_timestamp()
    if source.index.name is None and source.index.inferred_type in ("datetime64", "date"):
        return source.rename_axis("index")
    return source
