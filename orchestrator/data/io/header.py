"""Finding the header among the first rows of a CSV file or a sheet."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from orchestrator.data.io import header_levels
from orchestrator.data.io.cells import NO_NUMBER
from orchestrator.data.io.names import check_width, distinct_names, pair_up, tidy
from orchestrator.data.io.options import ReadOptions
from orchestrator.data.io.samples import (
    ColumnSample,
    Row,
    fits,
    is_numeric,
    is_sentence,
    sample_columns,
)
from orchestrator.errors import InputError

_BOUND = re.compile(r"([<>≤≥]=?|under|over|below|above|up to|(less|more) than) ?[$€£]?\.?\d", re.I)
HEAD_ROWS = 200
_SEARCHED_ROWS = 50


@dataclass(frozen=True)
class Header:
    names: list[str]
    places: list[int]
    """Where the named columns lie. Those between and after them are empty."""
    width: int
    """The cells in a usual row."""
    skip: int
    """The rows above the first row of data."""
    notes: list[str]
    replaced: Sequence[str] = ()
    """The names in the file, where `data.columns` replaces them."""
    room: int = 0
    """The cells in the header's row, with the spare ones after the last name."""
    columns: Sequence[ColumnSample] = ()
    """Where there are spare cells: what the columns before them hold."""


def is_remark(row: Row) -> bool:
    return bool(row) and row[0].lstrip().startswith(("#", "```"))


def find_header(head: Sequence[Row], file: str, options: ReadOptions) -> Header:
    rows = [[cell.strip() for cell in row] for row in head]
    if not any(map(any, rows)):
        raise InputError(f"{file} is empty.")
    check_width(max(map(len, rows)), file)
    if options.format < 3:
        return _find(_Body(rows), file, options)
    width = _width_without_spare_columns(rows, options)
    header = _find(_Body([row[:width] for row in rows]), file, options)
    # Spare columns are empty in the header's row too. Any other cell is beyond the table.
    room = max((len(row) for row in rows[: header.skip or 1] if len(row) > _extent(row)), default=0)
    if room <= header.places[-1] + 1 and width == max(map(len, rows)):
        return header
    if room <= header.places[-1] + 1:
        return _find(_Body(rows), file, options)
    data = [row for row in rows[header.skip :] if 0 < _extent(row) <= width]
    usual = Counter(map(len, data)).most_common(1)
    return replace(
        header,
        width=usual[0][0] if usual else header.width,
        room=room,
        columns=sample_columns(data, header.places[-1] + 1),
    )


def _extent(row: Row) -> int:
    """The cells up to the last that is filled."""
    return next((place for place in range(len(row), 0, -1) if row[place - 1]), 0)


