"""Rows that reach into the unnamed columns at the end of a spreadsheet or of its export.

A text with a separator in it has spilled over there, or someone has left a remark beside the table.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from orchestrator.data.io.chunk import Chunk
from orchestrator.data.io.header import Header
from orchestrator.data.io.samples import fits
from orchestrator.errors import InputError, some


@dataclass
class RowFitter:
    """Fits the rows of one chunk to the header, and remembers those that had more cells."""

    header: Header
    file: str
    separator: str
    _joined: list[int] = field(default_factory=list)
    _cut: list[int] = field(default_factory=list)

    def named_cells(self, row: Sequence[Any], number: int) -> list[Any]:
        """The cells of the named columns, from a row that is long enough to have them."""
        places = self.header.places
        cells = [row[place] for place in places]
        if count_filled(row) == count_filled(cells):
            return cells
        strays = [i for i, cell in enumerate(row) if i not in places and count_filled([cell])]
        is_spare = places[-1] < strays[0] and strays[-1] < self.header.room
        if is_spare and (mended := self._mended(row[: strays[-1] + 1], number)):
            return [mended[place] for place in places]
        raise InputError(
            f"{self.file}, row {number} has {str(row[strays[0]])[:60]!r} in column "
            f"{strays[0] + 1}, which has no name in the header. If a separator is part of a cell, "
            "put that cell in double quotes. If it is a column, name it in the header."
        )

    def noting(self, chunk: Chunk) -> Chunk:
        if self._joined:
            chunk = chunk.noting(
                f"{self.file}: in {_rows(self._joined)} a text had spilled into columns without a "
                "name, and was joined again."
            )
        if self._cut:
            chunk = chunk.noting(
                f"{self.file}: in {_rows(self._cut)} the cells beside the table, in columns "
                "without a name, were left out."
            )
        return chunk

    def _mended(self, row: Sequence[Any], number: int) -> Sequence[Any] | None:
        """None where the cells may have moved to other columns."""
        columns = self.header.columns
        texts = ["" if cell is None else str(cell) for cell in row]
        width, extra = len(columns), len(row) - len(columns)
        prose = [place for place, column in enumerate(columns) if column.prose]
        if len(prose) == 1 or width == 1:
            start = prose[0] if prose else 0
            stop = start + extra + 1
            # A remark stands apart, or follows cells that are all in their places.
            is_last = start == width - 1
            moved = not fits(texts[start + 1 :], columns[start + 1 :])
            if (is_last and texts[width].strip()) or moved:
                if not fits(texts[stop:], columns[start + 1 :]):
                    return None
                self._joined.append(number)
                return [*row[:start], self.separator.join(texts[start:stop]), *row[stop:]]
        if texts[width].strip() and columns[-1].admits(texts[-1]):
            return None
        self._cut.append(number)
        return row


def count_filled(cells: Sequence[Any]) -> int:
    return sum(cell is not None and bool(str(cell).strip()) for cell in cells)


def _rows(numbers: list[int]) -> str:
    if len(numbers) == 2:
        return f"rows {numbers[0]} and {numbers[1]}"
    return f"{'row' if len(numbers) == 1 else 'rows'} {some(map(str, numbers), 5)}"
