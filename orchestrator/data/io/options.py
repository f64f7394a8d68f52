"""How to read a table, and the limits on what is read."""

from collections.abc import Sequence
from dataclasses import dataclass

FORMAT = 3
"""The version of the rules for reading and preparing data. Jobs and models keep their own.

Format 1 knows no holes, no headers of several rows and no months before 1900.
Format 2 takes every quote for CSV's, knows no spare columns, reads one sheet and the first JSON
keys, and refuses no marker of a missing value.
"""
MAX_ROW_BYTES = 16 * 2**20
MAX_COLUMNS = 50_000
CHUNK_BYTES = 4 * 2**20
"""About how much of a text file makes one chunk."""
CHUNK_CELLS = 4_000_000
CHUNK_ROWS = 65_536
PART_BYTES = 64 * 2**20


@dataclass(frozen=True)
class ReadOptions:
    """The `data` settings that concern reading. What is None is detected in each file."""

    columns: Sequence[str] | None = None
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    missing: Sequence[str | float] | None = None
    date_order: str | None = None
    quoted: bool | None = None
    sheet: Sequence[str] | None = None
    wanted: Sequence[str] = ()
    """The columns that the settings name. They tell a workbook's table from its other sheets."""
    replaced: Sequence[str] = ()
    """The names in the header that `columns` replaced."""
    hints: bool = False
    """The values come from another file, and decide only what this one leaves open."""
    held_out: bool = False
    """The settings are the training data's, and some may not concern this file."""
    optional: Sequence[str] = ()
    """Those of `columns` that a file without a header may lack, such as the target."""
    keep_empty: bool = False
    """An empty row is a row of missing values. A blank line is one only in a single column."""
    empty_is_gap: bool = False
    """The rows of `keep_empty` are steps of a series, which ends with its last value."""
    required: Sequence[str] = ()
    """Columns that every file must have."""
    verbatim: Sequence[str] = ()
    """Columns whose cells stay as they are written, such as IDs."""
    format: int = FORMAT


def chunk_rows(columns: int) -> int:
    return max(1, min(CHUNK_ROWS, CHUNK_CELLS // max(columns, 1)))
