"""The lists that `orchestrator runs` and `orchestrator queue` print."""

from collections.abc import Mapping, Sequence
from typing import Any

from rich.cells import cell_len

from orchestrator.report.text import near, plain
from orchestrator.runs.display import show
from orchestrator.runs.listing import Entry
from orchestrator.storage import Folder


def run_lines(entries: Sequence[Entry], root: Folder) -> list[str]:
    """Return a line for each run. None is folded, so that a folder can be found and copied."""
    if not entries:
        return [_one_line(f"There are no runs in {near(root)}.")]
    rows = [["folder", "status", "metric", "score"]]
    for entry in entries:
        score = "" if entry.score is None else show(entry.score)
        last = "  ".join(filter(None, [entry.error or score, entry.reason]))
        rows.append([near(entry.run), entry.status, entry.metric or "", last])
    return _aligned(rows)


def queue_lines(jobs: Sequence[Mapping[str, Any]]) -> list[str]:
    if not jobs:
        return ["No job is running or waiting."]
    rows = [["folder", "status", "owner", "priority", "slots", "wanted", ""]]
    for job in jobs:
        counts = [str(job[name]) for name in ("priority", "slots", "wanted")]
        folder = near(Folder(job["folder"]))
        rows.append([folder, job["status"], job["owner"], *counts, job["reason"] or ""])
    return _aligned(rows)


def _aligned(rows: list[list[str]]) -> list[str]:
    rows = [[_one_line(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(_padded, row, widths)).rstrip() for row in rows]


def _one_line(text: str) -> str:
    return plain(text).plain.replace("\n", " ")


def _padded(text: str, width: int) -> str:
    return text + " " * (width - cell_len(text))
