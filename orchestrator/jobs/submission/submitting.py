"""Checking a command here, and packing it for the cluster."""

import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrator.config import lossless, paths
from orchestrator.config import overrides as overriding
from orchestrator.config.experiment import Experiment
from orchestrator.environment import variables
from orchestrator.errors import InputError
from orchestrator.jobs.preflight import preflight
from orchestrator.jobs.submission.bundle import Bundle
from orchestrator.jobs.submission.client import Jobs
from orchestrator.jobs.submission.packages import requirements
from orchestrator.runs import provenance
from orchestrator.storage import Folder, is_uri
from orchestrator.tracking.uri import tracking_uri


@dataclass(frozen=True)
class Submission:
    action: str
    target: str
    """The experiment, or for `resume` the run folder."""
    overrides: Sequence[str]
    out: str | None
    pip: Sequence[str]
    environment: Mapping[str, str]
    shared: Sequence[str]
    priority: int


def submit(submission: Submission, address: str) -> tuple[Jobs, str]:
    """Returns the cluster's client and the job's id."""
    bundle, environment = Bundle(submission.shared), dict(submission.environment)
    environment.setdefault(provenance.OWNER_VARIABLE, provenance.owner())
    if submission.action == "resume":
        request = _resume_request(submission)
    else:
        with variables(**environment):
            experiment = Experiment.from_file(submission.target, submission.overrides)
        request = _start_request(submission, experiment, bundle)
        if commit := provenance.commit_of(experiment):
            environment[provenance.COMMIT_VARIABLE] = commit
    for name in bundle.left_behind:
        advice = "If the code reads it, run it from a folder that you name with --shared."
        print(f"Warning: {name} is not shipped. {advice}", file=sys.stderr)
    pip = requirements(submission.pip, bundle)
    jobs = Jobs(address)
    with tempfile.TemporaryDirectory() as scratch:
        archive = Path(scratch, "job.zip")
        bundle.write(
            archive, {"action": submission.action, "priority": submission.priority, **request}
        )
        return jobs, jobs.start(archive, pip, environment)


def _start_request(
    submission: Submission, experiment: Experiment, bundle: Bundle
) -> dict[str, Any]:
    out = _lasting(submission.out, "--out")
    if experiment.run:
        bundle.take_project(experiment)
    settings = bundle.take(experiment._json(), out)
    if experiment.tracking and experiment.tracking.uri:
        tracking_uri(experiment.tracking)
    # What only the cluster can read or import, the job checks as it starts.
    code = not (submission.pip or bundle.imports_elsewhere)
    data = not (bundle.reads_elsewhere or bundle.imports_elsewhere)
    preflight(experiment, submission.action, data=data, code=code)
    choices = experiment._written_choices
    return {"out": str(out), "settings": lossless.pack(settings), "choices": choices}


def _resume_request(submission: Submission) -> dict[str, Any]:
    if submission.out:
        raise InputError("--out would have no effect: a resumed job stays in its folder.")
    for key, value in overriding.parse(submission.overrides):
        if paths.anchor(key, value, Path("/here")) != paths.anchor(key, value, Path("/there")):
            raise InputError(
                f"{key}: a resume ships no files. Give a URI, or an absolute path on the cluster."
            )
    out = _lasting(submission.target, "The run folder")
    return {"out": str(out), "overrides": list(submission.overrides)}


def _lasting(location: str | None, what: str) -> Folder:
    if not location or not (is_uri(location) or location.startswith("/")):
        raise InputError(
            f"{what} must outlive the job, whose working directory Ray deletes: give a URI such "
            "as s3://bucket/runs/first, or an absolute path on storage that all nodes share."
        )
    return Folder(location.removeprefix("file://").rstrip("/"))
