"""Telling which of a file's first rows are titles, headers, units or data."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

from orchestrator.data.io.samples import (
    ColumnSample,
    Row,
    fits,
    is_numeric,
    is_remark,
    is_sentence,
    is_value,
    sample_columns,
    without_remarks,
)

SEARCHED_ROWS = 50
_MOST_LEVELS = 6
_BOUND = re.compile(r"([<>≤≥]=?|under|over|below|above|up to|(less|more) than) ?[$€£]?\.?\d", re.I)
_MARKDOWN_RULE = re.compile(r"(:?-+:?)?")


class FirstRows:
    """A file's first rows. The later half is surely data, and shows what the columns hold.

    An argument `at` is the index of a row, and a `place` is the index of a column.
    """

    def __init__(self, rows: list[list[str]]) -> None:
        self.rows = rows
        filled: Sequence[Row] = without_remarks(rows) or rows
        data = filled[len(filled) // 2 :]
        widths = Counter(map(len, filled))
        # Rows of one cell count half, since titles and remarks look like that too.
        self.width = max(widths, key=lambda width: widths[width] * min(width, 2))
        self.used: set[int] = set()
        """The columns in which the data has values."""
        for row in data:
            if len(row) <= self.width:
                self.used.update(place for place, cell in enumerate(row) if cell)
        self.numeric = {place for place in self.used if _is_mostly_numeric(data, place)}
        self.first = self._first_wide_row()
        """The row in which the table begins."""

    @cached_property
    def columns(self) -> list[ColumnSample]:
        return sample_columns([row for row in self.rows[self.first + 1 :] if any(row)], self.width)

    def header_row(self) -> int | None:
        """Return the index of the row that is most like a header, or None if all are data."""
        rows = self.rows
        if not self.numeric:
            return self.first
        searched = range(self.first, min(len(rows), self.first + SEARCHED_ROWS))
        above_data = list(itertools.takewhile(lambda at: not self._is_data(rows[at]), searched))
        if above_data:
            return max(above_data, key=self._score_as_header)
        if self._could_be_names(self.first):
            return self.first
        # A title such as `Sales, 2024` looks like data.
        below = next((at for at in searched[1:] if any(rows[at])), self.first)
        return below if self.is_all_words(rows[below]) and not self.recurs(below) else None

    def names_from_several_rows(self, header_at: int | None) -> tuple[list[str], int] | None:
        """Read a header of several rows, as pandas writes for columns that have several levels.

        Return the names and the number of rows above the data, or None if it is no such header.
        """
        found = self._levels_above_index_names()
        if found or header_at is None:
            return found
        return self._levels_without_index_names()

    def holds_data(self, at: int) -> bool:
        row = self.rows[at]
        if len(row) < self.width or is_remark(row) or at < self.first:
            return False
        return self._is_data(row) or self.recurs(at) or (self._has_prose(row) and all(row))

    def is_labelled_text(self, at: int) -> bool:
        """Tell whether a row has a text above texts, and beside it values like those below."""
        row = self.rows[at]
        if not any(map(is_sentence, row)):
            return False
        cells = zip(row, self.columns, strict=False)
        has_label = any(column.is_telling and cell for cell, column in cells)
        return self._has_prose(row) and has_label and fits(row, self.columns)

    def differs_from_rows_below(self, at: int) -> bool:
        """Tell whether at least two cells can be compared with their columns, and none fits."""
        differs = []
        for cell, column in zip(self.rows[at], self.columns, strict=False):
            if cell and column.prose:
                differs.append(not is_sentence(cell))
            elif cell and column.is_telling:
                differs.append(not column.admits(cell))
        return len(differs) > 1 and all(differs)

    def share_like_data(self, at: int) -> float:
        """In a table without numbers, return the share of a row's cells that come again below.

        A repeat of the whole row does not count, since that may be a repeated header.
        """
        row = self.rows[at]
        if self.numeric or len(row) < 2:
            return 0
        others = [other for other in self.rows[at + 1 :] if other != row]
        recurring = sum(_occurs(cell, place, others) for place, cell in enumerate(row) if cell)
        return recurring / len(row)

    def recurs(self, at: int) -> bool:
        """Tell whether a word of this row comes again further down its column, as data does."""
        below = self.rows[at + 1 :]
        words = self._words(self.rows[at])
        return any(_occurs(word, place, below) for place, word in words.items())

    def is_title(self, at: int) -> bool:
        """Tell whether a row that is mostly empty is a title, rather than data with gaps."""
        row = self.rows[at]
        if len(row) != self.width or not any(row):
            return True
        return bool(row[0]) and not is_numeric(row[0]) and not self.recurs(at)

    def is_all_words(self, row: Row) -> bool:
        """Tell whether a row has words in most columns of numbers, and a number in none."""
        values = self._in_number_columns(row)
        return 2 * len(values) > len(self.numeric) and not any(map(is_numeric, values))

    def is_units(self, at: int) -> bool:
        """Tell whether the row below a header gives units, or is the rule of a Markdown table."""
        row = self.rows[at]
        if any(row) and all(map(_MARKDOWN_RULE.fullmatch, row)):
            return bool(self.numeric) and len(row) > 1
        values = self._in_number_columns(row)
        if not values or any(map(is_numeric, values)) or max(map(len, values)) > 20:
            return False
        if any(map(_BOUND.match, values)):  # Such as <18, above 18-25 and 26-40.
            return False
        if all(word[0] in "[(-" for word in self._words(row).values()):
            return True
        return len(values) > 1 and len(values) == len(self.numeric) and not self.recurs(at)

    def has_row_names(self, skip: int) -> bool:
        """Tell whether the first column counts 1, 2, 3 from the row `skip` on, as R's does."""
        rows = [row for row in self.rows[skip:] if any(row)]
        if any(len(row) != self.width for row in rows) or self.width - 1 not in self.used:
            return False
        return len(rows) > 1 and all(row[0] == str(number) for number, row in enumerate(rows, 1))

    def _first_wide_row(self) -> int:
        """Skip titles, remarks, and `key, value` lines that an empty row parts from the table."""
        rows = self.rows
        wide = [at for at, row in enumerate(rows) if self._is_wide(row)]
        if not wide:
            return self._first_filled_row()
        for at in wide[:SEARCHED_ROWS]:
            if at > wide[0] and not any(rows[at - 1]) and self.is_all_words(rows[at]):
                return at
            if sum(map(bool, rows[at])) > 2:
                break
        return wide[0]

    def _first_filled_row(self) -> int:
        return next(at for at, row in enumerate(self.rows) if any(row))

    def _is_wide(self, row: Row) -> bool:
        """Tell whether a row fills more than half of the columns that the data uses."""
        if not any(row) or (is_remark(row) and len(row) != self.width):
            return False
        filled = sum(map(bool, row))
        if len(row) == 2 and self._has_unnamed_index(row):
            filled += 1
        return 2 * filled > len(self.used)

    def _has_unnamed_index(self, row: Row) -> bool:
        return not row[0] and 0 in self.used

    def _has_prose(self, row: Row) -> bool:
        cells = zip(row, self.columns, strict=False)
        return any(column.prose and is_sentence(cell) for cell, column in cells)

    def _in_number_columns(self, row: Row) -> list[str]:
        """Return the row's values in the columns where the data has numbers."""
        cells = [row[place] for place in sorted(self.numeric) if place < len(row)]
        return [cell for cell in cells if is_value(cell)]

    def _words(self, row: Row) -> dict[int, str]:
        """Return the row's filled cells in the other columns, by their places."""
        return {place: cell for place, cell in enumerate(row) if cell and place not in self.numeric}

    def _is_data(self, row: Row) -> bool:
        values = self._in_number_columns(row)
        return bool(values) and 2 * sum(map(is_numeric, values)) >= len(values)

    def _score_as_header(self, at: int) -> tuple[int, int, int]:
        """Prefer the most names, then the fewest signs of a title, and then the highest row."""
        row = self.rows[at] or [""]
        names = 0
        if self._in_number_columns(row):
            names = len({cell for cell in row if cell})
            if self._has_unnamed_index(row):
                names += 1
        is_comment = is_remark(row) and row[0] != "#"
        has_gap_below = at + 1 == len(self.rows) or not any(self.rows[at + 1])
        has_number = any(map(is_numeric, row))
        signs_of_a_title = sum([is_comment, has_gap_below, has_number])
        return names, -signs_of_a_title, -at

    def _could_be_names(self, at: int) -> bool:
        """Tell whether a row with numbers could be a header: 0, 1, 2, or years, or wavelengths."""
        row = self.rows[at]
        values = self._in_number_columns(row)
        if not all(map(is_numeric, values)):
            return True
        if self.recurs(at):
            return False
        has_words = bool(self._words(row))
        if values == [str(number) for number in range(len(values))]:
            return len(values) > 1 or has_words
        rising = all((len(a), a) < (len(b), b) for a, b in itertools.pairwise(values))
        return has_words and len(values) > 1 and rising and min(map(len, values)) >= 3

    def _levels_above_index_names(self) -> tuple[list[str], int] | None:
        """Read a header whose last row names just the columns of the index."""
        rows = self.rows
        top = self._first_filled_row()
        for at in range(top + 2, min(top + _MOST_LEVELS + 1, len(rows) - 1)):
            index = list(itertools.takewhile(bool, rows[at]))
            width = len(index)
            if not index or width == len(rows[at]) or any(rows[at][width:]):
                continue
            levels = rows[top:at]
            if not all(len(level) == len(rows[at]) and level[width] for level in levels):
                continue
            if any(any(level[1:width]) for level in levels):
                continue
            # Above an index of words, only an empty corner shows that these are no rows of data.
            corner = [level[0] for level in levels]
            leading_cells = [*((0, cell) for cell in corner), *enumerate(index)]
            could_be_data = any(self._admits(place, cell) for place, cell in leading_cells)
            if not any(corner) or not could_be_data:
                return [*index, *_joined_levels([level[width:] for level in levels])], at + 1
        return None

    def _admits(self, place: int, cell: str) -> bool:
        return bool(cell) and (place not in self.numeric or is_numeric(cell))

    def _levels_without_index_names(self) -> tuple[list[str], int] | None:
        """Read a header of several rows, none of which tells the columns apart on its own."""
        rows = self.rows[self.first : self.first + _MOST_LEVELS]
        of_words = list(itertools.takewhile(self.is_all_words, rows))
        with_empty_corner = list(itertools.takewhile(lambda row: row and not row[0], rows))
        levels = max(of_words, with_empty_corner, key=len)
        if len(levels) < 2 or not all(len(row) == self.width and all(row[1:]) for row in levels):
            return None
        if any(len(set(row[1:])) == self.width - 1 for row in levels):
            return None
        corner = [row[0] for row in levels]
        has_index = len(set(corner)) == 1 or corner[0] != corner[1]
        if has_index:
            names = [corner[0], *_joined_levels([row[1:] for row in levels])]
        else:
            names = _joined_levels(levels)
        if len(set(names)) < len(names):
            return None
        return names, self.first + len(levels)


def _occurs(cell: str, place: int, rows: Sequence[Row]) -> bool:
    return any(place < len(row) and row[place] == cell for row in rows)


def _is_mostly_numeric(rows: Sequence[Row], place: int) -> bool:
    values = [row[place] for row in rows[-40:] if place < len(row) and is_value(row[place])]
    others = len(values) - sum(map(is_numeric, values))
    return bool(values) and others <= (len(values) + 5) // 10


def _joined_levels(levels: Sequence[Row]) -> list[str]:
    """Join levels into names such as Close_ACME, without any that is the same for all columns."""
    filled = [list(level) for level in levels]
    for level in filled[:-1]:
        for place in range(1, len(level)):
            # A merged cell of a sheet stands for the empty ones after it.
            level[place] = level[place] or level[place - 1]
    varying = [level for level in filled if len(set(level)) > 1] or filled[:1]
    return ["_".join(filter(None, parts)) for parts in zip(*varying, strict=True)]
