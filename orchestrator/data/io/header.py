"""Finding the header among the first rows of a CSV file or a sheet."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from orchestrator.data.io.first_rows import SEARCHED_ROWS, FirstRows
from orchestrator.data.io.names import check_width, distinct_names, pair_up, tidy
from orchestrator.data.io.options import ReadOptions
from orchestrator.data.io.samples import ColumnSample, Row, sample_columns
from orchestrator.errors import DataSettingError, InputError

HEAD_ROWS = 200
"""So many rows of a file are looked at to find its header."""


@dataclass(frozen=True)
class Header:
    names: list[str]
    places: list[int]
    """Where the named columns lie. Those between and after them are empty."""
    width: int
    """The number of cells in a usual row."""
    skip: int
    """The number of rows above the first row of data."""
    notes: list[str]
    replaced: Sequence[str] = ()
    """The names in the file, where `data.columns` replaces them."""
    padded_width: int = 0
    """The number of cells in the header's row, including empty ones after the last name."""
    columns: Sequence[ColumnSample] = ()
    """What the named columns hold. It is only filled in if the header ends in empty cells."""


def find_header(head: Sequence[Row], file: str, options: ReadOptions) -> Header:
    """Find the names of the columns, and where the data begins, from a file's first rows."""
    rows = [[cell.strip() for cell in row] for row in head]
    if not any(map(any, rows)):
        raise InputError(f"{file} is empty.")
    longest = max(map(len, rows))
    check_width(longest, file)
    if options.format < 3:
        return _find(FirstRows(rows), file, options)

    width = _width_without_spare_columns(rows, options)
    header = _find(FirstRows([row[:width] for row in rows]), file, options)
    named_width = header.places[-1] + 1
    # Spare columns are empty in the header's row too. Any other cell is beyond the table.
    padded_rows = [row for row in rows[: header.skip or 1] if len(row) > _filled_width(row)]
    padded_width = max(map(len, padded_rows), default=0)
    if padded_width <= named_width:
        return header if width == longest else _find(FirstRows(rows), file, options)

    data = [row for row in rows[header.skip :] if 0 < _filled_width(row) <= width]
    if data:
        [(usual_width, _)] = Counter(map(len, data)).most_common(1)
        header = replace(header, width=usual_width)
    return replace(header, padded_width=padded_width, columns=sample_columns(data, named_width))


def _filled_width(row: Row) -> int:
    """Count a row's cells up to the last one that is filled."""
    width = len(row)
    while width and not row[width - 1]:
        width -= 1
    return width


