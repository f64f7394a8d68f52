"""What a submitted job runs on the cluster, in the folder that its bundle was unpacked to."""

import contextlib
import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator import api
from orchestrator.config import lossless, paths
from orchestrator.config.experiment import Experiment
from orchestrator.remote.bundle import REQUEST
from orchestrator.storage import Folder
from orchestrator.tracking import layout
from orchestrator.tracking.folders import refuse_taken
from orchestrator.tracking.mlflow_uri import store_in
from orchestrator.tracking.result import Result


def run_request() -> Result:
    bundle = Path.cwd()
    # Another node on this machine unpacks the bundle anew, from under a process that stands in it.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        return _run(json.loads((bundle / REQUEST).read_text()), bundle)


def _run(request: Mapping[str, Any], bundle: Path) -> Result:
    run = Folder.at(request["out"])
    if request["action"] == "resume":
        return api.resume(str(run), request["overrides"])
    refuse_taken(run)
    # In the run folder the data is seen by every node, and is still there for a resume.
    (Folder.at(bundle) / layout.INPUTS).copy_to(run / layout.INPUTS)
    start = api.sweep if request["action"] == "sweep" else api.train
    return start(_experiment(request, run, bundle), str(run))


def _experiment(request: Mapping[str, Any], run: Folder, bundle: Path) -> Experiment:
    settings = lossless.unpack(request["settings"])
    experiment = Experiment._checked(paths.anchor("", settings, bundle))
    tracking = experiment.tracking
    if tracking and not tracking.uri and not os.environ.get("MLFLOW_TRACKING_URI"):
        experiment = experiment._with({"tracking.uri": store_in(run)})
    experiment._written_choices = request["choices"]
    return experiment
