"""The rule that the dashboard touches nothing outside its folder, and reading logs under it."""

import os
from pathlib import Path
from typing import NamedTuple

from orchestrator.errors import InputError
from orchestrator.report.job import JobView
from orchestrator.report.logs import log_files, log_tail
from orchestrator.storage import Folder

_MOST_BYTES = 64 << 10


def is_inside(root: Folder, path: Folder) -> bool:
    """Return whether a path is still below the root once its symbolic links are followed."""
    if not (root.local and path.local):
        return True  # An object store has no links.
    return Path(os.path.realpath(path.local)).is_relative_to(root.local)


def require_inside(root: Folder, path: Folder) -> None:
    if not is_inside(root, path):
        raise InputError(f"{path} is a link that leads out of the dashboard's folder.")


class Log(NamedTuple):
    text: str
    problem: str = ""


def log_of(root: Folder, job: JobView, trial: str | None = None) -> Log:
    """Read the end of a log. One that cannot be read does not hide the rest of the page."""
    try:
        for file in log_files(job.run, job.state, trial):
            require_inside(root, file)
        text = log_tail(job.run, job.state, trial, _MOST_BYTES)
    except (InputError, OSError) as error:
        return Log("", f"The log cannot be shown. {error}")
    return Log(text)
