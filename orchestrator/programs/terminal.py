"""Output as a terminal would leave it: of a line that is redrawn, only the final state."""

import re
import time
from dataclasses import dataclass
from typing import NamedTuple

_LONGEST_LINE = 2**20
_LONGEST_CUT_OFF = 40
_LONGEST_BAR = 1000
_MOST_ROWS = 500
"""A display is taken to redraw at most this many rows."""
_SETTLE_SECONDS = 0.1
"""Nested bars leave the outer one's line and come back to it within this time."""

_CONTROL = re.compile(
    r"""( [\n\r] | \x08+
        | \x1b\[ [0-?]* [ -/]* [@-~]                   # moves, erasures and colours
        | \x1b\] [^\x07\x1b\n]* (?: \x07 | \x1b\\ )    # titles and links
        | \x1b\(B
    )""",
    re.VERBOSE,
)
_CUT_OFF = re.compile(r"\x1b(?:\[[0-?]{0,32}|\()?\Z")
_TQDM = re.compile(r"\[\d+:[\d:]+(?:<[\d:?]+)?, +[\d.?]+ ?\w+/\w+(?:[^\[\]]|\[[^\[\]]*\])*+\]")
_UNFINISHED = re.compile(r"(?<!\d)\d\d?%\|")


class Line(NamedTuple):
    text: str
    overwritten: str
    """What stood there before, such as a bar that was cleared."""
    written_at: float


@dataclass(slots=True)
class _Row:
    text: str = ""
    overwritten: str = ""
    written_at: float = 0.0
    is_bar: bool = False
    """Whether the row was drawn after a carriage return, or another move of the cursor."""
    is_live: bool = False
    """Whether the row belongs to a display of several lines, which may be redrawn at any time."""


class Terminal:
    """A screen on which text that is written over a line replaces all the rest of that line."""

    def __init__(self) -> None:
        self._rows = [_Row()]
        self._row = self._column = 0
        self._final = 0
        """How many of the rows will not change again."""
        self._cursor_hidden = False
        self._has_drawn = False
        """Whether the cursor's row was written since a line feed led to it."""
        self._moved_back = False
        self._cut_off = ""
        self._now = 0.0

    def write(self, text: str, *, settle: bool = False, last: bool = False) -> list[Line]:
        """Add output, and return the lines that are now final. `settle` waits for no nested bar."""
        self._now = time.time()
        text = self._cut_off + text
        cut = _CUT_OFF.search(text, max(0, len(text) - _LONGEST_CUT_OFF))
        self._cut_off = cut[0] if cut else ""
        for index, piece in enumerate(_CONTROL.split(text.removesuffix(self._cut_off))):
            if index % 2:  # `split` puts the controls between the pieces of text.
                self._apply_control(piece)
            elif piece:
                self._put(piece)
        if last:
            while len(self._rows) > self._row and not self._rows[-1].text.strip():
                self._rows.pop()
            self._final = len(self._rows)
        else:
            self._settle(settle)
        final = self._rows[: self._final]
        del self._rows[: self._final]
        self._row, self._final = self._row - self._final, 0
        return [Line(row.text, row.overwritten, row.written_at) for row in final]

    def _put(self, text: str) -> None:
        row = self._rows[self._row]
        if self._moved_back:
            self._erase_from(self._column)
            row.is_bar = True
            if self._has_drawn:  # The display that is being redrawn begins here.
                self._final = self._row
        elif not self._column:
            self._erase_from(0)
        row.text += text
        if row.is_bar:
            self._drop_interrupted_bar(row)
        row.written_at = self._now
        row.is_live |= self._cursor_hidden
        self._column, self._has_drawn, self._moved_back = len(row.text), True, False
        if self._column > _LONGEST_LINE:
            self._line_feed()
            self._final = self._row

    def _drop_interrupted_bar(self, row: _Row) -> None:
        """A `print` lands behind a tqdm bar that is still running, and will be drawn again."""
        bar = _TQDM.search(row.text, 0, _LONGEST_BAR)
        if not bar:
            return
        drawn, printed = row.text[: bar.end()], row.text[bar.end() :]
        # A format of the user's own may go on after the bracket, but not without a gap.
        if printed.strip() and (printed[0] not in " ," or _UNFINISHED.search(drawn)):
            row.text, row.overwritten = printed.lstrip(), drawn
            row.is_bar = row.is_live = False

    def _apply_control(self, control: str) -> None:
        if control == "\n":
            self._line_feed()
        elif control == "\r":
            self._move_to_column(0)
        elif control[0] == "\b":
            self._move_to_column(self._column - len(control))
        elif control in ("\x1b[?25l", "\x1b[?25h"):
            self._cursor_hidden = control.endswith("l")
            if not self._cursor_hidden:  # The display has ended.
                self._final = self._row
        elif control[1] == "[" and control[-1] != "m":
            digits = control[2:-1]
            self._move_or_erase(control[-1], int(digits[:6]) if digits.isdigit() else 0)

    def _move_or_erase(self, command: str, number: int) -> None:
        count = max(number, 1)
        if command in "AF":
            self._move_up(min(count, _MOST_ROWS))
        elif command in "BE":
            for _ in range(min(count, _MOST_ROWS)):
                self._line_feed()
        elif command == "G":
            self._move_to_column(count - 1)
        elif command == "D":
            self._move_to_column(self._column - count)
        elif command == "K":
            self._erase_from(0 if number else self._column)
        elif command == "J" and not number:
            self._erase_from(self._column)
            del self._rows[self._row + 1 :]

    def _move_to_column(self, column: int) -> None:
        self._column, self._moved_back = max(column, 0), True

    def _erase_from(self, column: int) -> None:
        row = self._rows[self._row]
        if row.text[column:].strip():
            row.overwritten = row.text
        row.text = row.text[:column]

    def _line_feed(self) -> None:
        row = self._rows[self._row]
        self._row, self._column = self._row + 1, 0
        self._has_drawn = self._moved_back = False
        if self._row == len(self._rows):
            self._rows.append(_Row())
        if row.text and not (row.is_bar or row.is_live):
            self._final = self._row

    def _move_up(self, count: int) -> None:
        missing = max(0, count - self._row)  # These have been given out, and are drawn anew.
        self._rows[:0] = [_Row() for _ in range(missing)]
        lowest = self._row + missing
        self._row, self._has_drawn = lowest - count, True
        self._move_to_column(0)
        self._final = min(self._final, self._row)
        for row in self._rows[self._row : lowest]:
            row.is_live = True

    def _settle(self, at_once: bool) -> None:
        """Give up waiting for the cursor to come back to the rows above it."""
        self._final = max(self._final, self._row - _MOST_ROWS)
        while self._final < self._row:
            row = self._rows[self._final]
            is_recent = self._now - row.written_at < _SETTLE_SECONDS
            if row.is_live or (row.is_bar and is_recent and not at_once):
                return
            self._final += 1
