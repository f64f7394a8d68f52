"""An ablation table for a console, a spreadsheet, Markdown and LaTeX. Users' text stays text."""

import csv
import html
import io
import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rich.cells import cell_len, set_cell_size

from orchestrator.redact import redact
from orchestrator.report.ablation import Ablation

_GAP = "  "
_FORMULA = re.compile(r"\s*[-+=@]")
_MARKDOWN = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])")
"""An underscore between two letters is no emphasis."""
_MARKDOWN_LIST = re.compile(r"^(\s*\d*)([-+.)])(?= )")
_TEX_HEADING = "% Written by `orchestrator table`."
_TEX = {
    **{letter: f"\\{letter}" for letter in "&%$#_{}"},
    # After the `\\` of the row before, these would be read as its options.
    **{letter: f"{{{letter}}}" for letter in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "±": r"$\pm$",
}


def as_lines(table: Ablation, width: int) -> list[str]:
    """Align the columns. Those that do not fit follow in further blocks, beside the names again."""
    rows = [[_one_line(cell) for cell in row] for row in [table.columns, *table.rows()]]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    blocks: list[list[int]] = [[0, 1]]
    for column in range(2, len(widths)):
        if sum(widths[index] + len(_GAP) for index in blocks[-1]) + widths[column] > width:
            blocks.append([0])
        blocks[-1].append(column)
    lines = []
    for block in blocks:
        for row in rows:
            lines.append(_GAP.join(set_cell_size(row[i], widths[i]) for i in block).rstrip())
        lines.append("")
    return [*lines, *map(_one_line, table.notes)]


def as_csv(table: Ablation) -> str:
    """Give each metric two columns, with all their digits."""
    keys = list(dict.fromkeys(key for group in table.groups for key in group.params))
    scores = [(metric, part) for metric in table.metrics for part in ("mean", "std")]
    titles = [f"{metric} {part}" for metric, part in scores]
    rows: list[list[Any]] = [["name", "runs", "status", *keys, *titles, "tied_with"]]
    for group in table.groups:
        row: list[Any] = [group.name, group.counted, group.status]
        row += [group.params.get(key) for key in keys]
        row += [group.metrics.get(metric, {}).get(part) for metric, part in scores]
        rows.append([*row, "; ".join(group.tied_with or ())])
    text = io.StringIO()
    csv.writer(text).writerows([_csv_cell(value) for value in row] for row in rows)
    return text.getvalue()


def as_markdown(table: Ablation) -> str:
    rows = [[_markdown(cell) for cell in row] for row in [table.columns, *table.rows()]]
    rows.insert(1, [":--" if side == "l" else "--:" for side in _alignment(table)])
    lines = [f"| {' | '.join(row)} |" for row in rows]
    for note in table.notes:
        lines += ["", _MARKDOWN_LIST.sub(r"\1\\\2", _markdown(note))]
    return "\n".join(lines) + "\n"


def as_tex(table: Ablation) -> str:
    """Write a `tabular` that needs no package. The notes follow as comments, for the caption."""
    head, *body = (_tex_row(row) for row in [table.columns, *table.rows()])
    lines = [_TEX_HEADING, rf"\begin{{tabular}}{{{_alignment(table)}}}"]
    lines += [r"\hline", head, r"\hline", *body, r"\hline", r"\end{tabular}"]
    lines += [f"% {_tex(note)}" for note in table.notes]
    return "\n".join(lines) + "\n"


class Format(NamedTuple):
    write: Callable[[Ablation], str]
    mark: bytes
    """What shows that a file is an earlier table, which may be replaced."""


FORMATS = {
    ".csv": Format(as_csv, b"name,runs,status,"),
    ".md": Format(as_markdown, b"| name | runs |"),
    ".tex": Format(as_tex, _TEX_HEADING.encode()),
}


def _alignment(table: Ablation) -> str:
    return "lr" + "l" * len(table.keys) + "r" * len(table.metrics)


def _one_line(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in redact(text))


def _csv_cell(value: Any) -> Any:
    """Escape a cell that starts like a formula, which a spreadsheet runs even in quotes."""
    if value is None or type(value) in (int, float):
        return value
    text = redact(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    return f"'{text}" if _FORMULA.match(text) else text


def _markdown(text: str) -> str:
    return html.escape(_MARKDOWN.sub(r"\\\g<0>", _one_line(text)), quote=False)


def _tex_row(cells: Sequence[str]) -> str:
    return " & ".join(map(_tex, cells)) + r" \\"


def _tex(text: str) -> str:
    escaped = "".join(_TEX.get(letter, letter) for letter in _one_line(text))
    return re.sub(r"-(?=-)", "-{}", escaped)  # Two hyphens would become a dash.
