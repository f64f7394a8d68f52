"""Looking at a job from outside."""

from orchestrator.runs.journal import read_state
from orchestrator.runs.lock import is_driven
from orchestrator.runs.state import JobState
from orchestrator.storage import Folder


def current_state(run: Folder) -> JobState:
    """A job that its journal leaves running, but that no process drives, was killed."""
    state = read_state(run)
    if state.status == "running" and not is_driven(run):
        state = read_state(run)  # it may have ended just now
        if state.status == "running":
            state.abandon("interrupted")
    return state
