"""What the code prints: the reports in it, and its log."""

import codecs
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from orchestrator.failure import printable
from orchestrator.redact import without_secrets

TAIL_LINES = 15
_LONGEST_LINE = 2**20
_COLOURS = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")

Report = dict[str, float | None]


class Output:
    """The log gets each line as a terminal would have left it, but without secrets."""

    def __init__(
        self, log: Path, patterns: Mapping[str, str], echo: Callable[[str], None] | None
    ) -> None:
        self._log, self._patterns, self._echo = log, patterns, echo
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._partial = self._shown = ""
        self._in_this_line: list[Report] = []
        self._tail: deque[str] = deque(maxlen=TAIL_LINES)

    @property
    def tail(self) -> str:
        return "".join(f"{printable(line)[:300]}\n" for line in self._tail)

    def add(self, content: bytes, *, last: bool = False) -> list[Report]:
        """Returns the new reports. A progress bar that redraws the same numbers makes one."""
        text = self._decoder.decode(content, last)
        if self._echo and text:
            self._echo(text)
        text = self._partial + text
        if (last and (text or self._shown)) or len(self._partial) > _LONGEST_LINE:
            text = text.removesuffix("\n") + "\n"
        *pieces, self._partial = re.split(r"([\r\n])", text)
        lines, reports = [], []
        for piece, end in zip(pieces[::2], pieces[1::2], strict=True):
            plain = _COLOURS.sub("", piece)
            self._shown = plain or self._shown
            if (found := list(_reports_in(plain, self._patterns))) and found != self._in_this_line:
                reports += found
                self._in_this_line = found
            if end == "\n":
                lines.append(self._shown)
                self._shown, self._in_this_line = "", []
        if lines:
            logged = without_secrets("\n".join(lines))
            self._tail.extend(filter(str.strip, logged.split("\n")))
            with self._log.open("a", encoding="utf-8") as log:
                log.write(printable(f"{logged}\n"))
        return reports


def _reports_in(line: str, patterns: Mapping[str, str]) -> Iterator[Report]:
    """The patterns that match in one line make one report."""
    found = {name: re.findall(pattern, line) for name, pattern in patterns.items()}
    for place in range(max(map(len, found.values()), default=0)):
        yield {name: _number(own[place]) for name, own in found.items() if own[place:]}


def _number(text: str) -> float | None:
    try:
        return float(text.removeprefix("tensor").lstrip("([='\"").rstrip(",;.%|)]}'\""))
    except ValueError:
        return None
