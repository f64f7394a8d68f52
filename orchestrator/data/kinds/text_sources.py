"""Where texts come from: the columns of a table, or plain files."""

import itertools
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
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
_PASSAGE = 2000
"""Characters, after which a paragraph is cut at the next line end."""
_FILES_IN_A_PART = 2000
_LONGEST_NAME = 255
_NO_BREAK_SPACE = "\u00a0"
Unit = Literal["file", "paragraph", "line"]


class PlainTable(Table):
    """Its rows come from plain files."""


def plain_files(source: Any) -> list[File]:
    """Empty unless the source is text files alone."""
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
    """`unit` is what makes a row, and `name` the column of its text."""
    starts = range(0, len(files), _FILES_IN_A_PART)
    parts = [_PlainFiles(files[n : n + _FILES_IN_A_PART], options, unit, name) for n in starts]

    def content() -> Iterator[bytes]:
        yield from digests.of_files([file.location for file in files])
        yield repr([_label(file) for file in files if unit == "file"]).encode()

    return PlainTable(parts, content, columns=[name, *[LABEL] * (unit == "file")], options=options)


def as_rows(given: Any, features: Sequence[str]) -> Any:
    """Texts as Python holds them, as a frame. Anything else stays as it is."""
    import pandas as pd

    if (
        isinstance(given, str)
        and "://" not in given
        and max(map(len, given.split("/"))) > _LONGEST_NAME
    ):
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
    """`NA` is a text like any other, and is a gap only in a target."""
    table = open_rows(source, replace(options, missing=[]))
    gaps = partial(_Cleaned, names=[*pair_up(targets, table.columns).values()], options=options)
    kept = replace(table.options, missing=options.missing)
    return replace(table, parts=list(map(gaps, table.parts)), options=kept)


def prose_columns(chunk: Chunk, words: float) -> list[str]:
    """Those whose cells have so many words on average. Two Chinese signs count as one."""
    found = []
    for name in chunk.table.column_names:
        if arrays.is_text(column := chunk.table[name]):
            cells = column.drop_null().slice(0, 1000).to_pylist()
            spaced = sum(any(map(str.isalpha, word)) for cell in cells for word in cell.split())
            signs = sum(sign >= "\u2e80" and sign.isalpha() for cell in cells for sign in cell)
            found += [name] * (bool(cells) and spaced + signs / 2 >= words * len(cells))
    return found


@dataclass(frozen=True)
class _Cleaned:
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
            for place, name in enumerate(table.column_names if chunk.style.format > 2 else ()):
                if arrays.is_text(table[name]):
                    spaced = pc.replace_substring(table[name], _NO_BREAK_SPACE, " ")
                    table = table.set_column(place, name, spaced)
            style = replace(chunk.style, missing_numbers=listed_numbers(self.options.missing))
            yield replace(chunk, table=table, style=style, spelled_na=spelled_na)


@dataclass(frozen=True)
class _FileChunk(Chunk):
    origins: Sequence[str] = ()
    """By row number."""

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
                if (size := size + len(passage)) >= CHUNK_BYTES:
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
                yield from ((f"{file}, line {n}", line.strip()) for n, line in enumerate(lines, 1))
            held: list[str] = []
            for number, line in enumerate(itertools.chain(lines, [""]), 1):
                if held and (not line.strip() or sum(map(len, held)) >= _PASSAGE):
                    yield f"{file}, line {number - len(held)}", "\n".join(held)
                    held = []
                held += [line] * bool(line.strip())
            notes += text.notes

    def _chunk(self, rows: Sequence[tuple[str, str, str]], notes: list[str]) -> Chunk:
        texts, labels, origins = map(list, zip(*rows, strict=True))
        table = pa.table({self.name: texts, **({LABEL: labels} if self.unit == "file" else {})})
        numbers, first = np.arange(len(rows)), str(self.files[0])
        return _FileChunk(table, first, numbers, notes=tuple(notes[:3]), origins=origins)


def _tidied(line: str) -> str:
    """Without the differences that an editor does not show."""
    return unicodedata.normalize("NFC", line.rstrip(STRAY).replace(_NO_BREAK_SPACE, " "))


def _label(file: File) -> str:
    return Folder(file.location).parent.name
