"""CSV and its relatives: finding the separator, and fitting the rows to the header."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial

import numpy as np

from orchestrator.data.io import arrays, grid
from orchestrator.data.io.cells import STRAY
from orchestrator.data.io.chunk import Chunk, OpenedFile
from orchestrator.data.io.dialect import Dialect, Ragged
from orchestrator.data.io.files import File
from orchestrator.data.io.header import HEAD_ROWS, Header, find_header, is_numeric, is_remark
from orchestrator.data.io.options import CHUNK_BYTES, MAX_ROW_BYTES, ReadOptions
from orchestrator.data.io.text import count_lines, open_text
from orchestrator.errors import InputError

_HEAD_BYTES = 2**17
_SEPARATORS = ("\t", ";", ",", "|")
_SEPARATOR_NAMES = {"\\t": "\t", "tab": "\t", "space": " "}
_NUMBER = re.compile(r"[-+]?[\d.]+([eE][-+]?\d+)?|\?|NA")
_JSON_START = re.compile(r'(?:\s|(?:```|#|//).*)*+\[?\s*\{\s*"[^"]*"\s*:')


def open_delimited(file: File, options: ReadOptions) -> OpenedFile:
    with open_text(file, options) as text:
        head = text.read(_HEAD_BYTES)
        while count_lines(head) < 10 and len(head) < MAX_ROW_BYTES and (line := text.read()):
            head += line
    if _JSON_START.match(head):
        raise InputError(f"{file} holds JSON, not delimited text. Give it the suffix .jsonl.")
    dialect = Dialect(_separator(head, options))
    header = find_header(dialect.head(head, HEAD_ROWS), str(file), options)
    # One piece: only reading from the start shows which line ends lie inside quotes.
    piece = partial(_read, file, options, dialect, header)
    encoding = text.encoding or "utf-8"
    return OpenedFile(str(file), header.names, [piece], header.notes, dialect.separator, encoding)


def _separator(head: str, options: ReadOptions) -> str:
    given = options.separator and _SEPARATOR_NAMES.get(options.separator, options.separator)
    if given and (len(given) != 1 or given in '"\r\n'):
        raise InputError(f"data.separator: {given!r} should be one character, such as ';'.")
    if given and not options.hints:
        return given
    if announced := re.match(r'"?sep=(.)"?\s', head):
        return announced[1]
    name, *cells = head.splitlines()[:HEAD_ROWS] or [""]
    if "," not in name and all(re.fullmatch(r"(-?[\d.]+(,\d+)?)?", cell) for cell in cells):
        return ";" if any("," in cell for cell in cells) else ","  # One column of numbers.
    candidates = [c for c in dict.fromkeys([*_SEPARATORS, given or ","]) if c in head and c != " "]
    scores = {c: _regularity(Dialect(c).head(head, HEAD_ROWS)) for c in candidates}
    best = max(scores, key=scores.__getitem__, default=",")
    if scores.get(best, (0,))[0] < 0.5 and (given == " " or _is_aligned_by_spaces(head)):
        return " "
    if best == "\t" != given and options.format > 1 and _has_numbers_between_tabs(head, options):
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


def _is_aligned_by_spaces(head: str) -> bool:
    rows = Dialect(" ").head(head, HEAD_ROWS)
    cells = [cell for row in rows[-10:] if any(row) for cell in row]
    stamps = sum(":" in cell for cell in cells)
    return _regularity(rows)[0] > 0.8 and 2 * (sum(map(is_numeric, cells)) - stamps) > len(cells)


def _has_numbers_between_tabs(head: str, options: ReadOptions) -> bool:
    """Whether spaces part the numbers of every row, and a tab stands only here and there."""
    by_tabs, by_spaces = (Dialect(gap).head(head, HEAD_ROWS)[:-1] for gap in "\t ")
    if not by_tabs or len(options.columns or ()) == len(by_tabs[-1]):
        return False
    runs = any(len(c.split()) > 1 and all(map(_NUMBER.fullmatch, c.split())) for c in by_tabs[-1])
    return runs and _regularity(by_spaces)[0] == 1 and _is_aligned_by_spaces(head)


def _read(file: File, options: ReadOptions, dialect: Dialect, header: Header) -> Iterator[Chunk]:
    rows = grid.data_and_empty_rows if options.keep_empty else grid.data_rows
    return rows(_blocks(file, options, dialect, header))


def _blocks(file: File, options: ReadOptions, dialect: Dialect, header: Header) -> Iterator[Chunk]:
    width = max(header.width, header.places[-1] + 1)
    unnamed = sorted(set(range(width)) - set(header.places))
    with open_text(file, options) as text:
        lines, first = text.read(_HEAD_BYTES) + text.read(CHUNK_BYTES), 1
        while lines := dialect.whole_rows(lines, text, first):
            table, ragged = dialect.parse(lines, width, first)
            end = first + len(table) + len(ragged)
            numbers = np.delete(np.arange(first, end), [number - first for number in ragged])
            if (stray := grid.has_values(table.select(unnamed))).any():
                rows = arrays.rows(table.filter(arrays.to_arrow(stray)))
                ragged.update(zip(numbers[stray].tolist(), rows, strict=True))
            if options.keep_empty:
                ragged |= {number: [] for number in dialect.blank_rows(lines, first)}
            table = table.select(header.places).rename_columns(header.names)
            chunk = Chunk(table, str(file), numbers, notes=tuple(text.notes))
            chunk = chunk.filter((numbers > header.skip) & ~np.isin(numbers, list(ragged)))
            if ragged := {number: row for number, row in ragged.items() if number > header.skip}:
                chunk = _with_ragged(chunk, ragged, header, dialect.separator, options.keep_empty)
            yield chunk
            lines, first = text.read(CHUNK_BYTES), end


def _with_ragged(
    chunk: Chunk, ragged: Ragged, header: Header, separator: str, keep_empty: bool
) -> Chunk:
    """Such a row has spare separators, or is blank, or is a remark. Anything else is an error."""
    filled = set(chunk.rows[grid.has_values(chunk.table)].tolist())
    filled |= {n for n, row in ragged.items() if len(row) > header.places[-1] and any(row)}
    top, bottom = min(filled, default=np.inf), max(filled, default=0)
    kept, blank, remarks = {}, [], []
    for number, row in sorted(ragged.items()):
        where = f"{chunk.file}, row {number}"
        stands_apart = number > top and number - 1 not in filled
        if len(row) > header.places[-1]:
            kept[number] = grid.named_cells(row, header, where)
        elif not "".join(row).strip(STRAY):
            if keep_empty and number < bottom:
                blank.append(number)
        elif len(row) == 1 and (is_remark(row) or (stands_apart and not is_numeric(row[0]))):
            remarks.append(number)
        else:
            raise InputError(
                f"{where} has {len(row)} cell(s), but the header has {header.places[-1] + 1}: "
                f"{separator.join(row)[:80]!r}. Complete or remove it, or set data.separator if "
                f"{separator!r} is not the separator."
            )
    columns = [arrays.texts([row[i] for row in kept.values()]) for i in range(len(header.names))]
    chunk = grid.noting_empty_rows(chunk.with_rows(list(kept), columns), blank)
    return grid.noting_remarks(chunk, remarks)
