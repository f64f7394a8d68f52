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
from orchestrator.runs import layout, permissions
from orchestrator.runs.folders import refuse_taken
from orchestrator.runs.result import Result
from orchestrator.runs.set_aside import SetAside
from orchestrator.storage import Folder


def asks_for_queue() -> bool:
    return bool(json.loads(Path(REQUEST).read_text())["action"] == "queue")


def run_request() -> Result:
    bundle = Path.cwd()
    # Another node on this machine unpacks the bundle anew, from under a process that stands in it.
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        request = json.loads((bundle / REQUEST).read_text())
        run = Folder.at(request["out"])
        if request["action"] == "resume":
            return resume(str(run), request["overrides"], priority=request["priority"])
        refuse_taken(run)
        # In the run folder the data is seen by every node, and is still there for a resume.
        _store_inputs(Folder.at(bundle) / layout.INPUTS, run)
        experiment = _experiment(request, run, bundle)
        return start_job(
            request["action"],
            experiment,
            str(run),
            address=None,
            quiet=False,
            priority=request["priority"],
        )


def _store_inputs(inputs: Folder, run: Folder) -> None:
    permissions.make_run_folder(run)
    kept = run / layout.INPUTS
    clashes = set(inputs.files()) & set(kept.files())
    different = [name for name in sorted(clashes) if kept.checksum(name) != inputs.checksum(name)]
    with permissions.private_files(run):
        SetAside(run).move(f"{layout.INPUTS}/{name}" for name in different)
        inputs.copy_to(kept)


def _experiment(request: Mapping[str, Any], run: Folder, bundle: Path) -> Experiment:
    settings = lossless.unpack(request["settings"])
    experiment = Experiment._expanded(paths.anchor("", settings, bundle))
    tracking = experiment.tracking
    if tracking and not tracking.uri and not os.environ.get("MLFLOW_TRACKING_URI"):
        experiment = experiment._with({"tracking.uri": layout.own_store(run)})
    experiment._written_choices = request["choices"]
    return experiment
