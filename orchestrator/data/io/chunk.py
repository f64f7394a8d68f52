"""Some rows of a table, which know where they came from."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from orchestrator.data.io.arrays import Floats, to_arrow
from orchestrator.data.io.options import FORMAT
from orchestrator.errors import InputError


@dataclass(frozen=True)
class Style:
    """How one file writes numbers and dates, as far as its settings and first rows tell."""

    decimal: str | None = "."
    """The decimal mark. It is None where 1.234 could be either number."""
    decimals: Mapping[str, str | None] = field(default_factory=dict)
    """The decimal marks of the columns that differ from the rest."""
    date_orders: Mapping[str, str] = field(default_factory=dict)
    """`dmy` or `mdy`, for the columns where it is known."""
    format: int = FORMAT
    missing_numbers: tuple[float, ...] | None = None
    """The numbers that `data.missing` lists. None where it is not given."""
    percentages: frozenset[str] = frozenset()
    """The columns of a sheet whose fractions are shown as percentages."""


class NumberedRows:
    """What chunks of tables and of arrays share."""

    file: str
    rows: NDArray[Any]

    def __len__(self) -> int:
        return len(self.rows)

    def where(self, index: int) -> str:
        return f"{self.file}, row {self.rows[index]}"

    def refuse(self, wrong: NDArray[Any], problem: str) -> None:
        """Raise for the first row that has a wrong value."""
        if wrong.any():
            index = int(np.unravel_index(wrong.argmax(), wrong.shape)[0])
            raise InputError(f"{self.where(index)}: {problem}")


@dataclass(frozen=True)
class Chunk(NumberedRows):
    table: pa.Table
    """A column's type may differ from chunk to chunk. Text formats give strings."""
    file: str
    rows: NDArray[np.int64]
    """The number of each row in its file. A header counts, as it does in a spreadsheet."""
    style: Style = Style()
    notes: tuple[str, ...] = ()
    """What the reader came across in these rows."""
    skipped: int = 0
    """The rows among these that hold no data, and were left out."""
    spelled_na: Mapping[str, int] = field(default_factory=dict)
    """By column, how many of the missing cells read `NA` before any rows were filtered."""
    parsed_numbers: dict[str, Floats] = field(
        default_factory=dict, init=False, compare=False, repr=False
    )
    """A cache for columns of text that hold only plain numbers. `replace` empties it."""

    @classmethod
    def of(cls, table: pa.Table, file: str = "the data", first: int = 1) -> "Chunk":
        return cls(table, file, np.arange(first, first + table.num_rows))

    def filter(self, mask: Any) -> "Chunk":
        keep = np.asarray(mask, dtype=bool)
        if keep.all():
            return self
        indices = np.flatnonzero(keep)
        kept = replace(self, table=self.table.filter(to_arrow(keep)), rows=self.rows[indices])
        for name, values in self.parsed_numbers.items():
            kept.parsed_numbers[name] = values.take(indices)
        return kept

    def with_rows(self, numbers: list[int], columns: list[pa.Array]) -> "Chunk":
        """Insert further rows, each at the place that its number gives it."""
        if not numbers:
            return self
        rows = np.append(self.rows, numbers)
        table = pa.concat_tables(
            [self.table, pa.Table.from_arrays(columns, self.table.schema.names)]
        )
        return replace(self, table=table.take(to_arrow(rows.argsort())), rows=np.sort(rows))

    def noting(self, *notes: str) -> "Chunk":
        return replace(self, notes=(*self.notes, *notes))

    def skipping(self, rows: int, note: str) -> "Chunk":
        """Count so many rows as skipped, with a note that tells of the first of them."""
        if not rows:
            return self
        if rows > 1:
            note += f" That makes {rows:,} such rows."
        return replace(self, skipped=self.skipped + rows).noting(note)


Piece = Callable[[], Iterator[Chunk]]
"""Reads some rows of one file, as its format gives them. It can be pickled."""


@dataclass(frozen=True)
class OpenedFile:
    """What a look at the start of one file shows."""

    name: str
    columns: list[str]
    pieces: list[Piece]
    notes: list[str] = field(default_factory=list)
    separator: str | None = None
    encoding: str | None = None
    quoted: bool | None = None
    replaced: Sequence[str] = ()
    """The names in the header that `data.columns` replaced."""
    text_bytes: int | None = None
    """The size of the file, if it is in a format that is slow to parse, such as CSV."""