def _width_without_spare_columns(rows: list[list[str]], options: ReadOptions) -> int:
    """Spare columns come last, have no name, and are empty in most rows."""
    filled = [row for row in rows if any(row)]
    longest = max(map(len, rows))
    width = sorted(map(_extent, filled))[len(filled) // 2 if len(filled) > 3 else 0]
    if len(options.columns or ()) >= longest or width == longest:
        return longest
    width = max(width, len(options.columns or ()))
    body = _Body([row[:width] for row in rows])
    if width == 1 and not body.columns[0].prose:
        return longest
    at = body.header_row()
    # Any row above the data may be the header.
    top = (i for i in range(min(len(rows), _SEARCHED_ROWS)) if any(rows[i]))
    above = itertools.takewhile(lambda i: i == at or not body.holds_data(i), top)
    return max([width, *(_extent(rows[i]) for i in above)])


def _find(body: "_Body", file: str, options: ReadOptions) -> Header:
    rows, at = body.rows, body.header_row()
    if options.format > 2 and at is not None and body.is_labelled_text(at):
        at = None
    notes: list[str] = []
    if options.format > 1 and not options.columns and (levels := body.levels(at)):
        names, skip = levels
        notes.append(f"{file}: the names of the columns come from its first {skip} rows.")
        return Header(
            distinct_names(names, file, notes), [*range(len(names))], len(names), skip, notes
        )
    if options.format > 2 and at is not None and options.columns:
        # The given names may be those of the header, and more for the columns that it lacks.
        is_same = len(options.columns) == len(rows[at]) and _has_names(rows[at], options.columns)
        if is_same:
            rows[at] = [a or str(b) for a, b in zip(rows[at], options.columns, strict=True)]
        elif options.replaced and _has_names(rows[at], options.replaced):
            given = dict(zip(options.replaced, options.columns, strict=False))
            rows[at] = [str(given.get(tidy(cell), cell)) for cell in rows[at]]
    if options.columns and not (at is not None and _has_names(rows[at], options.columns)):
        return _given_header(body, at, file, options)
    like_data = body.share_like_data(at) if at is not None and not options.columns else 0
    if at is None or (like_data == 1 and options.format > 1):
        raise InputError(
            f"{file} seems to have no header: row {body.first + 1} holds data. "
            "Name its columns with data.columns, such as data.columns=[age,city,label]."
        )
    if like_data >= 0.5:
        notes.append(
            f"{file} may have no header: the names in row {at + 1} come again as values. If so, "
            "name its columns with data.columns."
        )
    if above := sum(any(row) and not row[0].startswith(("```", "sep=")) for row in rows[:at]):
        notes.append(f"{file}: the header is row {at + 1}; {above} row(s) above it were skipped.")
    skip = at + 1
    if skip < len(rows) and body.is_units(skip):
        skip += 1
        notes.append(f"{file}: row {skip} was taken for units and skipped.")
    names = [*rows[at], *[""] * (body.width - len(rows[at]))]
    names[0] = re.sub(r"^#\s+(?=\S)", "", names[0])
    # One cell more than the header has is a ragged row, unless it stands for R's row names.
    if len(rows[at]) == body.width - 1 and body.has_row_names(skip):
        names = ["", *names[:-1]]
    filled = {i for row in rows[skip:] for i, cell in enumerate(row[: body.width]) if cell}
    places = [i for i, name in enumerate(names) if name or i in filled]
    if places[-1] >= len(rows[at]) and not names[places[-1]]:
        places = [i for i in places if i < len(rows[at])]
    tidied = distinct_names(names, file, notes)
    return Header([tidied[i] for i in places], places, body.width, skip, notes)


def _has_names(row: Row, names: Sequence[str]) -> bool:
    cells = [tidy(cell) for cell in row if cell]
    return 2 * len(pair_up(map(str, names), cells)) > len(cells)


def _given_header(body: "_Body", at: int | None, file: str, options: ReadOptions) -> Header:
    """The names come from `data.columns`."""
    names = [str(name) for name in options.columns or ()]
    filled = max(body.used, default=0) + 1
    if not filled <= len(names) <= body.width:
        absent = pair_up(options.optional, names).values()
        names = [name for name in names if name not in absent]
    if not filled <= len(names) <= body.width:
        raise InputError(
            f"data.columns has {len(options.columns or ())} names, but {file} has {filled} "
            "columns. If its cells were parted wrongly, set data.separator, such as to space."
        )
    notes: list[str] = []
    skip = next((i for i in range(body.first) if not body.is_title(i)), body.first)
    replaced: list[str] = []
    if at is not None and _is_replaced_header(body, at, options):
        skip, replaced = at + 1, [tidy(cell) for cell in body.rows[at]]
        notes.append(f"{file}: data.columns replaces the header in row {skip}.")
    elif any(map(any, body.rows[:skip])):
        notes.append(f"{file}: the data starts in row {skip + 1}; what is above was skipped.")
    names = distinct_names(names, file, notes)
    return Header(names, [*range(len(names))], body.width, skip, notes, replaced)


def _is_replaced_header(body: "_Body", at: int, options: ReadOptions) -> bool:
    if body.recurs(at):
        return False
    return body.is_all_words(body.rows[at]) or (options.format > 2 and body.names_words(at))


class _Body:
    """What the rows at the end of a sample, which are surely data, say about those at its start."""

    def __init__(self, rows: list[list[str]]) -> None:
        self.rows = rows
        full = [row for row in rows if any(row) and not (is_remark(row) and len(row) == 1)] or rows
        sample = full[len(full) // 2 :]
        widths = Counter(map(len, full))
        self.width = max(widths, key=lambda width: widths[width] * min(width, 2))
        self.used = {i for row in sample if len(row) <= self.width for i, c in enumerate(row) if c}
        self.numeric = {i for i in self.used if self._mostly_numeric(sample, i)}
        self.first = self._first_wide_row()

    @cached_property
    def columns(self) -> list[ColumnSample]:
        return sample_columns([row for row in self.rows[self.first + 1 :] if any(row)], self.width)

    def is_labelled_text(self, at: int) -> bool:
        """Whether a row has a text above texts, and beside it values like those below."""
        if not any(map(is_sentence, self.rows[at])):
            return False
        cells = list(zip(self.rows[at], self.columns, strict=False))
        has_text = any(column.prose and is_sentence(cell) for cell, column in cells)
        has_label = any(column.is_telling and cell for cell, column in cells)
        return has_text and has_label and fits(self.rows[at], self.columns)

    def names_words(self, at: int) -> bool:
        """Of a table without numbers: whether two cells of a row are unlike those below them."""
        cells = zip(self.rows[at], self.columns, strict=False)
        signs = [
            not is_sentence(cell) if column.prose else not column.admits(cell)
            for cell, column in cells
            if cell and (column.prose or column.is_telling)
        ]
        return len(signs) > 1 and all(signs)

    def holds_data(self, at: int) -> bool:
        row = self.rows[at]
        if len(row) < self.width or is_remark(row) or at < self.first:
            return False
        cells = zip(row, self.columns, strict=False)
        has_text = any(column.prose and is_sentence(cell) for cell, column in cells)
        return self._is_data(row) or self.recurs(at) or (has_text and all(row))

    def header_row(self) -> int | None:
        rows = self.rows
        if not self.numeric:
            return self.first
        searched = range(self.first, min(len(rows), self.first + _SEARCHED_ROWS))
        above = list(itertools.takewhile(lambda i: not self._is_data(rows[i]), searched))
        if above:
            return max(above, key=self._merit_as_header)
        if self._could_be_names(self.first):
            return self.first
        # A title such as `Sales, 2024` looks like data.
        below = next((i for i in searched[1:] if any(rows[i])), self.first)
        return below if self.is_all_words(rows[below]) and not self.recurs(below) else None

    def levels(self, at: int | None) -> tuple[list[str], int] | None:
        """The names from a header of several rows, and the rows that it takes."""

        def is_data(place: int, cell: str) -> bool:
            return place not in self.numeric or is_numeric(cell)

        if (found := header_levels.above_index_names(self.rows, is_data)) or at is None:
            return found
        # Without that row, the sign is that only the rows together tell the columns apart.
        rows = self.rows[self.first :]
        numbered = list(itertools.takewhile(lambda row: row and not row[0], rows[:6]))
        levels = max(list(itertools.takewhile(self.is_all_words, rows[:6])), numbered, key=len)
        if len(levels) < 2 or not all(len(row) == self.width and all(row[1:]) for row in levels):
            return None
        if any(len(set(row[1:])) == self.width - 1 for row in levels):
            return None
        has_index = len({row[0] for row in levels}) == 1 or levels[0][0] != levels[0][1]
        names = [levels[0][0]] * has_index + header_levels.joined([r[has_index:] for r in levels])
        return (names, self.first + len(levels)) if len(set(names)) == len(names) else None

    def share_like_data(self, at: int) -> float:
        """Of a row of words: how many come again in their columns, though not as that whole row."""
        row = self.rows[at]
        others = [other for other in self.rows[at + 1 :] if other != row]
        if self.numeric or len(row) < 2:
            return 0
        return sum(any(o[i : i + 1] == [c] for o in others) for i, c in enumerate(row) if c) / len(
            row
        )

    def recurs(self, at: int) -> bool:
        """Whether a word of this row comes again further down its column, as data does."""
        words = [(i, c) for i, c in enumerate(self.rows[at]) if c and i not in self.numeric]
        return any(other[i : i + 1] == [c] for other in self.rows[at + 1 :] for i, c in words)

    def is_title(self, at: int) -> bool:
        """Of a row that is mostly empty."""
        row = self.rows[at]
        if len(row) != self.width or not any(row):
            return True
        return bool(row[0]) and not is_numeric(row[0]) and not self.recurs(at)

    def is_all_words(self, row: Row) -> bool:
        values = self._values(row)
        return 2 * len(values) > len(self.numeric) and not any(map(is_numeric, values))

    def is_units(self, at: int) -> bool:
        row = self.rows[at]
        if any(row) and all(re.fullmatch(r"(:?-+:?)?", cell) for cell in row):
            return bool(self.numeric) and len(row) > 1
        values = self._values(row)
        if not values or any(map(is_numeric, values)) or max(map(len, values)) > 20:
            return False
        if any(map(_BOUND.match, values)):  # Such as <18, above 18-25 and 26-40.
            return False
        others = [cell for i, cell in enumerate(row) if cell and i not in self.numeric]
        if all(cell[0] in "[(-" for cell in others):
            return True
        return len(values) == len(self.numeric) > 1 and not self.recurs(at)

    def has_row_names(self, skip: int) -> bool:
        rows = [row for row in self.rows[skip:] if any(row)]
        if any(len(row) != self.width for row in rows) or self.width - 1 not in self.used:
            return False
        return len(rows) > 1 and [row[0] for row in rows] == [str(n + 1) for n in range(len(rows))]

    def _first_wide_row(self) -> int:
        """Past titles, remarks, and `key, value` lines that an empty row parts from the table."""
        rows = self.rows
        wide = [i for i, row in enumerate(rows) if self._is_wide(row)]
        for i in wide[:_SEARCHED_ROWS]:
            if i > wide[0] and not any(rows[i - 1]) and self.is_all_words(rows[i]):
                return i
            if sum(map(bool, rows[i])) > 2:
                break
        return wide[0] if wide else next(i for i, row in enumerate(rows) if any(row))

    def _is_wide(self, row: Row) -> bool:
        if is_remark(row) and len(row) != self.width:
            return False
        filled = sum(map(bool, row))
        unnamed_index = len(row) == 2 and not row[0] and 0 in self.used
        return 2 * (filled + unnamed_index) > len(self.used) and filled > 0

    def _values(self, row: Row) -> list[str]:
        cells = (row[i] for i in sorted(self.numeric) if i < len(row))
        return [cell for cell in cells if cell and cell.lower() not in NO_NUMBER]

    def _is_data(self, row: Row) -> bool:
        values = self._values(row)
        return bool(values) and 2 * sum(map(is_numeric, values)) >= len(values)

    def _merit_as_header(self, at: int) -> tuple[int, int, int]:
        """The most names; then the fewest signs of a title; then the highest row."""
        row = self.rows[at] or [""]
        names = len({cell for cell in row if cell}) + (not row[0] and 0 in self.used)
        stands_apart = not any(map(any, self.rows[at + 1 : at + 2]))
        signs = (is_remark(row) and row[0] != "#") + stands_apart + any(map(is_numeric, row))
        return names if self._values(row) else 0, -signs, -at

    def _could_be_names(self, at: int) -> bool:
        """Columns may be named 0, 1, 2, or by years or wavelengths."""
        row = self.rows[at]
        values = self._values(row)
        if not all(map(is_numeric, values)):
            return True
        if self.recurs(at):
            return False
        words = any(cell and i not in self.numeric for i, cell in enumerate(row))
        if values == [str(n) for n in range(len(values))]:
            return len(values) > 1 or words
        rising = all((len(a), a) < (len(b), b) for a, b in itertools.pairwise(values))
        return words and len(values) > 1 and rising and min(map(len, values)) >= 3

    @staticmethod
    def _mostly_numeric(sample: Sequence[Row], place: int) -> bool:
        cells = [row[place] for row in sample[-40:] if place < len(row)]
        values = [cell for cell in cells if cell and cell.lower() not in NO_NUMBER]
        strays = len(values) - sum(map(is_numeric, values))
        return bool(values) and strays <= (len(values) + 5) // 10
