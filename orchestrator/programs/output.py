"""What the code prints: the reports in it, and its log."""

import codecs
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path

from orchestrator.failure import printable
from orchestrator.programs.patterns import Patterns, Printed, SlowPattern
from orchestrator.programs.terminal import Line, Terminal
from orchestrator.redact import without_secrets

TAIL_LINES = 15
_LONGEST_TAIL_LINE = 300


class Output:
    """Passes the lines that a terminal would be left with to the log and the patterns."""

    def __init__(
        self, log: Path, patterns: Mapping[str, str], echo: Callable[[str], None] | None
    ) -> None:
        self._log, self._echo = log, echo
        self._patterns = Patterns(patterns) if patterns else None
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._terminal = Terminal()
        self._tail: deque[str] = deque(maxlen=TAIL_LINES)

    @property
    def tail(self) -> str:
        return "".join(f"{printable(line)[:_LONGEST_TAIL_LINE]}\n" for line in self._tail)

    def add(self, content: bytes, *, settle: bool = False, last: bool = False) -> list[Printed]:
        """Add output and return its reports. `settle` says that no line is being drawn."""
        text = self._decoder.decode(content, last)
        if self._echo and text:
            self._echo(text)
        lines = self._terminal.write(text, settle=settle, last=last)
        if lines:
            self._write_log(lines)
        try:
            return self._reports_in(lines)
        except SlowPattern:
            self._patterns = None  # The trial is ending, and the rest is only for the log.
            raise

    def _write_log(self, lines: list[Line]) -> None:
        logged = without_secrets("\n".join(line.text for line in lines))
        self._tail.extend(filter(str.strip, logged.split("\n")))
        with self._log.open("a", encoding="utf-8") as log:
            log.write(printable(f"{logged}\n"))

    def _reports_in(self, lines: list[Line]) -> list[Printed]:
        if not self._patterns:
            return []
        reports = []
        for line in lines:
            # A bar that was cleared has no say in the scores, but it did tell the step.
            if line.overwritten and not self._patterns.steps_in(line.text):
                steps = self._patterns.steps_in(line.overwritten)
                reports += [Printed({}, step, line.written_at) for step in steps[:1]]
            reports += self._patterns.reports_in(line.text, line.written_at)
        return reports
