"""CSV and its relatives: finding the separator, and fitting the rows to the header."""

import re
from collections import Counter
from collections.abc import Iterator
from functools import partial

import numpy as np

from orchestrator.data.io import arrays, odd_rows
from orchestrator.data.io.cells import STRAY
from orchestrator.data.io.chunk import Chunk, OpenedFile
from orchestrator.data.io.dialect import Dialect, Ragged
from orchestrator.data.io.files import File, suffix
from orchestrator.data.io.header import HEAD_ROWS, Header, find_header
from orchestrator.data.io.odd_rows import RowFitter
from orchestrator.data.io.options import CHUNK_BYTES, MAX_ROW_BYTES, ReadOptions
from orchestrator.data.io.quoting import QuoteDetector
from orchestrator.data.io.samples import ColumnSample, is_numeric, is_remark, without_remarks
from orchestrator.data.io.text import count_lines, open_text
from orchestrator.errors import DataSettingError, InputError

_HEAD_BYTES = 2**17
_SEPARATORS = ("\t", ";", ",", "|")
_SEPARATOR_NAMES = {"\\t": "\t", "tab": "\t", "space": " "}
_NUMBER = re.compile(r"[-+]?[\d.]+([eE][-+]?\d+)?|\?|NA")
_LONE_NUMBER = re.compile(r"(-?[\d.]+(,\d+)?)?")
_BROKEN_CELL = re.compile(r'[\t;|"]|,\D|\D,|,.*,')
"""Matches a cell that seems to hold the real separator."""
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
        separator = _separator_of_one_column(head, separator, file, options) or separator
    quotes = QuoteDetector(separator, options)
    header = find_header(quotes.dialect(head).head(head, HEAD_ROWS), str(file), options)
    # There is one piece, since only reading from the start shows which line ends lie in quotes.
    piece = partial(_read, file, options, separator, header)
    return OpenedFile(
        name=str(file),
        columns=header.names,
        pieces=[piece],
        notes=header.notes,
        separator=separator,
        encoding=text.encoding,
        quoted=quotes.quoted,
        replaced=header.replaced,
    )


def _separator(head: str, options: ReadOptions) -> str:
    """Return the separator that is set or announced, or else the one that gives regular rows."""
    given = options.separator and _SEPARATOR_NAMES.get(options.separator, options.separator)
    if given and (len(given) != 1 or given in '"\r\n'):
        raise DataSettingError(f"data.separator: {given!r} should be one character, such as ';'.")
    if given and not options.hints:
        return given
    announced = re.match(r'"?sep=(.)"?\s', head)
    if announced:
        return announced[1]

    name, *cells = head.splitlines()[:HEAD_ROWS] or [""]
    is_one_column_of_numbers = "," not in name and all(map(_LONE_NUMBER.fullmatch, cells))
    if is_one_column_of_numbers:
        has_decimal_commas = any("," in cell for cell in cells)
        return ";" if has_decimal_commas else ","

    scores = {}
    for candidate in dict.fromkeys([*_SEPARATORS, given or ","]):
        if candidate in head and candidate != " ":
            scores[candidate] = _regularity(_rows_by(candidate, head, options))
    best = max(scores, key=scores.__getitem__, default=",")
    regular_share, _ = scores.get(best, (0.0, 0.0))
    if regular_share < 0.5 and (given == " " or _is_aligned_by_spaces(head)):
        return " "
    guessed_tab = best == "\t" and given != "\t"
    if guessed_tab and options.format > 1 and _has_numbers_between_tabs(head, options):
        return " "
    return best if regular_share > 0 else ","


