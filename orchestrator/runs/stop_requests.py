"""Asking a job to stop through its folder, which is all that two terminals may have in common.

A request is an empty file. The job deletes it once it has acted on it.
"""

from orchestrator.storage import Folder

FOLDER = ".stop"
_JOB, _TRIAL = "job", "trial-"


def ask(run: Folder, trial: str | None) -> None:
    """Request the stop of one trial, or with None of the whole job."""
    (run / FOLDER).write(_name(trial), b"")


def pending(run: Folder) -> list[str | None]:
    """Return the requests. Trials come first, so that they stop even if the job is to end."""
    names = (run / FOLDER).names()
    requests: list[str | None] = [
        name.removeprefix(_TRIAL) for name in names if name.startswith(_TRIAL)
    ]
    if _JOB in names:
        requests.append(None)
    return requests


def remove(run: Folder, trial: str | None) -> None:
    (run / FOLDER).remove(_name(trial))


def clear(run: Folder) -> None:
    """Remove the requests that were meant for an earlier process of the job."""
    for trial in pending(run):
        remove(run, trial)


def _name(trial: str | None) -> str:
    return _JOB if trial is None else _TRIAL + trial
