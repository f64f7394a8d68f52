"""Dates that count as such in a series alone: 20160801, Aug 2016, 08/2016, a frame's index."""

import dataclasses
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.io import Chunk, arrays


def _spellings(year: str, among_digits: str) -> dict[str, str]:
    return {
        rf"^({among_digits})(\d\d)(\d\d)(?:\.0)?$": r"\1-\2-\3",
        rf"^(\d\d?)[-/]({year})$": r"\2-\1-01",
        rf"^({year})/(\d\d?)$": r"\1-\2-01",
        rf"^([A-Za-z]{{3,9}})\.?,?[ /-]?({year})$": r"1 \1 \2",
        rf"^({year})[ /-]([A-Za-z]{{3,9}})$": r"1 \2 \1",
    }


_TO_THE_HOUR = r"^((?:19|20)\d\d)(0[1-9]|1[0-2])([0-2]\d|3[01])([01]\d|2[0-3])"
_SPELLINGS = _spellings(r"\d{4}", r"(?:1\d|2[01])\d\d") | {
    rf"{_TO_THE_HOUR}$": r"\1-\2-\3 \4:00",
    rf"{_TO_THE_HOUR}([0-5]\d)$": r"\1-\2-\3 \4:\5",
    rf"{_TO_THE_HOUR}([0-5]\d)([0-5]\d)$": r"\1-\2-\3 \4:\5:\6",
    r"^(\d{4})[-M](\d\d?)$": r"\1-\2-01",
    r"^((?:1\d|2[01])\d\d)(\d\d)(?:\.0)?$": r"\1-\2-01",
    r"^(\S+[ T]\d\d?)\.(\d\d)\.(\d\d)$": r"\1:\2:\3",
    **{rf"^(\d{{4}})[ -]?[Qq]{n + 1}$": rf"\1-{3 * n + 1}-01" for n in range(4)},
}
_YEAR_IN_FORMAT_1 = r"(?:1[7-9]|2[01])\d\d"
_IN_FORMAT_1 = _spellings(_YEAR_IN_FORMAT_1, _YEAR_IN_FORMAT_1)
_TIMES_OF_DAY = {r"^(\d\d?)\.(\d\d)\.(\d\d)$": r"\1:\2:\3"}


def respelled(chunk: Chunk, column: str) -> Chunk:
    """Rewrite a column's dates in a form that `read_dates` knows."""
    return _replaced(chunk, column, _SPELLINGS if chunk.style.format > 1 else _IN_FORMAT_1)


def with_colons(chunk: Chunk, column: str) -> Chunk:
    """Rewrite 18.00.00 as 18:00:00, in a column that is taken to hold times of day."""
    return _replaced(chunk, column, _TIMES_OF_DAY)


def _replaced(chunk: Chunk, column: str, spellings: dict[str, str]) -> Chunk:
    cells = arrays.whole(chunk.table[column])
    if pa.types.is_integer(cells.type):
        cells = cells.cast(pa.string())
    elif pa.types.is_floating(cells.type):
        cells = cells.cast(pa.float64(), safe=False).cast(pa.string())
    if not arrays.is_text(cells):
        return chunk
    for pattern, replacement in spellings.items():
        cells = pc.replace_substring_regex(cells, pattern, replacement)
    place = chunk.table.column_names.index(column)
    return dataclasses.replace(chunk, table=chunk.table.set_column(place, column, cells))


def with_named_index(source: Any) -> Any:
    """Give a name to a frame's index of dates, since only a named index is read as a column."""
    if not hasattr(source, "iloc"):
        return source
    if source.index.inferred_type == "period":
        source = source.to_timestamp()
    if source.index.name is None and source.index.inferred_type in ("datetime64", "date"):
        return source.rename_axis("index")
    return source
