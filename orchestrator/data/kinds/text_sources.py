"""Where texts come from: the columns of a table, or plain files."""

import itertools
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.io import Chunk, ReadOptions, arrays, digests
from orchestrator.data.io.cells import STRAY, clean, count_na, listed_numbers
from orchestrator.data.io.files import File, find_files, suffix
from orchestrator.data.io.names import pair_up
from orchestrator.data.io.options import CHUNK_BYTES
from orchestrator.data.io.text import open_text
from orchestrator.data.kinds.base import Part
from orchestrator.data.kinds.table_sources import Table, open_rows
from orchestrator.errors import InputError
from orchestrator.storage import Folder

TEXT, LABEL = "text", "label"
"""The columns that plain files have. The label is the name of a file's folder."""
_PLAIN = ("txt", "text", "md")
_MAX_PARAGRAPH = 2000
"""After so many characters, a paragraph is cut at the next line end."""
_FILES_IN_A_PART = 2000
_LONGEST_NAME = 255
_NO_BREAK_SPACE = "\u00a0"
Unit = Literal["file", "paragraph", "line"]


class PlainTable(Table):
    """A table whose rows come from plain files."""


def plain_files(source: Any) -> list[File]:
    """List the source's files if all are plain text, and else none."""
    if not isinstance(source, str):
        return []
    folder = Folder.at(source)
    names = [n for n in folder.files() if n.endswith(".md")] if folder.is_folder() else []
    try:
        files = find_files(source)
    except InputError:
        if not names:
            raise
        files = [File((folder / name).location) for name in names]
    return files if all(suffix(file.location) in _PLAIN for file in files) else []


def open_plain(files: Sequence[File], options: ReadOptions, unit: Unit, name: str = TEXT) -> Table:
    """Open plain files as a table. `unit` is what makes a row, and `name` its text's column."""
    starts = range(0, len(files), _FILES_IN_A_PART)
    parts = [_PlainFiles(files[n : n + _FILES_IN_A_PART], options, unit, name) for n in starts]

    def content() -> Iterator[bytes]:
        yield from digests.of_files([file.location for file in files])
        yield repr([_label(file) for file in files if unit == "file"]).encode()

    columns = [name, LABEL] if unit == "file" else [name]
    return PlainTable(parts, content, columns=columns, options=options)


def as_rows(given: Any, features: Sequence[str]) -> Any:
    """Convert texts in a list or a mapping to a frame. Return anything else as it is."""
    import pandas as pd

    is_path = isinstance(given, str) and "://" not in given
    if is_path and any(len(name) > _LONGEST_NAME for name in given.split("/")):
        raise InputError("A string is taken for the name of a file. Give a text in a list.")
    if isinstance(given, Mapping):
        cells = {k: [v] if isinstance(v, str) else list(v) for k, v in given.items()}
        if len(set(map(len, cells.values()))) > 1:
            raise InputError(f"The columns {', '.join(cells)} should have as many rows each.")
        return pd.DataFrame(cells)
    if not isinstance(given, list | tuple | np.ndarray | pd.Series):
        return given
    rows = list(given)
    if rows and all(isinstance(row, Mapping) for row in rows):
        return pd.DataFrame(rows)
    rows = [row if isinstance(row, list | tuple | np.ndarray) else [row] for row in rows]
    if any(len(row) != len(features) for row in rows):
        raise InputError(f"Each row should hold {len(features)} text(s): {', '.join(features)}.")
    texts = [[None if pd.isna(cell) else str(cell) for cell in row] for row in rows]
    return pd.DataFrame(texts, columns=list(features), dtype="string")


def open_columns(source: Any, options: ReadOptions, targets: Sequence[str]) -> Table:
    """Open a table of texts, in which `NA` is a text like any other, except in a target."""
    table = open_rows(source, replace(options, missing=[]))
    target_columns = list(pair_up(targets, table.columns).values())
    parts = [_CleanedPart(part, target_columns, options) for part in table.parts]
    return replace(table, parts=parts, options=replace(table.options, missing=options.missing))


def prose_columns(chunk: Chunk, words: float) -> list[str]:
    """Name the columns whose cells have at least so many words on average."""
    found = []
    for name in chunk.table.column_names:
        column = chunk.table[name]
        if not arrays.is_text(column):
            continue
        cells = column.drop_null().slice(0, 1000).to_pylist()
        if cells and sum(_count_words(cell) for cell in cells) >= words * len(cells):
            found.append(name)
    return found


