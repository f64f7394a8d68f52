"""`status --watch`: following, through its folder, a job that another process runs."""

import time
from collections.abc import Iterator

from rich.console import Console
from rich.live import Live

from orchestrator.report.summary import summary
from orchestrator.runs.journal import Follower, current_state
from orchestrator.runs.lock import is_driven
from orchestrator.runs.state import JobState
from orchestrator.storage import Folder

_PAUSE_SECONDS = 1.0
_PRINT_SECONDS = 10


def follow(run: Folder, console: Console) -> JobState:
    """Shows the job until its process has ended, and returns its last state."""
    if console.is_terminal and not console.is_dumb_terminal:
        with Live(console=console, auto_refresh=False, transient=True) as live:
            for state in _while_running(run):
                live.update(summary(state, run), refresh=True)
    else:
        due, shown = 0.0, None
        for state in _while_running(run):
            if state.updated != shown and time.monotonic() >= due:
                console.print(summary(state, run), "")
                due, shown = time.monotonic() + _PRINT_SECONDS, state.updated
    return current_state(run)


def _while_running(run: Folder) -> Iterator[JobState]:
    """Yield the state while the job is live. Its lock is held a little longer at both ends."""
    follower = Follower(run)
    while is_driven(run):
        state = follower.catch_up()
        if state.is_live:
            yield state
        time.sleep(_PAUSE_SECONDS)
