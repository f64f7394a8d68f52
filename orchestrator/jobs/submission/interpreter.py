"""Running a job with the cluster's own Python, which need not be the `python` on its PATH.

A job's archive has this file as `sitecustomize.py`. Ray puts the archive on the PYTHONPATH of the
process that starts the job's command, so that process runs it first.
"""

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path

VARIABLE = "ORCHESTRATOR_JOB_PYTHON"

if __name__ == "sitecustomize":
    os.environ[VARIABLE] = sys.executable
    # The cluster's own file of this name, which this one hides, runs as well.
    others = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
    if (hidden := importlib.machinery.PathFinder.find_spec(__name__, others)) and hidden.loader:
        hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