def _count_words(text: str) -> float:
    """Count the words that have a letter. Two Chinese signs count as one more word."""
    spaced = sum(any(map(str.isalpha, word)) for word in text.split())
    signs = sum(sign >= "\u2e80" and sign.isalpha() for sign in text)
    return spaced + signs / 2


@dataclass(frozen=True)
class _CleanedPart:
    """A part in whose target columns, `names`, the words for a missing value become gaps."""

    part: Part
    names: Sequence[str]
    options: ReadOptions

    def read(self) -> Iterator[Chunk]:
        for chunk in self.part.read():
            table = chunk.table
            spelled_na = {name: count_na(arrays.whole(table[name])) for name in self.names}
            for name in self.names:
                column = clean(arrays.whole(table[name]), self.options.missing)
                table = table.set_column(table.column_names.index(name), name, column)
            if chunk.style.format > 2:
                table = _with_plain_spaces(table)
            style = replace(chunk.style, missing_numbers=listed_numbers(self.options.missing))
            yield replace(chunk, table=table, style=style, spelled_na=spelled_na)


@dataclass(frozen=True)
class _FileChunk(Chunk):
    origins: Sequence[str] = ()
    """Where each row came from, by its number."""

    def where(self, index: int) -> str:
        return self.origins[int(self.rows[index])]


@dataclass(frozen=True)
class _PlainFiles:
    files: Sequence[File]
    options: ReadOptions
    unit: Unit
    name: str

    def read(self) -> Iterator[Chunk]:
        rows: list[tuple[str, str, str]] = []
        notes: list[str] = []
        size = 0
        for file in self.files:
            for where, passage in self._passages(file, notes):
                rows.append((passage, _label(file), where))
                size += len(passage)
                if size >= CHUNK_BYTES:
                    yield self._chunk(rows, notes)
                    rows, size = [], 0
        if rows:
            yield self._chunk(rows, notes)

    def _passages(self, file: File, notes: list[str]) -> Iterator[tuple[str, str]]:
        with open_text(file, self.options) as text:
            lines = (line.rstrip("\r\n") for line in iter(text.read, ""))
            if self.options.format > 2:
                lines = (_tidied(line) for line in lines)
            if self.unit == "file":
                yield str(file), "\n".join(lines).strip()
            elif self.unit == "line":
                for number, line in enumerate(lines, 1):
                    yield f"{file}, line {number}", line.strip()
            else:
                for number, paragraph in _paragraphs(lines):
                    yield f"{file}, line {number}", paragraph
            notes += text.notes

    def _chunk(self, rows: Sequence[tuple[str, str, str]], notes: list[str]) -> Chunk:
        texts, labels, origins = map(list, zip(*rows, strict=True))
        columns = {self.name: texts}
        if self.unit == "file":
            columns[LABEL] = labels
        file, numbers = str(self.files[0]), np.arange(len(rows))
        return _FileChunk(pa.table(columns), file, numbers, notes=tuple(notes[:3]), origins=origins)


def _with_plain_spaces(table: pa.Table) -> pa.Table:
    for index, name in enumerate(table.column_names):
        if arrays.is_text(table[name]):
            spaced = pc.replace_substring(table[name], _NO_BREAK_SPACE, " ")
            table = table.set_column(index, name, spaced)
    return table


def _paragraphs(lines: Iterator[str]) -> Iterator[tuple[int, str]]:
    """Yield each paragraph with the number of its first line."""
    paragraph: list[str] = []
    for number, line in enumerate(itertools.chain(lines, [""]), 1):
        is_blank = not line.strip()
        if paragraph and (is_blank or sum(map(len, paragraph)) >= _MAX_PARAGRAPH):
            yield number - len(paragraph), "\n".join(paragraph)
            paragraph = []
        if not is_blank:
            paragraph.append(line)


def _tidied(line: str) -> str:
    """Remove the differences that an editor does not show."""
    return unicodedata.normalize("NFC", line.rstrip(STRAY).replace(_NO_BREAK_SPACE, " "))


def _label(file: File) -> str:
    return Folder(file.location).parent.name
