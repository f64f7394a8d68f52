"""Whether the double quotes in delimited text enclose cells, or are part of their texts.

Corpora are mostly written without quoting, so there a text may begin with a quote that it never
closes. Spreadsheets and pandas quote each cell that holds a quote, a separator or a line end.
"""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

from orchestrator.data.io import arrays
from orchestrator.data.io.dialect import Dialect
from orchestrator.data.io.options import ReadOptions
from orchestrator.data.io.samples import ColumnSample, fits, sample_columns

_LINE_END = re.compile(r"\r\n?|\n")
_SAMPLE_CHARACTERS = 2**17
_SAMPLE_ROWS = 200
_ENOUGH_SIGNS = 200
_ALWAYS_QUOTED = ",; "
"""Texts are full of these separators, so a file that has one must quote its cells."""


class QuoteDetector:
    """Decides what the quotes of one file mean, from the blocks that it has seen so far."""

    def __init__(self, separator: str, options: ReadOptions) -> None:
        self.separator = separator
        self.joined_line: int | None = None
        """The line of the last block where quotes join lines that may as well be rows."""
        self.quoted = options.quoted if options.separator in (separator, None) else None
        if options.quoted is not None and not options.hints:
            self.quoted = options.quoted
            self._is_settled = True
        else:
            # A stored job keeps its rows. New rows for its model are read like any others.
            self._is_settled = separator == " " or (options.format < 3 and not options.keep_empty)

    def dialect(self, lines: str, width: int | None = None) -> Dialect:
        """Look at the next block, and return the dialect to parse it with."""
        self.joined_line = None
        if not self._is_settled:
            signs = quote_signs(lines, self.separator, width)
            if signs.quoted:
                self.quoted = True
                self._is_settled = True
            elif signs.quoted is False and self.separator not in _ALWAYS_QUOTED:
                self.quoted = False
            elif self.quoted is None:
                self.joined_line = signs.first_join
        return Dialect(self.separator, quoted=self.quoted is not False)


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
        """Whether the quotes enclose cells, or None if nothing shows it."""
        against = self.joining + self.unclosed
        if self.plain >= max(2, 0.9 * self.lines) and self.plain > against:
            return True  # Every text is quoted, as R writes them.
        if self.needed and self.needed + self.doubled >= against:
            return True
        if self.doubled > against + self.inner:
            return True
        return False if against or self.inner else None


def quote_signs(text: str, separator: str, width: int | None = None) -> QuoteSigns:
    """Count the quotes in whole lines, the first of which starts a row of `width` cells."""
    signs = QuoteSigns()
    if '"' not in text:
        return signs
    signs.lines = max(text.count("\n"), text.count("\r"))
    ends = rf"{re.escape(separator)}\r\n"
    # Many programs quote every text. One match of the whole block is far quicker than the loop.
    plain_cell = rf'(?:"[^"{ends}]*"|[^"{ends}]*)'
    if arrays.matches(arrays.texts([text]), rf"^(?:{plain_cell}[{ends}])*{plain_cell}$")[0]:
        signs.plain = text.count('"') // 2
        return signs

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