def _separator_of_one_column(
    head: str, guessed: str, file: File, options: ReadOptions
) -> str | None:
    """Return a separator that splits no row, if the `guessed` one only occurs within texts."""
    if (options.separator and not options.hints) or head.startswith(("sep=", '"sep=')):
        return None
    rows = [row for row in _rows_by(guessed, head, options) if any(row)]
    if not rows:
        return None
    regular_share, _ = _regularity(rows)
    # A first row of one cell above regular rows is a title, and the guess is right.
    if suffix(file.location) in ("tsv", "tab"):
        starts_with_a_name = len(rows[0]) == 1 and len(rows[0][0].split()) == 1
        if guessed == "\t" or (regular_share >= 0.8 and not starts_with_a_name):
            return None
        return "\t" if _as_one_column("\t", head, options) is not None else None
    if len(rows[0]) > 1 or regular_share >= 0.6:
        return None
    for separator in ",;\t":
        column = _as_one_column(separator, head, options)
        if column is not None:
            return separator if ColumnSample.of(column[1:], 0).prose else None
    return None


def _as_one_column(separator: str, head: str, options: ReadOptions) -> list[list[str]] | None:
    rows = [row for row in _rows_by(separator, head, options) if any(row)]
    return rows if all(len(row) == 1 for row in rows) else None


def _rows_by(separator: str, head: str, options: ReadOptions) -> list[list[str]]:
    return QuoteDetector(separator, options).dialect(head).head(head, HEAD_ROWS)


def _regularity(all_rows: list[list[str]]) -> tuple[float, float]:
    """Score rows by the share that has the usual width, then by how few cells look broken."""
    rows = without_remarks(all_rows)
    widths = Counter(len(row) for row in rows if len(row) > 1)
    if not widths:
        return 0.0, 0.0
    cells = [cell for row in rows[-10:] for cell in row]
    broken = sum(bool(_BROKEN_CELL.search(cell)) for cell in cells)
    return max(widths.values()) / len(rows), -broken / len(cells)


def _is_aligned_by_spaces(head: str) -> bool:
    """Tell whether spaces split the lines into regular rows that are mostly numbers."""
    rows = Dialect(" ").head(head, HEAD_ROWS)
    regular_share, _ = _regularity(rows)
    cells = [cell for row in rows[-10:] if any(row) for cell in row]
    times_of_day = sum(":" in cell for cell in cells)
    numbers = sum(map(is_numeric, cells)) - times_of_day
    return regular_share > 0.8 and 2 * numbers > len(cells)


def _has_numbers_between_tabs(head: str, options: ReadOptions) -> bool:
    """Tell whether spaces split the numbers of every row, and tabs occur only here and there."""
    by_tabs = Dialect("\t").head(head, HEAD_ROWS)[:-1]
    if not by_tabs or len(options.columns or ()) == len(by_tabs[-1]):
        return False
    if not any(map(_holds_several_numbers, by_tabs[-1])):
        return False
    regular_share, _ = _regularity(Dialect(" ").head(head, HEAD_ROWS)[:-1])
    return regular_share == 1 and _is_aligned_by_spaces(head)


def _holds_several_numbers(cell: str) -> bool:
    words = cell.split()
    return len(words) > 1 and all(map(_NUMBER.fullmatch, words))


def _read(file: File, options: ReadOptions, separator: str, header: Header) -> Iterator[Chunk]:
    blocks = _blocks(file, options, separator, header)
    if options.keep_empty:
        return odd_rows.data_and_empty_rows(blocks, keep_last=not options.empty_is_gap)
    return odd_rows.data_rows(blocks)


