"""A result as a notebook shows it: a heading and the leading trials, whatever the job's size."""

import json
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

from orchestrator.redact import redact

MOST_ROWS = 10
_MOST_METRICS = 8
_MOST_PARAMS = 12
_LONGEST_TEXT = 80
_LONGEST_LINE = 300
# Notebooks typeset what stands between dollar signs, except in elements of these classes.
_NO_MATH = "tex2jax_ignore mathjax_ignore"


def show(value: Any) -> str:
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() and abs(value) < 1e9 else f"{value:.4g}"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def as_html(
    lines: Sequence[str], rows: Sequence[Mapping[str, Any]], total: int, first: Iterable[str]
) -> str:
    """Render the leading `rows` of `total` trials, with the `first` metrics before the others."""
    parts = [f"<p>{_text(line, _LONGEST_LINE)}</p>" for line in lines]
    if rows:
        reported = dict.fromkeys(name for row in rows for name in row["metrics"])
        leading = [*first, *(name for name in reported if name.startswith(("test", "val", "eval")))]
        metrics = list(dict.fromkeys([*leading, *reported]))
        params = list(dict.fromkeys(key for row in rows for key in row["params"]))
        parts.append(_table(rows, metrics[:_MOST_METRICS], params[:_MOST_PARAMS]))
        if total > len(rows) or len(metrics) > _MOST_METRICS or len(params) > _MOST_PARAMS:
            parts.append("<p><code>to_pandas()</code> has every trial and column.</p>")
    return f'<div class="{_NO_MATH}">{"".join(parts)}</div>'


def _table(rows: Sequence[Mapping[str, Any]], metrics: list[str], params: list[str]) -> str:
    own = ["trial", "status", "steps", "seconds"]
    body = []
    for row in rows:
        cells = [row[name] for name in own]
        cells += [row["metrics"].get(name, "") for name in metrics]
        cells += [row["params"].get(key, "") for key in params]
        body.append(_row("td", cells))
    head = _row("th", [*own, *metrics, *params])
    return f"<table><thead>{head}</thead><tbody>{''.join(body)}</tbody></table>"


def _row(tag: str, cells: Iterable[Any]) -> str:
    inside = "".join(f"<{tag}>{_text(show(cell), _LONGEST_TEXT)}</{tag}>" for cell in cells)
    return f"<tr>{inside}</tr>"


def _text(text: str, longest: int) -> str:
    text = redact(text)
    if len(text) > longest:
        text = f"{text[: longest - 1]}…"
    return escape("".join(letter if letter.isprintable() else " " for letter in text))
