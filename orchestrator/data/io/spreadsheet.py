"""The table in an xlsx workbook, and which of the sheets hold it."""

import contextlib
import itertools
import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

import pyarrow as pa

from orchestrator.data.io.cells import from_values
from orchestrator.data.io.chunk import Chunk, OpenedFile, Style
from orchestrator.data.io.files import File
from orchestrator.data.io.header import HEAD_ROWS, Header, find_header
from orchestrator.data.io.names import pair_up
from orchestrator.data.io.odd_rows import RowFitter, data_and_empty_rows, data_rows
from orchestrator.data.io.options import ReadOptions, chunk_rows
from orchestrator.errors import DataSettingError, InputError, some, suggest

Head = list[list[str]]


def open_spreadsheet(file: File, options: ReadOptions) -> list[OpenedFile]:
    """Open each sheet that holds the table as a file of its own."""
    with _workbook(file) as book:
        heads = {}
        for sheet in book.worksheets:
            head = _head(sheet) if sheet.sheet_state == "visible" else []
            if any(map(any, head)):
                heads[sheet.title] = head
        if not heads:
            raise InputError(f"{file} is empty.")
        titles = _chosen(heads, file, options)
        opened = []
        for title in titles:
            name = f"{file}, sheet {title!r}" if len(titles) > 1 else str(file)
            header = find_header(heads[title], name, options)
            style = Style(percentages=_percentages(book[title], header))
            piece = partial(_read, file, name, title, header, style, options.keep_empty)
            opened.append(
                OpenedFile(name, header.names, [piece], header.notes, replaced=header.replaced)
            )
    if len(titles) < len(heads):
        note = f"{file}: of its {len(heads)} sheets, only {some(map(repr, titles))} was read."
        opened[0] = replace(opened[0], notes=[note, *opened[0].notes])
    return opened


def _chosen(heads: Mapping[str, Head], file: File, options: ReadOptions) -> list[str]:
    """Return the titles of the sheets to read."""
    named = pair_up(options.sheet or (), list(heads))
    for title in options.sheet or ():
        if title not in named and not options.hints:
            raise DataSettingError(
                f"data.sheet: {file} has no sheet {title!r}. {suggest(title, heads)}"
            )
    if named:
        return list(named.values())
    # A sheet of one column before a wider one is a cover or a page of notes.
    tables = [title for title, head in heads.items() if _has_several_columns(head)]
    if options.format < 3 and not options.keep_empty:
        return (tables or list(heads))[:1]
    names = {title: _names(head, options) for title, head in heads.items()}

    wanted_columns = {title: len(pair_up(options.wanted, names[title])) for title in heads}

    def score(title: str) -> tuple[int, bool, int]:
        cells = sum(bool(cell) for row in heads[title] for cell in row)
        return wanted_columns[title], title in tables, cells

    best = max(heads, key=score)

    def is_alike(title: str) -> bool:
        if not names[title]:  # The rows may go on here, without a header.
            return title in tables and len(heads[title][0]) == len(heads[best][0])
        shared = len(pair_up(names[best], names[title]))
        return 2 * shared > len(names[best]) and wanted_columns[title] == wanted_columns[best]

    alike = [title for title in heads if title == best or is_alike(title)]
    if len(alike) > 1 and not options.hints:
        raise InputError(
            f"{file} has such a table on several sheets: {some(map(repr, alike))}. Set data.sheet "
            "to the one to read, or to a list of those whose rows belong together."
        )
    return alike


def _has_several_columns(head: Head) -> bool:
    return any(sum(map(bool, row)) > 1 for row in head)


def _names(head: Head, options: ReadOptions) -> list[str]:
    try:
        return find_header(head, "", options).names
    except InputError:
        return []


def _percentages(sheet: Any, header: Header) -> frozenset[str]:
    """The columns whose first numbers are all formatted as percentages."""
    formats: dict[str, set[bool]] = {name: set() for name in header.names}
    for row in sheet.iter_rows(min_row=header.skip + 1, max_row=header.skip + 20):
        for name, place in zip(header.names, header.places, strict=True):
            if place < len(row) and isinstance(row[place].value, int | float):
                formats[name].add(row[place].number_format.endswith("%"))
    return frozenset(name for name, found in formats.items() if found == {True})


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


def _head(sheet: Any) -> Head:
    rows = list(itertools.islice(_rows(sheet), HEAD_ROWS))
    width = max(map(len, rows), default=0)
    cells = ([("" if cell is None else str(cell)) for cell in row] for row in rows)
    return [row + [""] * (width - len(row)) for row in cells]


def _read(
    file: File, name: str, title: str, header: Header, style: Style, keep_empty: bool
) -> Iterator[Chunk]:
    blocks = _blocks(file, name, title, header)
    # A sheet ends in empty rows wherever cells were once formatted.
    chunks = data_and_empty_rows(blocks, keep_last=False) if keep_empty else data_rows(blocks)
    return (replace(chunk, style=style) for chunk in chunks)


def _blocks(file: File, name: str, title: str, header: Header) -> Iterator[Chunk]:
    first, padding = header.skip + 1, (None,) * header.width
    with _workbook(file) as book:
        rows = itertools.islice(_rows(book[title]), header.skip, None)
        while block := list(itertools.islice(rows, chunk_rows(4 * header.width))):
            fitter = RowFitter(header, name, ",")
            cells = [
                fitter.named_cells((*row, *padding[len(row) :]), number)
                for number, row in enumerate(block, first)
            ]
            columns = [from_values(values) for values in zip(*cells, strict=True)]
            yield fitter.noting(Chunk.of(pa.Table.from_arrays(columns, header.names), name, first))
            first += len(block)
