"""CSV and its relatives.

Arrow parses each block of lines that is regular. Any other block goes through the csv module,
which allows for more and can say which row is at fault.
"""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.csv

from orchestrator.data.io import arrays
from orchestrator.data.io.cells import trim
from orchestrator.data.io.chunk import Chunk, Contents
from orchestrator.data.io.files import File
from orchestrator.data.io.grid import (
    data_and_empty_rows,
    data_rows,
    named_cells,
    skipped_empty_rows,
)
from orchestrator.data.io.header import Header, find_header, is_numeric, is_remark
from orchestrator.data.io.options import CHUNK_BYTES, MAX_ROW_BYTES, ReadOptions
from orchestrator.data.io.text import Text, count_lines, open_text, too_long
from orchestrator.errors import InputError

_HEAD_BYTES = 2**17
_HEAD_ROWS = 200
_SEPARATORS = ("\t", ";", ",", "|")
_SEPARATOR_NAMES = {"\\t": "\t", "tab": "\t", "space": " "}


def open_delimited(file: File, options: ReadOptions) -> Contents:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    with open_text(file, options) as text:
        head = text.read(_HEAD_BYTES)
        while count_lines(head) < 10 and len(head) < MAX_ROW_BYTES and (line := text.read()):
            head += line
    separator = _separator(head, options)
    header = find_header(_head_rows(head, separator), str(file), options)
    piece = DelimitedFile(file, options, separator, header)
    return Contents(str(file), header.names, [piece], header.notes, separator, text.detected)


