"""The first sheet of an xlsx workbook."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator
from functools import partial
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

import pyarrow as pa

from orchestrator.data.io.cells import from_values
from orchestrator.data.io.chunk import Chunk, OpenedFile
from orchestrator.data.io.files import File
from orchestrator.data.io.grid import data_rows, named_cells
from orchestrator.data.io.header import HEAD_ROWS, Header, find_header
from orchestrator.data.io.options import ReadOptions, chunk_rows
from orchestrator.errors import InputError


def open_spreadsheet(file: File, options: ReadOptions) -> OpenedFile:
    with _workbook(file) as book:
        heads = {s.title: _head(s) for s in book.worksheets if s.sheet_state == "visible"}
    filled = [title for title, head in heads.items() if any(map(any, head))]
    if not filled:
        raise InputError(f"{file} is empty.")
    # A sheet of one column before a wider one is a cover or a page of notes.
    tables = [t for t in filled if any(sum(map(bool, row)) > 1 for row in heads[t])]
    title = (tables or filled)[0]
    header = find_header(heads[title], str(file), options)
    notes = [f"{file}: of its {len(filled)} sheets, only {title!r} was read."] * (len(filled) > 1)
    piece = partial(_read, file, title, header)
    return OpenedFile(str(file), header.names, [piece], notes + header.notes)


@contextlib.contextmanager
def _workbook(file: File) -> Iterator[Any]:
    import openpyxl

    with file.open() as handle:
        try:
            with warnings.catch_warnings(action="ignore"):  # About styles that it cannot keep.
                book = openpyxl.load_workbook(handle, read_only=True, data_only=True)
            with contextlib.closing(book):
                yield book
        except (KeyError, ParseError, BadZipFile) as error:
            raise InputError(
                f"Cannot read {file} as a workbook: {error}. Save it as xlsx, without a password."
            ) from None


def _rows(sheet: Any) -> Iterator[tuple[Any, ...]]:
    sheet.reset_dimensions()  # Some programs state a wrong size.
    return sheet.iter_rows(values_only=True)  # type: ignore[no-any-return]


def _head(sheet: Any) -> list[list[str]]:
    rows = list(itertools.islice(_rows(sheet), HEAD_ROWS))
    width = max(map(len, rows), default=0)
    cells = ([("" if cell is None else str(cell)) for cell in row] for row in rows)
    return [row + [""] * (width - len(row)) for row in cells]


def _read(file: File, title: str, header: Header) -> Iterator[Chunk]:
    return data_rows(_blocks(file, title, header))


def _blocks(file: File, title: str, header: Header) -> Iterator[Chunk]:
    first, padding = header.skip + 1, (None,) * header.width
    with _workbook(file) as book:
        rows = itertools.islice(_rows(book[title]), header.skip, None)
        while block := list(itertools.islice(rows, chunk_rows(4 * header.width))):
            cells = [
                named_cells((*row, *padding[len(row) :]), header, f"{file}, row {number}")
                for number, row in enumerate(block, first)
            ]
            columns = [from_values(values) for values in zip(*cells, strict=True)]
            yield Chunk.of(pa.Table.from_arrays(columns, header.names), str(file), first)
            first += len(block)
