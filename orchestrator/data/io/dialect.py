"""Lines of a CSV file as cells, by Arrow's parser."""

import re
from collections import defaultdict
from typing import Any

import pyarrow as pa
import pyarrow.csv

from orchestrator.data.io import arrays
from orchestrator.data.io.options import MAX_COLUMNS, MAX_ROW_BYTES
from orchestrator.data.io.text import Text, too_long
from orchestrator.errors import InputError

Ragged = dict[int, list[str]]
"""Rows with an unusual number of cells, by their number."""
_NOTHING = r"\A(?!)()"
_EMPTY_LINE = r"^[\r\n]|\n[\r\n]|\r\r"


class Dialect:
    """Parses lines that have one separator.

    Arrow accepts a stray quote and keeps spaces before a quoted cell, so both are handled here.
    """

    def __init__(self, separator: str, quoted: bool = True) -> None:
        self.separator, self.quoted = separator, quoted
        self._delimiter = separator if separator.isascii() else "\x1f"
        self._gap = r" \t" if separator == " " else re.escape(separator)
        cell = rf'(?<![^{self._gap}\r\n]) *("(?:[^"]+|"")*+"?)'
        self._quoted = re.compile(cell if quoted else _NOTHING)
        self._row = rf"(?:(?:{self._quoted.pattern}|[^\r\n])*+(?:\r\n?|\n|\Z))"
        self._regular_lines = ""

    def head(self, lines: str, most: int) -> list[list[str]]:
        """Return the first rows of a sample of text, which may end within a row."""
        lines = next(re.finditer(f"{self._row}{{,{most}}}", lines))[0]
        if self._ends_in_quote(lines):
            lines += '"'
        table, ragged = self.parse(lines, width=1)
        rows_of_one_cell = iter(arrays.rows(table))
        rows = []
        for number in range(len(table) + len(ragged)):
            row = ragged.get(number) or next(rows_of_one_cell)
            rows.append([cell.lstrip(" ") for cell in row])
        return rows

    def whole_rows(self, lines: str, text: Text) -> str:
        """Return `lines`, with as much more of the text as their last row needs."""
        if self._is_regular(lines):
            return lines
        more = []
        size = 0
        is_open = self._ends_in_quote(lines)
        while is_open and size <= MAX_ROW_BYTES and (line := text.read()):
            more.append(line)
            size += len(line)
            is_open = self._ends_in_quote('"' + line)
        return lines + "".join(more)

    def check_quotes(self, lines: str, file: str, first: int) -> None:
        """Refuse a quote that is not closed. `lines` are whole rows, numbered from `first`."""
        if self._is_regular(lines):
            return
        # A stray quote would join the rows up to the next quote into one cell.
        ending = re.compile(rf" *(?![^{self._gap}\r\n])")
        for found in self._quoted.finditer(lines):
            cell = found[1]
            spans_lines = "\n" in cell or "\r" in cell
            is_unclosed = cell.count('"') % 2 == 1
            ends_midway = spans_lines and not ending.match(lines, found.end())
            is_too_long = len(cell) > MAX_ROW_BYTES
            if is_unclosed or ends_midway or is_too_long:
                above = self._quoted.sub("x", lines[: found.end()]).encode().splitlines()
                where = f"{file}, row {first + len(above) - 1}"
                if is_too_long:
                    raise too_long(f"{where}, which may lack a closing quote,")
                raise InputError(
                    f"{where} opens a quote and does not close it. If the quotes in this file are "
                    "part of its texts, set data.quoted to false."
                )

    def blank_rows(self, lines: str, first: int) -> list[int]:
        """Return the numbers of the blank lines, which Arrow parses like rows of separators."""
        keeps_spaces = self.separator != " " and self.separator.isascii()
        if keeps_spaces and not arrays.matches(arrays.texts([lines]), _EMPTY_LINE)[0]:
            return []
        lines = self._unpadded(self._quoted.sub("x", lines) if '"' in lines else lines)
        return [number for number, row in enumerate(lines.encode().splitlines(), first) if not row]

    def parse(self, lines: str, width: int, first: int = 0) -> tuple[pa.Table, Ragged]:
        """Return a table of the rows that have `width` cells, and the other rows apart."""
        table, invalid = self._read(self._unpadded(lines), width)
        by_width = defaultdict(list)
        for row in invalid:
            by_width[row.actual_columns].append(row)
        ragged: Ragged = {}
        for cells, rows in by_width.items():
            if cells > 2 * MAX_COLUMNS:  # It is refused for its width, whatever it holds.
                found = [[""] * (cells - 1) + [row.text] for row in rows]
            else:
                found = arrays.rows(self._read("\n".join(row.text for row in rows), cells)[0])
            for row, row_cells in zip(rows, found, strict=True):
                # Arrow counts from 1, and `_read` has put a blank line first.
                ragged[first + row.number - 2] = row_cells
        return table, ragged

    def _is_regular(self, lines: str) -> bool:
        """Whether each cell is quoted whole, or has no quote."""
        if not self.quoted or '"' not in lines:
            return True
        if lines is not self._regular_lines:
            cell = rf'(?:(?:"[^"]*")+|[^"{self._gap}\r\n]*)'
            rows = rf"^(?:{cell}[{self._gap}\r\n])*{cell}$"
            if not arrays.matches(arrays.texts([lines]), rows)[0]:
                return False
            self._regular_lines = lines
        return True

    def _ends_in_quote(self, lines: str) -> bool:
        cells = self._quoted.findall(lines)
        return bool(cells) and cells[-1].count('"') % 2 == 1

    def _unpadded(self, lines: str) -> str:
        """Remove spaces before quoted cells, and put Arrow's delimiter between the cells."""
        if self.separator != " " and self.separator.isascii():
            is_padded = '"' in lines and ' "' in lines  # One character is far quicker to find.
            return "".join(self._quoted.split(lines)) if is_padded else lines
        parts = self._quoted.split(lines) if '"' in lines else [lines]
        gap = re.compile(r"[ \t]+" if self.separator == " " else self._gap)
        parts[::2] = [gap.sub(self._delimiter, part) for part in parts[::2]]
        return re.sub(r" (?:(?<![^\r\n] )|(?![^\r\n]))", "", "".join(parts))  # At a line's ends.

    def _read(self, lines: str, width: int) -> tuple[pa.Table, list[Any]]:
        invalid = []

        def set_aside(row: Any) -> str:
            invalid.append(row)
            return "skip"

        # After a first, blank line Arrow neither finds the text empty nor drops a byte-order mark.
        last_line_end = "\n" if lines and not lines.endswith("\n") else ""
        content = f"\n{lines}{last_line_end}".encode()
        names = [str(place) for place in range(width)]
        table = pyarrow.csv.read_csv(
            pa.BufferReader(content),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(content), column_names=names),
            pyarrow.csv.ParseOptions(
                delimiter=self._delimiter,
                quote_char='"' if self.quoted else False,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
        return table.slice(1), invalid
