"""One table out of one or many files, or out of memory."""

import difflib
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa

from orchestrator.data.io import arrays
from orchestrator.data.io.cells import clean, count_na, plain
from orchestrator.data.io.chunk import Chunk, OpenedFile, Piece
from orchestrator.data.io.columnar import open_arrow, open_in_memory, open_parquet
from orchestrator.data.io.delimited import open_delimited
from orchestrator.data.io.files import File, find_files, format_of
from orchestrator.data.io.json_lines import open_json_lines
from orchestrator.data.io.names import check_width, pair_up
from orchestrator.data.io.options import ReadOptions
from orchestrator.data.io.read_ahead import read_ahead
from orchestrator.data.io.spreadsheet import open_spreadsheet
from orchestrator.data.io.style import detect_style
from orchestrator.errors import DataSettingError, InputError, some


@dataclass(frozen=True)
class Part:
    """Rows that one worker can read alone. It can be pickled."""

    piece: Piece
    columns: Mapping[str, str | None]
    """For each of the table's columns, its name in this file."""
    separator: str | None
    options: ReadOptions
    text_bytes: int | None = None
    """The size of the file, if it is in a format that is slow to parse, such as CSV."""

    def read(self) -> Iterator[Chunk]:
        chunks = self._cleaned_chunks()
        return read_ahead(chunks) if self.text_bytes else chunks

    def _cleaned_chunks(self) -> Iterator[Chunk]:
        style = None
        verbatim = set(pair_up(self.options.verbatim, list(self.columns)).values())
        for chunk in filter(len, self.piece()):
            columns = [self._column(chunk, name, name in verbatim) for name in self.columns]
            spelled_na = {
                name: count_na(arrays.whole(chunk.table[own]))
                for (name, own), column in zip(self.columns.items(), columns, strict=True)
                if own is not None and column.null_count
            }
            table = pa.Table.from_arrays(columns, list(self.columns))
            chunk = replace(chunk, table=table, spelled_na=spelled_na)
            if style is None:
                chunk = detect_style(chunk, self.separator, self.options)
                style = chunk.style
            yield replace(chunk, style=style)

    def _column(self, chunk: Chunk, name: str, verbatim: bool) -> pa.Array:
        if (own := self.columns[name]) is None:
            return pa.nulls(len(chunk), pa.string())
        column = arrays.whole(chunk.table[own])
        return plain(column) if verbatim else clean(column, self.options.missing)


@dataclass(frozen=True)
class TableSource:
    columns: list[str]
    parts: list[Part]
    files: list[str]
    """The paths or URIs. Data in memory has none."""
    notes: list[str]
    options: ReadOptions
    """The settings as given or as detected in the first file, as hints for other files."""

    def read(self) -> Iterator[Chunk]:
        for part in self.parts:
            yield from part.read()


def open_table(source: Any, options: ReadOptions | None = None) -> TableSource:
    """Look at the start of a file, folder, glob or URI, or take a frame or an Arrow table."""
    options = options or ReadOptions()
    files = find_files(source) if isinstance(source, str | os.PathLike) else []
    if not files and not (isinstance(source, pa.Table | pa.RecordBatch) or hasattr(source, "iloc")):
        raise InputError(
            f"Expected a path, a pandas frame or an Arrow table, not {type(source).__name__}."
        )
    has_sheets = any(format_of(file.location) == "xlsx" for file in files)
    if options.sheet and not (has_sheets or options.hints or options.held_out):
        raise DataSettingError("data.sheet would have no effect: the data is not in a workbook.")
    opened = [one for file in files for one in _open_file(file, options)]
    opened = opened or [open_in_memory(source, options.format)]
    notes = [note for one in opened for note in one.notes]
    columns = _all_columns(opened)
    parts = []
    for one in opened:
        pairs = pair_up(columns, one.columns)
        found = pair_up(options.required, one.columns)
        needed = [name for name in options.required if name not in found]
        if needed and len(opened) > 1:
            raise InputError(f"{one.name} has no column {needed[0]!r}, which the model needs.")
        absent = [name for name in columns if name not in pairs]
        if absent:
            if options.format > 2:
                _refuse_respelled(one, opened[0], absent)
            lacks = some(map(repr, absent), 8)
            notes.append(f"{one.name} lacks {lacks}; those cells count as missing.")
        names = {name: pairs.get(name) for name in columns}
        parts += [
            Part(piece, names, one.separator, options, one.text_bytes) for piece in one.pieces
        ]
    first = next((chunk for part in parts for chunk in part.read()), None)
    if first is None:
        raise InputError(f"{opened[0].name} has no rows of data.")
    detected = replace(
        options,
        separator=opened[0].separator,
        encoding=opened[0].encoding,
        quoted=opened[0].quoted,
        replaced=opened[0].replaced,
        decimal=first.style.decimal,
        hints=True,
    )
    locations = [file.location for file in files]
    return TableSource(columns, parts, locations, notes, detected)


def _refuse_respelled(one: OpenedFile, first: OpenedFile, absent: list[str]) -> None:
    """Refuse a column that one file spells differently: it would become two, each half empty."""
    known = set(pair_up(first.columns, one.columns).values())
    new = [name for name in one.columns if name not in known]
    for name in absent:
        # Columns such as x1 and x2, or sales_2023 and sales_2024, are different ones.
        rivals = [other for other in new if re.sub(r"\D", "", other) == re.sub(r"\D", "", name)]
        close = difflib.get_close_matches(name, rivals, n=1, cutoff=0.8)
        if close and name in first.columns:
            raise InputError(
                f"{one.name} has the column {close[0]!r} where {first.name} has {name!r}. Spell "
                "it one way in all files, or give each file both columns."
            )


def _open_file(file: File, options: ReadOptions) -> list[OpenedFile]:
    with file.open() as handle:
        size = handle.size()
    if not size:
        raise InputError(f"{file} is empty.")
    match format_of(file.location):
        case "parquet":
            return [open_parquet(file, options.format)]
        case "arrow":
            return [open_arrow(file, options.format)]
        case "xlsx":
            opened = open_spreadsheet(file, options)
        case "json":
            opened = [open_json_lines(file, options)]
        case _:
            opened = [open_delimited(file, options)]
    return [replace(one, text_bytes=size) for one in opened]


def _all_columns(opened: list[OpenedFile]) -> list[str]:
    first = opened[0]
    columns = list(first.columns)
    for one in opened[1:]:
        matched = set(pair_up(columns, one.columns).values())
        if 2 * len(matched) <= min(len(first.columns), len(one.columns)):
            raise InputError(
                f"{one.name} has other columns ({some(map(repr, one.columns), 8)}) than "
                f"{first.name} ({some(map(repr, first.columns), 8)}). "
                "Name the files of one table with a glob."
            )
        columns += [name for name in one.columns if name not in matched]
    check_width(len(columns), first.name)
    return columns