def _blocks(file: File, options: ReadOptions, separator: str, header: Header) -> Iterator[Chunk]:
    """Read the file in blocks of whole rows, and parse each."""
    width = max(header.width, header.places[-1] + 1)
    keeps_blank_lines = options.keep_empty and width == 1
    quotes = QuoteDetector(separator, options)
    if_quoted = Dialect(separator, quoted=True)
    with open_text(file, options) as text:
        lines = text.read(_HEAD_BYTES) + text.read(CHUNK_BYTES)
        first = 1
        while lines:
            # Only at the end of the file are blank lines no rows, so no other block ends in one.
            while keeps_blank_lines and _ENDS_BLANK.search(lines[-3:]) and (line := text.read()):
                lines += line
            lines = if_quoted.whole_rows(lines, text)
            dialect = quotes.dialect(lines, width)
            if dialect.quoted:
                if_quoted.check_quotes(lines, str(file), first)
            if quotes.joined_line is not None:
                raise InputError(
                    f"{file}, row {first + quotes.joined_line} opens a quote that joins several "
                    "lines, each of which looks like a row. Set data.quoted to false if they are "
                    "rows, and to true if they are one cell."
                )

            table, ragged = dialect.parse(lines, width, first)
            end = first + len(table) + len(ragged)
            numbers = np.delete(np.arange(first, end), [number - first for number in ragged])
            chunk = Chunk(table, str(file), numbers, notes=tuple(text.notes))
            ragged |= _rows_with_unnamed_cells(chunk, header)
            if options.keep_empty:
                blank = dialect.blank_rows(lines, first)
                if keeps_blank_lines:
                    last_filled = max(set(range(first, end)) - set(blank), default=0)
                    blank = [number for number in blank if number > last_filled]
                ragged |= {number: [] for number in blank}
            yield _fitted_to_header(chunk, ragged, header, separator, options.keep_empty)

            lines = text.read(CHUNK_BYTES)
            first = end


def _rows_with_unnamed_cells(chunk: Chunk, header: Header) -> Ragged:
    """Return the rows that have a value in a column without a name."""
    unnamed = sorted(set(range(chunk.table.num_columns)) - set(header.places))
    has_unnamed = odd_rows.has_values(chunk.table.select(unnamed))
    if not has_unnamed.any():
        return {}
    found = chunk.filter(has_unnamed)
    return dict(zip(found.rows.tolist(), arrays.rows(found.table), strict=True))


def _fitted_to_header(
    parsed: Chunk, ragged: Ragged, header: Header, separator: str, keep_empty: bool
) -> Chunk:
    """Keep the named columns of the rows below the header, and add the ragged rows that fit."""
    table = parsed.table.select(header.places).rename_columns(header.names)
    is_regular = (parsed.rows > header.skip) & ~np.isin(parsed.rows, list(ragged))
    chunk = Chunk(table, parsed.file, parsed.rows, notes=parsed.notes).filter(is_regular)
    ragged = {number: row for number, row in ragged.items() if number > header.skip}
    return _with_ragged(chunk, ragged, header, separator, keep_empty) if ragged else chunk


def _with_ragged(
    chunk: Chunk, ragged: Ragged, header: Header, separator: str, keep_empty: bool
) -> Chunk:
    """Add rows that have spare separators, skip blank ones and remarks, and refuse any other."""
    named_width = header.places[-1] + 1
    filled = set(chunk.rows[odd_rows.has_values(chunk.table)].tolist())
    filled |= {number for number, row in ragged.items() if len(row) >= named_width and any(row)}
    first_filled = min(filled, default=np.inf)
    last_filled = max(filled, default=0)

    kept, blank, remarks = {}, [], []
    fitter = RowFitter(header, chunk.file, separator)
    for number, row in sorted(ragged.items()):
        follows_a_gap = number > first_filled and number - 1 not in filled
        if len(row) >= named_width:
            kept[number] = fitter.named_cells(row, number)
        elif not "".join(row).strip(STRAY):
            if keep_empty and number < last_filled:
                blank.append(number)
        elif len(row) == 1 and (is_remark(row) or (follows_a_gap and not is_numeric(row[0]))):
            remarks.append(number)
        else:
            raise InputError(
                f"{chunk.file}, row {number} has {len(row)} cell(s), but the header has "
                f"{named_width}: {separator.join(row)[:80]!r}. Complete or remove it, or set "
                f"data.separator if {separator!r} is not the separator."
            )
    columns = [arrays.texts([row[i] for row in kept.values()]) for i in range(len(header.names))]
    chunk = odd_rows.noting_empty_rows(chunk.with_rows(list(kept), columns), blank)
    return odd_rows.noting_remarks(fitter.noting(chunk), remarks)
