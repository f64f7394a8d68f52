"""Asking a job to stop through its folder, which is all that two terminals may have in common.

A request is an empty file. The job deletes it once it has acted on it.
"""

from orchestrator.storage import Folder

FOLDER = ".stop"
_JOB, _TRIAL = "job", "trial-"


def ask(run: Folder, trial: str | None) -> None:
    """For one trial, or with None for the whole job."""
    (run / FOLDER).write(_name(trial), b"")


def pending(run: Folder) -> list[str | None]:
    """Trials first, so that they are stopped even if the job is about to end."""
    names = (run / FOLDER).names()
    trials = [name.removeprefix(_TRIAL) for name in names if name.startswith(_TRIAL)]
    return [*trials, *[None] * (_JOB in names)]


def remove(run: Folder, trial: str | None) -> None:
    (run / FOLDER).remove(_name(trial))


def clear(run: Folder) -> None:
    """For a process that takes a job over: what is there was meant for an earlier one."""
    for trial in pending(run):
        remove(run, trial)


def _name(trial: str | None) -> str:
    return _JOB if trial is None else _TRIAL + trial
