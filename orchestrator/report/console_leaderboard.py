"""The leading trials on a console, with as many columns as fit whole."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rich.console import Console, ConsoleOptions, RenderResult
from rich.text import Text

from orchestrator.report.leaderboard import Row, leaderboard
from orchestrator.report.text import plain
from orchestrator.runs.state import JobState

_STYLES = {"running": "cyan", "completed": "green", "stopped": "dim", "pending": "dim"}
_GAP = 2


class _Column:
    def __init__(self, title: str, cells: Sequence[Text], align: Literal["left", "right"]) -> None:
        self.lines = [_cell(title, "bold"), *cells]
        self.width = max(line.cell_len for line in self.lines)
        for line in self.lines:
            line.align(align, self.width)


@dataclass(frozen=True)
class ConsoleLeaderboard:
    trial: _Column
    progress: list[_Column]
    """The status and the steps."""
    metrics: list[_Column]
    """The metrics' columns, with the deciding one first."""
    keys: list[_Column]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        shown = [self.trial, self.metrics[0]]
        room = options.max_width - (self.trial.width + _GAP + self.metrics[0].width)
        for column in [*self.progress, *self.metrics[1:], *self.keys]:
            if _GAP + column.width <= room:
                room -= _GAP + column.width
                shown.append(column)
        every = [self.trial, *self.progress, *self.metrics, *self.keys]
        for cells in zip(*(column.lines for column in every if column in shown), strict=True):
            line = Text(" " * _GAP).join(cells)
            line.rstrip()
            yield line
        if hidden := sum(column not in shown for column in self.keys):
            keys = "key is" if hidden == 1 else "keys are"
            yield Text(f"{hidden} more {keys} in result.json.", "dim")


def console_leaderboard(state: JobState, most: int) -> ConsoleLeaderboard:
    """Draw the best trials, and whichever are running."""
    board = leaderboard(state)
    running = [row for row in board.rows[most:] if row.trial.status == "running"]
    rows = board.rows[:most] + running[:most]
    trials = [row.trial for row in rows]
    metrics = list(state.objectives)
    if rows and rows[0].metric("val/accuracy").text and "val/accuracy" not in metrics:
        metrics.append("val/accuracy")
    statuses = [Text(trial.shown_status, _STYLES.get(trial.status, "red")) for trial in trials]
    return ConsoleLeaderboard(
        trial=_Column("trial", [Text(trial.key) for trial in trials], "right"),
        progress=[
            _Column("status", statuses, "left"),
            _Column("steps", [Text(str(trial.steps)) for trial in trials], "right"),
        ],
        metrics=[
            _Column(name, [_cell(row.metric(name).text) for row in rows], "right")
            for name in metrics
        ],
        keys=_key_columns(board.keys, rows),
    )


def _key_columns(all_keys: Sequence[str], rows: Sequence[Row]) -> list[_Column]:
    """Return the columns of the settings, first those in which the trials differ."""
    keys = [key for key in all_keys if any(row.param(key).text for row in rows)]
    values = {key: [row.param(key).text for row in rows] for key in keys}
    titles = _titles(keys)
    keys.sort(key=lambda key: len(set(values[key])) == 1)
    return [_Column(titles[key], [_cell(value) for value in values[key]], "left") for key in keys]


def _titles(keys: Sequence[str]) -> dict[str, str]:
    """Give each key the shortest ending that no other key has as its title."""
    endings = {}
    for key in keys:
        parts = key.split(".")
        endings[key] = [".".join(parts[start:]) for start in reversed(range(len(parts)))]
    uses = Counter(ending for own in endings.values() for ending in own)
    return {key: next((end for end in endings[key] if uses[end] == 1), key) for key in keys}


def _cell(text: str, style: str = "") -> Text:
    return plain(text.replace("\n", " "), style)
