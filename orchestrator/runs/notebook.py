"""A result as a notebook shows it: a heading and the top of the leaderboard."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape

from orchestrator.redact import redact
from orchestrator.runs.display import show
from orchestrator.runs.leaderboard import Leaderboard, leaderboard
from orchestrator.runs.state import JobState

_MOST_ROWS = 10
_MOST_METRICS = 8
_MOST_PARAMS = 12
_LONGEST_TEXT = 80
_LONGEST_LINE = 300
# Notebooks typeset what stands between dollar signs, except in elements of these classes.
_NO_MATH = "tex2jax_ignore mathjax_ignore"


def leaders(state: JobState, metrics_by_trial: Mapping[str, dict[str, float]]) -> Leaderboard:
    """Cut the leaderboard down to the winner and the leaders among the given trials.

    A notebook has room for all their metrics, such as the test scores. Those are left out with
    `sweep.seeds`, where one run's values would be mistaken for means.
    """
    board = leaderboard(state)
    rows = [row for row in board.rows if row.trial.key in metrics_by_trial]
    if state.winner:
        winner = str(state.trials[state.winner].number)
        rows.sort(key=lambda row: row.trial.key != winner)
    rows = rows[:_MOST_ROWS]
    if state.seeds == 1:
        rows = [row._replace(metrics=metrics_by_trial[row.trial.key]) for row in rows]
    reported = [name for row in rows for name in row.metrics]
    held_out = [name for name in reported if name.startswith(("test", "val", "eval"))]
    metrics = list(dict.fromkeys([*board.metrics, *held_out, *reported]))
    return Leaderboard(metrics, board.keys, rows)


def as_html(lines: Sequence[str], board: Leaderboard, total: int) -> str:
    """Render the lines of a heading, and the leaders of `total` trials."""
    parts = [f"<p>{_text(line, _LONGEST_LINE)}</p>" for line in lines]
    if board.rows:
        shown = Leaderboard(board.metrics[:_MOST_METRICS], board.keys[:_MOST_PARAMS], board.rows)
        parts.append(_table(shown))
        if total > len(shown.rows) or shown.columns != board.columns:
            parts.append("<p><code>to_pandas()</code> has every trial and column.</p>")
    return f'<div class="{_NO_MATH}">{"".join(parts)}</div>'


def _table(board: Leaderboard) -> str:
    body = []
    for row in board.rows:
        trial = row.trial
        cells = [trial.key, trial.status, str(trial.steps), show(round(trial.seconds, 3))]
        cells += [cell.text for cell in board.cells(row)]
        body.append(_row("td", cells))
    head = _row("th", ["trial", "status", "steps", "seconds", *board.columns])
    return f"<table><thead>{head}</thead><tbody>{''.join(body)}</tbody></table>"


def _row(tag: str, cells: Iterable[str]) -> str:
    inside = "".join(f"<{tag}>{_text(cell, _LONGEST_TEXT)}</{tag}>" for cell in cells)
    return f"<tr>{inside}</tr>"


def _text(text: str, longest: int) -> str:
    text = redact(text)
    if len(text) > longest:
        text = f"{text[: longest - 1]}…"
    return escape("".join(letter if letter.isprintable() else " " for letter in text))
