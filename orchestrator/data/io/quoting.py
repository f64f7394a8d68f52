"""Whether the double quotes in delimited text enclose cells, or are part of their texts.

Corpora are mostly written without quoting, so there a text may begin with a quote that it never
closes. Spreadsheets and pandas quote each cell that holds a quote, a separator or a line end.
"""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from orchestrator.data.io.samples import ColumnSample, fits, sample_columns

_LINE_END = re.compile(r"\r\n?|\n")
_SAMPLE_CHARACTERS = 2**17
_SAMPLE_ROWS = 200
_ENOUGH_SIGNS = 200


@dataclass
class QuoteSigns:
    """The quotes in some lines, counted by what they suggest."""

    needed: int = 0
    """Quoted cells whose lines would be no rows without the quotes."""
    doubled: int = 0
    """Other quoted cells with doubled quotes inside."""
    plain: int = 0
    """Other quoted cells. A text can be a quotation, so these say little."""
    joining: int = 0
    """Quoted cells that would swallow cells or lines of rows that are whole without the quotes."""
    unclosed: int = 0
    """Cells that begin with a quote and do not end with its match."""
    inner: int = 0
    """Quotes within cells that begin with none."""
    lines: int = 0
    first_join: int | None = None
    """The line, counted from 0, where the first cell that would swallow lines begins."""

    @property
    def quoted(self) -> bool | None:
        """None where nothing shows it."""
        against = self.joining + self.unclosed
        if self.plain >= max(2, 0.9 * self.lines) and self.plain > against:
            return True  # Every text is quoted, as R writes them.
        if self.needed and self.needed + self.doubled >= against:
            return True
        if self.doubled > against + self.inner:
            return True
        return False if against or self.inner else None


def quote_signs(text: str, separator: str, width: int | None = None) -> QuoteSigns:
    """Of whole lines, the first of which starts a row. `width` is the cells in a row, if known."""
    signs = QuoteSigns()
    if '"' not in text:
        return signs
    ends = rf"{re.escape(separator)}\r\n"
    quotes = re.compile(rf'"(?:(?:[^"]+|"")*+"(?= *(?![^{ends}])))?')
    table, position = _Unquoted(text, separator, width), 0
    while found := quotes.search(text, position):
        start, position = found.span()
        if not _starts_cell(text, start, separator):
            signs.inner += 1
            position = start + 1
        elif found[0] == '"':
            signs.unclosed += 1
        else:
            _count_cell(signs, table, start, position)
        if signs.needed + signs.joining + signs.unclosed >= _ENOUGH_SIGNS:
            break
    signs.lines = max(text.count("\n"), text.count("\r"))
    return signs


def _starts_cell(text: str, place: int, separator: str) -> bool:
    while place and text[place - 1] == " ":
        place -= 1
    return place == 0 or text[place - 1] in (separator, "\r", "\n")


def _count_cell(signs: QuoteSigns, table: "_Unquoted", start: int, end: int) -> None:
    content = table.text[start + 1 : end - 1]
    spans_lines = "\n" in content or "\r" in content
    holds_separator = table.separator in content
    # In a file of one column any line could be a row.
    if holds_separator or (spans_lines and table.width > 1):
        if not table.has_rows_around(start, end):
            signs.needed += 1
            return
        signs.joining += 1
        if spans_lines and signs.first_join is None:
            signs.first_join = len(_LINE_END.findall(table.text, 0, start))
    elif '""' in content:
        signs.doubled += 1
    else:
        signs.plain += 1


class _Unquoted:
    """The text as a table in which quotes mean nothing."""

    def __init__(self, text: str, separator: str, width: int | None) -> None:
        self.text, self.separator, self._known_width = text, separator, width
        self._line_end = "\n" if "\n" in text else "\r"

    @cached_property
    def _sample(self) -> list[list[str]]:
        lines = self.text[:_SAMPLE_CHARACTERS].split(self._line_end)[:_SAMPLE_ROWS]
        parted = [line for line in lines if self.separator in line]
        without_quotes = [line for line in parted if '"' not in line]
        return [line.split(self.separator) for line in without_quotes or parted]

    @cached_property
    def width(self) -> int:
        widths = Counter(map(len, self._sample))
        return self._known_width or max(widths, key=widths.__getitem__, default=1)

    @cached_property
    def _columns(self) -> list[ColumnSample]:
        return sample_columns([row for row in self._sample if len(row) == self.width], self.width)

    def has_rows_around(self, start: int, end: int) -> bool:
        """Whether the lines that a stretch of the text touches look like rows of their own."""
        first = self.text.rfind(self._line_end, 0, start) + 1
        last = self.text.find(self._line_end, end)
        lines = _LINE_END.split(self.text[first : last if last >= 0 else None])
        rows = [line.split(self.separator) for line in lines if line.strip()]
        whole = [row for row in rows if len(row) == self.width]
        if 2 * len(whole) <= len(rows):
            return False
        return sum(fits(row, self._columns) for row in whole) >= min(2, len(rows))
