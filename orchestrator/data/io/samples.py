"""What some cells of a column say about whether another cell belongs to it."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.data.io.cells import NO_NUMBER

Row = Sequence[str]
_NUMERIC = re.compile(r"[-+−(]?[$€£]?[.,]?\d[\d.,:/ \u00a0TZ+-]*([eE][-+]?\d+)?[%)]?")
_PROSE_WORDS = 3


def is_numeric(cell: str) -> bool:
    """Whether a cell looks like a number or a date, and so not like a name."""
    return len(cell) < 64 and _NUMERIC.fullmatch(cell) is not None


def is_value(cell: str) -> bool:
    """Whether a cell is neither empty nor a spelling of a missing value."""
    return bool(cell) and cell.lower() not in NO_NUMBER


def is_remark(row: Row) -> bool:
    """Whether a row begins like a comment or like a Markdown fence."""
    return bool(row) and row[0].lstrip().startswith(("#", "```"))


def without_remarks(rows: Sequence[Row]) -> list[Row]:
    """Leave out the rows that are empty, or are nothing but a remark."""
    return [row for row in rows if any(row) and not (is_remark(row) and len(row) == 1)]


def is_sentence(cell: str) -> bool:
    """Whether a cell reads like a text, and so not like a name. Two Chinese signs are a word."""
    signs = sum(sign >= "\u2e80" for sign in cell[:100])
    return len(cell.split()) + signs // 2 >= _PROSE_WORDS or cell.endswith(("!", ".."))


@dataclass(frozen=True)
class ColumnSample:
    numeric: bool
    prose: bool
    labels: frozenset[str]
    """The values, if they are few and repeat."""

    @classmethod
    def of(cls, rows: Sequence[Row], place: int) -> "ColumnSample":
        cells = [row[place].strip() for row in rows if place < len(row)]
        values = [cell for cell in cells if is_value(cell)]
        distinct = frozenset(values)
        numeric = sum(map(is_numeric, values)) > 0.9 * len(values)
        prose = not numeric and 2 * sum(map(is_sentence, values)) > len(values)
        repeats = 2 * len(distinct) <= len(values)
        return cls(numeric, prose, distinct if repeats and not prose else frozenset())

    @property
    def is_telling(self) -> bool:
        """Whether there are cells that the column does not admit."""
        return self.numeric or bool(self.labels)

    def admits(self, cell: str) -> bool:
        cell = cell.strip()
        if not self.is_telling or not is_value(cell):
            return True
        return is_numeric(cell) if self.numeric else cell in self.labels


def sample_columns(rows: Sequence[Row], width: int) -> list[ColumnSample]:
    return [ColumnSample.of(rows, place) for place in range(width)]


def fits(row: Row, columns: Sequence[ColumnSample]) -> bool:
    """Whether each cell of the row could belong to its column."""
    return all(column.admits(cell) for column, cell in zip(columns, row, strict=False))