def _width_without_spare_columns(rows: list[list[str]], options: ReadOptions) -> int:
    """Count the real columns. Spare ones come last, have no name, and are empty in most rows."""
    longest = max(map(len, rows))
    given_names = len(options.columns or ())
    widths = sorted(_filled_width(row) for row in rows if any(row))
    width = widths[len(widths) // 2] if len(widths) > 3 else widths[0]
    if given_names >= longest or width == longest:
        return longest
    width = max(width, given_names)
    first_rows = FirstRows([row[:width] for row in rows])
    if width == 1 and not first_rows.columns[0].prose:
        return longest
    # Any row above the data may be the header.
    header_at = first_rows.header_row()
    for at, row in enumerate(rows[:SEARCHED_ROWS]):
        if not any(row):
            continue
        if at != header_at and first_rows.holds_data(at):
            break
        width = max(width, _filled_width(row))
    return width


def _find(first_rows: FirstRows, file: str, options: ReadOptions) -> Header:
    at = first_rows.header_row()
    if options.format > 2 and at is not None and first_rows.is_labelled_text(at):
        at = None

    if options.columns:
        if at is not None and options.format > 2:
            first_rows.rows[at] = _with_given_names(first_rows.rows[at], options)
        if at is None or not _has_names(first_rows.rows[at], options.columns):
            return _given_header(first_rows, at, file, options)
        return _one_row_header(first_rows, at, file, [])

    levels = first_rows.names_from_several_rows(at) if options.format > 1 else None
    if levels:
        names, skip = levels
        notes = [f"{file}: the names of the columns come from its first {skip} rows."]
        names = distinct_names(names, file, notes)
        return Header(names, list(range(len(names))), len(names), skip, notes)

    like_data = 0 if at is None else first_rows.share_like_data(at)
    if at is None or (like_data == 1 and options.format > 1):
        raise InputError(
            f"{file} seems to have no header: row {first_rows.first + 1} holds data. "
            "Name its columns with data.columns, such as data.columns=[age,city,label]."
        )
    notes = []
    if like_data >= 0.5:
        notes.append(
            f"{file} may have no header: the names in row {at + 1} come again as values. If so, "
            "name its columns with data.columns."
        )
    return _one_row_header(first_rows, at, file, notes)


def _with_given_names(row: list[str], options: ReadOptions) -> list[str]:
    """Fill a header's gaps from `data.columns`, or rename it as the training file's was."""
    given = options.columns or ()
    if len(given) == len(row) and _has_names(row, given):
        return [cell or str(name) for cell, name in zip(row, given, strict=True)]
    if options.replaced and _has_names(row, options.replaced):
        new_names = dict(zip(options.replaced, given, strict=False))
        return [str(new_names.get(tidy(cell), cell)) for cell in row]
    return row


def _one_row_header(first_rows: FirstRows, at: int, file: str, notes: list[str]) -> Header:
    """Take the names from the row `at`."""
    rows, width = first_rows.rows, first_rows.width
    header_row = rows[at]
    above = sum(any(row) and not row[0].startswith(("```", "sep=")) for row in rows[:at])
    if above:
        notes.append(f"{file}: the header is row {at + 1}; {above} row(s) above it were skipped.")
    skip = at + 1
    if skip < len(rows) and first_rows.is_units(skip):
        skip += 1
        notes.append(f"{file}: row {skip} was taken for units and skipped.")

    names = header_row + [""] * (width - len(header_row))
    names[0] = re.sub(r"^#\s+(?=\S)", "", names[0])
    # One cell more than the header has is a ragged row, unless it stands for R's row names.
    if len(header_row) == width - 1 and first_rows.has_row_names(skip):
        names = ["", *names[:-1]]

    filled: set[int] = set()
    for row in rows[skip:]:
        filled.update(itertools.compress(range(width), row))
    places = [place for place, name in enumerate(names) if name or place in filled]
    if places[-1] >= len(header_row) and not names[places[-1]]:
        places = [place for place in places if place < len(header_row)]
    names = distinct_names(names, file, notes)
    return Header([names[place] for place in places], places, width, skip, notes)


def _has_names(row: Row, names: Sequence[str]) -> bool:
    """Tell whether most of the row's cells are among the names."""
    cells = [tidy(cell) for cell in row if cell]
    return 2 * len(pair_up(map(str, names), cells)) > len(cells)


def _given_header(first_rows: FirstRows, at: int | None, file: str, options: ReadOptions) -> Header:
    """Take the names from `data.columns`. The row `at` may be a header that they replace."""
    names = [str(name) for name in options.columns or ()]
    filled = max(first_rows.used, default=0) + 1
    if not filled <= len(names) <= first_rows.width:
        absent = pair_up(options.optional, names).values()
        names = [name for name in names if name not in absent]
    if not filled <= len(names) <= first_rows.width:
        raise DataSettingError(
            f"data.columns has {len(options.columns or ())} names, but {file} has {filled} "
            "columns. If its cells were parted wrongly, set data.separator, such as to space."
        )

    skip = 0
    while skip < first_rows.first and first_rows.is_title(skip):
        skip += 1
    notes: list[str] = []
    replaced: list[str] = []
    if at is not None and _is_replaced_header(first_rows, at, options):
        skip = at + 1
        replaced = [tidy(cell) for cell in first_rows.rows[at]]
        notes.append(f"{file}: data.columns replaces the header in row {skip}.")
    elif any(map(any, first_rows.rows[:skip])):
        notes.append(f"{file}: the data starts in row {skip + 1}; what is above was skipped.")
    names = distinct_names(names, file, notes)
    return Header(names, list(range(len(names))), first_rows.width, skip, notes, replaced)


def _is_replaced_header(first_rows: FirstRows, at: int, options: ReadOptions) -> bool:
    if first_rows.recurs(at):
        return False
    if first_rows.is_all_words(first_rows.rows[at]):
        return True
    return options.format > 2 and first_rows.differs_from_rows_below(at)
