"""What a submitted job runs on the cluster, in the folder that its bundle was unpacked to."""

import contextlib
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.config import lossless, paths
from orchestrator.config.experiment import Experiment
from orchestrator.jobs.start import resume, start_job
from orchestrator.jobs.submission.bundle import REQUEST
from orchestrator.runs import layout
from orchestrator.runs.folders import refuse_taken
from orchestrator.runs.result import Result
from orchestrator.storage import Folder


def run_request() -> Result:
    bundle = Path.cwd()
    # Another node on this machine unpacks the bundle anew, from under a process that stands in it.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        request = json.loads((bundle / REQUEST).read_text())
        run = Folder.at(request["out"])
        if request["action"] == "resume":
            return resume(str(run), request["overrides"])
        refuse_taken(run)
        # In the run folder the data is seen by every node, and is still there for a resume.
        (Folder.at(bundle) / layout.INPUTS).copy_to(run / layout.INPUTS)
        experiment = _experiment(request, run, bundle)
        return start_job(request["action"], experiment, str(run), address=None, quiet=False)


def _experiment(request: Mapping[str, Any], run: Folder, bundle: Path) -> Experiment:
    settings = lossless.unpack(request["settings"])
    experiment = Experiment._expanded(paths.anchor("", settings, bundle))
    tracking = experiment.tracking
    if tracking and not tracking.uri and not os.environ.get("MLFLOW_TRACKING_URI"):
        experiment = experiment._with({"tracking.uri": layout.own_store(run)})
    experiment._written_choices = request["choices"]
    return experiment
