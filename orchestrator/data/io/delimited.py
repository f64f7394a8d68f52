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
from orchestrator.data.io.files import File, suffix
from orchestrator.data.io.header import HEAD_ROWS, Header, find_header, is_remark
from orchestrator.data.io.options import CHUNK_BYTES, MAX_ROW_BYTES, ReadOptions
from orchestrator.data.io.quoting import quote_signs
from orchestrator.data.io.samples import ColumnSample, is_numeric
from orchestrator.data.io.spills import RowFitter
from orchestrator.data.io.text import count_lines, open_text
from orchestrator.errors import InputError

_HEAD_BYTES = 2**17
_SEPARATORS = ("\t", ";", ",", "|")
_SEPARATOR_NAMES = {"\\t": "\t", "tab": "\t", "space": " "}
_ALWAYS_QUOTED = ",; "
"""Texts are full of these separators, so a file that has one must quote its cells."""
_NUMBER = re.compile(r"[-+]?[\d.]+([eE][-+]?\d+)?|\?|NA")
_ENDS_BLANK = re.compile(r"(\A|\n|\r(?!\n))(\r\n?|\n)\Z")
_JSON_START = re.compile(r'(?:\s|(?:```|#|//).*)*+\[?\s*\{\s*"[^"]*"\s*:')


def open_delimited(file: File, options: ReadOptions) -> OpenedFile:
    with open_text(file, options) as text:
        head = text.read(_HEAD_BYTES)
        while count_lines(head) < 10 and len(head) < MAX_ROW_BYTES and (line := text.read()):
            head += line
    if _JSON_START.match(head):
        raise InputError(f"{file} holds JSON, not delimited text. Give it the suffix .jsonl.")
    separator = _separator(head, options)
    if options.format > 2 or options.keep_empty:
        separator = _for_one_column(head, separator, file, options) or separator
    quoting = _Quoting(separator, options)
    header = find_header(quoting.dialect(head).head(head, HEAD_ROWS), str(file), options)
    # One piece: only reading from the start shows which line ends lie inside quotes.
    piece = partial(_read, file, options, separator, header)
    return OpenedFile(
        str(file),
        header.names,
        [piece],
        header.notes,
        separator,
        text.encoding,
        quoting.quoted,
        header.replaced,
    )


class _Quoting:
    """What the blocks of one file have shown so far of what its quotes mean."""

    def __init__(self, separator: str, options: ReadOptions) -> None:
        self.separator = separator
        self.joined_line: int | None = None
        """In the last block, where quotes join lines that may as well be rows of a CSV file."""
        self.quoted = options.quoted if options.separator in (separator, None) else None
        if options.quoted is not None and not options.hints:
            self.quoted, self._is_settled = options.quoted, True
        else:
            # A stored job keeps its rows. New rows for its model are read like any others.
            self._is_settled = separator == " " or (options.format < 3 and not options.keep_empty)

    def dialect(self, lines: str, width: int | None = None) -> Dialect:
        """For the next block."""
        self.joined_line = None
        if not self._is_settled:
            signs = quote_signs(lines, self.separator, width)
            if signs.quoted:
                self.quoted, self._is_settled = True, True
            elif signs.quoted is False and self.separator not in _ALWAYS_QUOTED:
                self.quoted = False
            elif self.quoted is None:
                self.joined_line = signs.first_join
        return Dialect(self.separator, self.quoted is not False)


def _for_one_column(head: str, seeming: str, file: File, options: ReadOptions) -> str | None:
    """A separator that parts no row, where the `seeming` one is only a sign within texts."""
    if (options.separator and not options.hints) or head.startswith(("sep=", '"sep=')):
        return None

    def rows_by(separator: str) -> list[list[str]]:
        rows = _Quoting(separator, options).dialect(head).head(head, HEAD_ROWS)
        return [row for row in rows if any(row)]

    rows = rows_by(seeming)
    is_tsv = suffix(file.location) in ("tsv", "tab")
    if not rows or (len(rows[0]) > 1 and not is_tsv) or (seeming == "\t" and is_tsv):
        return None
    # Below a title the rows are regular. The title of a TSV without any tab is its header.
    has_name = is_tsv and len(rows[0]) == len(rows[0][0].split()) == 1
    if _regularity(rows)[0] >= (0.8 if is_tsv else 0.6) and not has_name:
        return None
    for separator in "\t" if is_tsv else ",;\t":
        single = rows_by(separator)
        if all(len(row) == 1 for row in single):
            return separator if is_tsv or ColumnSample.of(single[1:], 0).prose else None
    return None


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
    dialects = [_Quoting(candidate, options).dialect(head) for candidate in candidates]
    scores = {d.separator: _regularity(d.head(head, HEAD_ROWS)) for d in dialects}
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


def _read(file: File, options: ReadOptions, separator: str, header: Header) -> Iterator[Chunk]:
    blocks = _blocks(file, options, separator, header)
    if options.keep_empty:
        return grid.data_and_empty_rows(blocks, keep_last=not options.empty_is_gap)
    return grid.data_rows(blocks)


def _blocks(file: File, options: ReadOptions, separator: str, header: Header) -> Iterator[Chunk]:
    width = max(header.width, header.places[-1] + 1)
    unnamed = sorted(set(range(width)) - set(header.places))
    with open_text(file, options) as text:
        lines, first = text.read(_HEAD_BYTES) + text.read(CHUNK_BYTES), 1
        quoting, cautious = _Quoting(separator, options), Dialect(separator)
        keeps_blank = options.keep_empty and width == 1
        while lines:
            # Only at the end of the file are blank lines no rows, so no other block ends in one.
            while keeps_blank and _ENDS_BLANK.search(lines[-3:]) and (line := text.read()):
                lines += line
            lines = cautious.whole_rows(lines, text)
            dialect = quoting.dialect(lines, width)
            if dialect.quoted:
                cautious.check_quotes(lines, str(file), first)
            if quoting.joined_line is not None:
                raise InputError(
                    f"{file}, row {first + quoting.joined_line} opens a quote that joins several "
                    "lines, each of which looks like a row. Set data.quoted to false if they are "
                    "rows, and to true if they are one cell."
                )
            table, ragged = dialect.parse(lines, width, first)
            end = first + len(table) + len(ragged)
            numbers = np.delete(np.arange(first, end), [number - first for number in ragged])
            if (stray := grid.has_values(table.select(unnamed))).any():
                rows = arrays.rows(table.filter(arrays.to_arrow(stray)))
                ragged.update(zip(numbers[stray].tolist(), rows, strict=True))
            if options.keep_empty:
                blank = dialect.blank_rows(lines, first)
                if keeps_blank:
                    last = max(set(range(first, end)) - set(blank), default=0)
                    blank = [number for number in blank if number > last]
                ragged |= {number: [] for number in blank}
            table = table.select(header.places).rename_columns(header.names)
            chunk = Chunk(table, str(file), numbers, notes=tuple(text.notes))
            chunk = chunk.filter((numbers > header.skip) & ~np.isin(numbers, list(ragged)))
            if ragged := {number: row for number, row in ragged.items() if number > header.skip}:
                chunk = _with_ragged(chunk, ragged, header, separator, options.keep_empty)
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
    fitter = RowFitter(header, chunk.file, separator)
    for number, row in sorted(ragged.items()):
        where = f"{chunk.file}, row {number}"
        stands_apart = number > top and number - 1 not in filled
        if len(row) > header.places[-1]:
            kept[number] = fitter.named_cells(row, number)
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
    return grid.noting_remarks(fitter.noting(chunk), remarks)
