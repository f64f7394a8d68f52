"""The end of a job's or a trial's log, as far as it lies in the dashboard's folder."""

from typing import NamedTuple

from orchestrator.dashboard.boundary import require_inside
from orchestrator.errors import InputError
from orchestrator.report.job import JobView
from orchestrator.report.logs import log_files, log_tail
from orchestrator.storage import Folder

_MOST_BYTES = 64 << 10


class Log(NamedTuple):
    text: str
    problem: str = ""


def log_of(root: Folder, job: JobView, trial: str | None = None) -> Log:
    """A log that cannot be read is no reason to hide the rest of the page."""
    try:
        for file in log_files(job.run, job.state, trial):
            require_inside(root, file)
        text = log_tail(job.run, job.state, trial, _MOST_BYTES)
    except (InputError, OSError) as error:
        return Log("", f"The log cannot be shown. {error}")
    return Log(text)
