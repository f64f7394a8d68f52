"""Rows of a CSV file or a sheet that are not plain data.

They are empty, repeat the header, hold totals or footnotes, or have more cells than the header.
"""

import bisect
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.data.io import arrays
from orchestrator.data.io.cells import trim
from orchestrator.data.io.chunk import Chunk
from orchestrator.data.io.header import Header
from orchestrator.data.io.samples import fits, is_numeric
from orchestrator.errors import InputError, some

_MOST_FOOTNOTES = 20
_TOTAL = re.compile(
    r"((grand |sub)?totals?|sum|summe|gesamt(summe)?|totale|totaal|итого|合计|合計):?",
    re.IGNORECASE,
)


def data_rows(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    """Yield the chunks without empty rows, repeated headers, and footnotes or totals at the end."""
    held = None  # Each chunk is held back until it is known whether it is the last.
    for raw in chunks:
        chunk = _without_headers(_without_empty_rows(raw))
        if held is not None and len(chunk) == 0:
            held = replace(held, skipped=held.skipped + chunk.skipped).noting(*chunk.notes)
            continue
        if held is not None:
            yield held
        held = chunk
    if held is not None:
        yield _without_total(_without_footnotes(held))


def data_and_empty_rows(chunks: Iterable[Chunk], keep_last: bool = True) -> Iterator[Chunk]:
    """Do as `data_rows`, but keep empty rows. Those at the end are kept only with `keep_last`."""
    # They are set aside at first, as they are what marks the remarks below a table.
    empty: list[int] = []
    last_filled = 0

    def filled() -> Iterator[Chunk]:
        nonlocal last_filled
        for chunk in chunks:
            keep = has_values(chunk.table)
            empty.extend(chunk.rows[~keep].tolist())
            last_filled = chunk.rows[keep].max(initial=last_filled)
            yield chunk.filter(keep)

    held = None
    for chunk in filter(len, data_rows(filled())):
        if held is not None:
            yield held
        above = bisect.bisect(empty, chunk.rows[-1])
        held = _with_empty_rows(chunk, empty[:above])
        del empty[:above]
    if held is not None:
        has_remarks = last_filled > held.rows[-1]
        yield _with_empty_rows(held, empty) if keep_last and not has_remarks else held


def _with_empty_rows(chunk: Chunk, rows: list[int]) -> Chunk:
    return chunk.with_rows(rows, [pa.nulls(len(rows), kind) for kind in chunk.table.schema.types])


def noting_empty_rows(chunk: Chunk, rows: Sequence[int]) -> Chunk:
    if not rows:
        return chunk
    return replace(chunk, skipped=chunk.skipped + len(rows)).noting(
        f"{chunk.file}: {len(rows):,} empty row(s) were skipped, from row {rows[0]} on. For a row "
        "of missing values, write NA in it."
    )


def noting_remarks(chunk: Chunk, rows: Sequence[int]) -> Chunk:
    note = f"{chunk.file}, row {min(rows, default=0)} was taken for a remark and skipped."
    return chunk.skipping(len(rows), note)


def has_values(table: pa.Table) -> arrays.Mask:
    """Return a mask of the rows that have a cell that is not blank."""
    keep = np.zeros(len(table), bool)
    for column in table.columns:
        keep |= arrays.present(trim(arrays.whole(column)))
        if keep.all():
            break
    return keep


def _without_empty_rows(chunk: Chunk) -> Chunk:
    keep = has_values(chunk.table)
    up_to_last_filled = np.trim_zeros(keep, "b")
    inner = np.flatnonzero(~up_to_last_filled)
    return noting_empty_rows(chunk, chunk.rows[inner].tolist()).filter(keep)


def _without_headers(chunk: Chunk) -> Chunk:
    """Drop the rows that repeat the header, as files that were joined end to end have."""
    repeats = np.full(len(chunk), chunk.table.num_columns > 1)
    for name, column in zip(chunk.table.column_names, chunk.table.columns, strict=True):
        if not repeats.any() or not arrays.is_text(column) or is_numeric(name):
            return chunk
        repeats &= arrays.among(trim(arrays.whole(column)), [name])
    if not repeats.any():
        return chunk
    note = f"{chunk.where(int(repeats.argmax()))} repeats the header and was skipped."
    return chunk.filter(~repeats).skipping(int(repeats.sum()), note)


def _without_footnotes(chunk: Chunk) -> Chunk:
    """Drop the last rows, below an empty one, if they have only words in their first cell."""
    gaps = np.flatnonzero(np.diff(chunk.rows) > 1)
    if chunk.table.num_columns < 2 or len(gaps) == 0 or len(chunk) - gaps[-1] > _MOST_FOOTNOTES:
        return chunk
    start = int(gaps[-1]) + 1
    for first, *others in arrays.rows(chunk.table.slice(start)):
        if count_filled(others) or not re.search(r"[^\W\d][:.,]? ", str(first)):
            return chunk
    note = f"{chunk.where(start)} and any rows below were taken for remarks and skipped."
    return chunk.filter(np.arange(len(chunk)) < start).skipping(len(chunk) - start, note)


def _without_total(chunk: Chunk) -> Chunk:
    """Drop a last row of numbers that begins with a word such as Total, which no other row has."""
    if len(chunk) < 2:
        return chunk
    [values] = arrays.rows(chunk.table.slice(len(chunk) - 1))
    last = ["" if value is None else str(value).strip() for value in values]
    words = [(i, cell) for i, cell in enumerate(last) if cell and not is_numeric(cell)]
    if not words:
        return chunk
    place, word = words[0]
    if any(last[:place]) or not _TOTAL.fullmatch(word):
        return chunk
    if any(not re.search(r"\d", cell) for _, cell in words[1:]):
        return chunk
    if arrays.among(trim(arrays.whole(chunk.table.column(place))), [word]).sum() > 1:
        return chunk
    note = f"{chunk.where(len(chunk) - 1)} was taken for a row of totals and skipped."
    return chunk.filter(np.arange(len(chunk)) < len(chunk) - 1).skipping(1, note)


@dataclass
class RowFitter:
    """Fits the rows of one chunk to the header, and remembers those that had more cells.

    In such a row a text has spilled over at a separator, or a remark stands beside the table.
    """

    header: Header
    file: str
    separator: str
    _joined: list[int] = field(default_factory=list)
    _cut: list[int] = field(default_factory=list)

    def named_cells(self, row: Sequence[Any], number: int) -> list[Any]:
        """Return the cells of the named columns, from a row that is long enough to have them."""
        places = self.header.places
        cells = [row[place] for place in places]
        if count_filled(row) == count_filled(cells):
            return cells
        strays = [i for i, cell in enumerate(row) if i not in places and count_filled([cell])]
        in_spare_columns = places[-1] < strays[0] and strays[-1] < self.header.padded_width
        if in_spare_columns:
            repaired = self._repaired(row[: strays[-1] + 1], number)
            if repaired:
                return [repaired[place] for place in places]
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

    def _repaired(self, row: Sequence[Any], number: int) -> Sequence[Any] | None:
        """Join a spilled text, or accept a remark. Return None if cells may have moved."""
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
