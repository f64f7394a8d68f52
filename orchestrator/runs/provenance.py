"""Whose a job is, and the versions and the commit that it ran with."""

import getpass
import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path

from orchestrator.config.experiment import Experiment
from orchestrator.config.references import source_file
from orchestrator.environment import VERSION

COMMIT_VARIABLE = "ORCHESTRATOR_JOB_COMMIT"
"""Carries the commit to a submitted job, which has the code but not its repository."""
OWNER_VARIABLE = "ORCHESTRATOR_OWNER"


def owner() -> str:
    """The user's name, unless the variable gives another, as it does in a submitted job."""
    try:
        return os.environ.get(OWNER_VARIABLE) or getpass.getuser()
    except (KeyError, OSError):  # In a container the user may have no name.
        return f"user {os.getuid()}"


def provenance(experiment: Experiment) -> dict[str, str]:
    found = {"orchestrator_version": VERSION, "python_version": platform.python_version()}
    found |= {f"{package}_version": metadata.version(package) for package in ("torch", "ray")}
    if commit := os.environ.get(COMMIT_VARIABLE) or commit_of(experiment):
        found["git_commit"] = commit
    return found


def commit_of(experiment: Experiment) -> str | None:
    """Return the commit of the model's file or the project, with `-dirty` after an edit."""
    file = None if experiment.run else source_file(experiment.model.name)
    folder = file.parent if file else experiment.project or experiment.workdir or Path.cwd()
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() or None