def _split(lines: Iterable[str], separator: str, strict: bool = False) -> Iterator[list[str]]:
    if separator == " ":
        lines = (line.replace("\t", " ").strip(" \r\n") + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def _head_rows(head: str, separator: str) -> list[list[str]]:
    rows: list[list[str]] = []
    try:
        rows.extend(itertools.islice(_split(io.StringIO(head, newline=""), separator), _HEAD_ROWS))
    except csv.Error:
        return rows  # Reading the file will say what is wrong.
    return rows


def _separator(head: str, options: ReadOptions) -> str:
    given = options.separator and _SEPARATOR_NAMES.get(options.separator, options.separator)
    if given and (len(given) != 1 or given in '"\r\n'):
        raise InputError(f"data.separator: {given!r} should be one character, such as ';'.")
    if given and not options.hints:
        return given
    if announced := re.match(r'"?sep=(.)"?\s', head):
        return announced[1]
    name, *cells = head.splitlines()[:_HEAD_ROWS] or [""]
    if "," not in name and all(re.fullmatch(r"(-?[\d.]+(,\d+)?)?", cell) for cell in cells):
        return ";" if any("," in cell for cell in cells) else ","  # One column of numbers.
    candidates = [c for c in dict.fromkeys([*_SEPARATORS, given or ","]) if c in head and c != " "]
    scores = {candidate: _regularity(_head_rows(head, candidate)) for candidate in candidates}
    best = max(scores, key=scores.__getitem__, default=",")
    if scores.get(best, (0,))[0] < 0.5 and (given == " " or _is_aligned_by_spaces(head)):
        return " "
    return best if scores.get(best, (0,))[0] > 0 else ","


def _regularity(rows: list[list[str]]) -> tuple[float, float]:
    """The share of rows that have the usual number of cells, then of cells that look whole."""
    rows = [row for row in rows if any(row) and not (is_remark(row) and len(row) == 1)]
    widths = Counter(len(row) for row in rows if len(row) > 1)
    if not widths:
        return 0.0, 0.0
    cells = [cell for row in rows[-10:] for cell in row]
    broken = sum(bool(re.search(r'[\t;|"]|,\D|\D,|,.*,', cell)) for cell in cells)
    return max(widths.values()) / len(rows), -broken / len(cells)


def _has_blank_line(lines: str) -> bool:
    return lines[0] in "\r\n" or any(pair in lines for pair in ("\n\n", "\n\r", "\r\r"))


def _is_aligned_by_spaces(head: str) -> bool:
    rows = _head_rows(head, " ")
    cells = [cell for row in rows[-10:] for cell in row]
    stamps = sum(":" in cell for cell in cells)
    return _regularity(rows)[0] > 0.8 and 2 * (sum(map(is_numeric, cells)) - stamps) > len(cells)


@dataclass(frozen=True)
class DelimitedFile:
    """Never cut up: only reading from the start shows which line ends lie inside quotes."""

    file: File
    options: ReadOptions
    separator: str
    header: Header

    def read(self) -> Iterator[Chunk]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
        return (data_and_empty_rows if self.options.keep_empty else data_rows)(self._blocks())

    def _blocks(self) -> Iterator[Chunk]:
        with open_text(self.file, self.options) as text:
            block = io.StringIO(text.read(_HEAD_BYTES), newline="")
            above = _split(itertools.chain(block, iter(text.read, "")), self.separator)
            row = 1 + sum(1 for _ in itertools.islice(above, self.header.skip))
            lines = block.read() + text.read(CHUNK_BYTES)
            while lines:
                if (table := self._parse_regular(lines)) is not None:
                    chunk, count = Chunk.of(table, str(self.file), row), table.num_rows
                else:
                    chunk, count = self._parse_irregular(lines, text, row)
                yield chunk.noting(*text.notes)
                row += count
                lines = text.read(CHUNK_BYTES)

    def _parse_regular(self, lines: str) -> pa.Table | None:
        """None unless each line is one row, with the usual number of cells."""
        header, separator = self.header, self.separator
        if separator == " " or not separator.isascii() or header.places[-1] >= header.width:
            return None
        if ' "' in lines and re.search(f'(^|[{re.escape(separator)}\r\n]) +"', lines):
            return None
        if self.options.keep_empty and _has_blank_line(lines):
            return None  # Arrow gives it the same cells as a row of separators.
        # An empty line is added, which a quote that is still open at the end would swallow.
        content = (lines + ("\r\n" if lines[-1] in "\r\n" else "\n\n")).encode()
        names = [str(place) for place in range(header.width)]
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(content),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(content), column_names=names
                ),
                pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
            )
        except pa.ArrowInvalid:
            return None
        unnamed = (table.column(i) for i in set(range(header.width)) - set(header.places))
        if table.num_rows != count_lines(lines) + 1 or any(
            trim(arrays.whole(column)).null_count < len(column) for column in unnamed
        ):
            return None
        return table.slice(0, table.num_rows - 1).select(header.places).rename_columns(header.names)

    def _parse_irregular(self, lines: str, text: Text, first: int) -> tuple[Chunk, int]:
        """Also gives the number of rows that were used up."""
        numbers: list[int] = []
        notes: list[str] = []
        rows, number, blank = [], first - 1, False
        keep_empty = self.options.keep_empty
        for number, row in self._records(lines, text, first):
            where = f"{self.file}, row {number}"
            if not "".join(row).strip(" \t\0\x1a\u00a0"):
                if keep_empty and len(row) >= self.header.width:
                    rows.append([""] * len(self.header.names))
                    numbers.append(number)
                else:
                    blank = True
                continue
            if row[0].startswith("```"):
                continue
            apart = bool(numbers) and numbers[-1] < number - 1
            if len(row) > self.header.places[-1]:
                rows.append(named_cells(row, self.header, where))
                numbers.append(number)
                if keep_empty and blank:
                    notes = notes or [skipped_empty_rows(str(self.file))]
            elif len(row) == 1 and (is_remark(row) or (apart and not is_numeric(row[0]))):
                notes = notes or [f"{where} was taken for a remark and skipped."]
            else:
                raise InputError(
                    f"{where} has {len(row)} cell(s), but the header has "
                    f"{self.header.places[-1] + 1}: {self.separator.join(row)[:80]!r}. Complete or "
                    f"remove it, or set data.separator if {self.separator!r} is not the separator."
                )
        columns = [arrays.texts([row[i] for row in rows]) for i in range(len(self.header.names))]
        table = pa.Table.from_arrays(columns, self.header.names)
        chunk = Chunk(table, str(self.file), np.array(numbers, np.int64), notes=tuple(notes))
        return chunk, number - first + 1

    def _records(self, lines: str, text: Text, number: int) -> Iterator[tuple[int, list[str]]]:
        """The rows that start in `lines`. The last may go on in the rest of the text."""
        block = io.StringIO(lines, newline="")
        taken: list[str] = []

        def feed() -> Iterator[str]:
            size = 0
            for line in itertools.chain(block, iter(text.read, "")):
                size = len(line) + (size if taken else 0)
                if size > MAX_ROW_BYTES:
                    raise too_long(f"{self.file}, row {number}, which may lack a closing quote,")
                taken.append(line)
                yield line
            taken.append("")

        for row in _split(feed(), self.separator):
            if len(taken) > 1 and not self._is_well_quoted(taken):
                raise InputError(f"{self.file}, row {number} opens a quote and does not close it.")
            yield number, row
            if block.tell() == len(lines):
                return
            number += 1
            taken.clear()

    def _is_well_quoted(self, lines: list[str]) -> bool:
        """A stray quote would otherwise join the rows up to the next quote into one cell."""
        try:
            list(_split((re.sub(r'" +', '"', line) for line in lines), self.separator, strict=True))
        except csv.Error:
            return False
        return True
