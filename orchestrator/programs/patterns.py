"""Finding numbers in a line of output, by the patterns of `metrics`."""

import math
import re
import time
from collections.abc import Mapping
from typing import NamedTuple

import regex

from orchestrator.errors import InputError

STEP = "step"
"""The key in `metrics` for the script's own count."""

_MOST_SECONDS = 2.0
"""The most CPU time for one line, and for all lines beyond what they are granted."""
_GRANTED_PER_LINE = 0.0002
_GRANTED_SHARE_OF_TIME = 0.1
_LONGEST_NUMBER = 200

_LITERAL_IN_RE = re.compile(r"\\N\{[^}]*\}|\\.|(\{(?!\d*,?\d*\})|(?<=\[):)", re.DOTALL)
_WHOLE = r"\d{1,3}(?:,\d{3})+(?=\.\d|/)|\d{1,3}(?:,\d{3}){2,}|\d+"
"""A lone comma, as in 1,234, may as well be a decimal one."""
_DECIMAL = rf"[-+]?(?:(?:{_WHOLE})(?:\.\d+|\.(?=e))?|\.\d+)(?:e[-+]?\d+)?"
_OPENING = r"""(?:[a-z_][\w.]*\(|[\s(\[{<=:'"*|~])*"""
_NUMBER = re.compile(rf"{_OPENING}({_DECIMAL}|[-+]?(?:nan|inf(?:inity)?))", re.IGNORECASE)
_DENOMINATOR = re.compile(r"\.?\)? ?/ ?(\d{1,3}(?:,\d{3})+|\d+)(?:\.0*)?")
_ENDING = re.compile(r"""\.*(?:$|[\s%;|()\[\]{}>'"*!±]|[,:](?!\d)|,\d+\.|\+/?-)""")
_GROUPED = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")


class Printed(NamedTuple):
    """The patterns that match in one line make one report."""

    metrics: dict[str, float | str]
    """What is no number stays text."""
    step: int | None
    at: float


class SlowPattern(InputError):
    of_every_trial = True


class Patterns:
    def __init__(self, patterns: Mapping[str, str]) -> None:
        self._metrics = [_Pattern(name, text) for name, text in patterns.items() if name != STEP]
        self._step = _Pattern(STEP, patterns[STEP]) if STEP in patterns else None

    def reports_in(self, line: str, at: float) -> list[Printed]:
        found = {pattern.name: pattern.find_all(line) for pattern in self._metrics}
        steps = self.steps_in(line)
        count = max(map(len, found.values()), default=0)
        if not count:
            return [Printed({}, steps[0], at)] if steps else []
        reports = []
        for index in range(count):
            metrics = {
                name: read_number(texts[index])
                for name, texts in found.items()
                if index < len(texts)
            }
            step = steps[index] if index < len(steps) else None
            reports.append(Printed(metrics, step, at))
        return reports

    def steps_in(self, line: str) -> list[int]:
        steps = map(read_step, self._step.find_all(line)) if self._step else ()
        return [step for step in steps if step is not None]


class _Pattern:
    """A pattern with a time limit. It uses `regex`, since `re` cannot be interrupted."""

    def __init__(self, name: str, text: str) -> None:
        self.name, self._text = name, text
        # To `regex`, `{e}` would ask for a fuzzy match and `[[:alpha:]]` for a POSIX class.
        plain = _LITERAL_IN_RE.sub(lambda match: "\\" + match[1] if match[1] else match[0], text)
        self._compiled = regex.compile(plain, regex.VERSION0)
        self._seconds_left = _MOST_SECONDS
        self._used_at = time.monotonic()

    def find_all(self, line: str) -> list[str]:
        began = time.thread_time()
        try:
            # It keeps the GIL, since getting that back from a training loop takes milliseconds.
            found: list[str] = self._compiled.findall(line, timeout=_MOST_SECONDS, concurrent=False)
        except (TimeoutError, MemoryError):
            raise self._too_slow(line) from None
        now = time.monotonic()
        granted = _GRANTED_PER_LINE + _GRANTED_SHARE_OF_TIME * (now - self._used_at)
        self._seconds_left = min(_MOST_SECONDS, self._seconds_left + granted)
        self._seconds_left -= time.thread_time() - began
        self._used_at = now
        if self._seconds_left < 0:
            raise self._too_slow(line)
        return found

    def _too_slow(self, line: str) -> SlowPattern:
        return SlowPattern(
            f"metrics.{self.name}: '{self._text}' takes too long on a line of {len(line):,} "
            "characters. Begin it with fixed text, and put no repetition inside another."
        )


def read_number(text: str) -> float | str:
    """Return the number that captured text begins with, or else the text itself."""
    try:
        return float(text)
    except ValueError:
        text = text[:_LONGEST_NUMBER]
    plain = text.replace("\N{MINUS SIGN}", "-")
    number = _NUMBER.match(plain)
    if not number:
        return text
    value, end = float(number[1].replace(",", "")), number.end()
    if below := _DENOMINATOR.match(plain, end):
        total, end = int(below[1].replace(",", "")), below.end()
        if not (total and value.is_integer()):  # Such as a pair of losses, 0.31/0.42.
            return text
        value /= total
    return value if _ENDING.match(plain, end) else text


def read_step(text: str) -> int | None:
    """Read a step from captured text. `3/10` is step 3, and so is epoch 2.5."""
    count = _GROUPED.sub("", text[:_LONGEST_NUMBER]).partition("/")[0]
    number = read_number(count)
    if isinstance(number, str) or not 0 <= number < 2**63:
        return None
    return math.ceil(number)
