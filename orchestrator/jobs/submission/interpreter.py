"""Running a job with the cluster's own Python, which need not be the `python` on its PATH."""

import os
import sys

VARIABLE = "ORCHESTRATOR_JOB_PYTHON"


def note() -> None:
    """Ray calls this in the process that then starts the job's command."""
    os.environ[VARIABLE] = sys.executable
