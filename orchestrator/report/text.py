"""Short texts about a job, and users' text made safe for a console."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rich.text import Text

from orchestrator.redact import redact
from orchestrator.runs.display import held_out_names, show
from orchestrator.runs.state import ENDED, JobState
from orchestrator.storage import Folder

PIPE_WIDTH = 200
"""The width of output that goes to no terminal."""


def plain(text: str, style: str = "") -> Text:
    """Return text without markup, and without control characters that would steer a terminal."""
    shown = "".join(c if c.isprintable() or c == "\n" else " " for c in redact(text))
    return Text(shown, style)


def pairs(values: Mapping[str, Any]) -> str:
    return "  ".join(f"{key}={show(value)}" for key, value in values.items())


def scores(metrics: Mapping[str, float], first: str) -> str:
    """Format the validation and test metrics, with the deciding one first."""
    deciding = [name for name in (first, "train/loss") if name in metrics][:1]
    return pairs({name: metrics[name] for name in deciding + held_out_names(metrics)})


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"


def progress(step: int, total: int | None) -> str:
    return f"step {step} of {total}" if total else f"step {step}"


def tally(state: JobState) -> str:
    """Describe progress, as in `7 of 16 trials: 2 completed, 5 stopped` or `step 90 of 450`."""
    if state.kind == "train":
        trial = state.trials.get("0")
        if not trial:
            return "not begun"
        if not trial.total_steps and not trial.points:
            return "no report" if state.runs_program else "not begun"
        return progress(trial.steps, trial.total_steps)
    counts = Counter(trial.shown_status for trial in state.searched)
    shown = (*ENDED, "running", "paused")
    parts = [f"{counts[status]} {status}" for status in shown if counts[status]]
    done = f"{sum(counts[status] for status in ENDED)} of {state.planned} trials"
    repeats = [trial.status in ENDED for trial in state.trials.values() if trial.repeat]
    runs = "runs on further seeds" if state.seeds > 1 else "confirming runs"
    confirming = f"; {sum(repeats)} {runs}" if repeats else ""
    return f"{done}: {', '.join(parts)}{confirming}" if parts else done


def near(folder: Folder) -> str:
    """Return a folder's path, relative to the working directory if it lies below that."""
    if folder.local and folder.local.is_relative_to(Path.cwd()):
        return str(folder.local.relative_to(Path.cwd()))
    return str(folder)
