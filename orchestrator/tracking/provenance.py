"""The versions and the commit that a job ran with."""

import platform
import subprocess
from importlib import metadata
from pathlib import Path

from orchestrator.config.experiment import Experiment
from orchestrator.references import source_file

_PACKAGES = {"orchestrator": "experiment-orchestrator", "torch": "torch", "ray": "ray"}


def provenance(experiment: Experiment) -> dict[str, str]:
    found = {f"{name}_version": metadata.version(package) for name, package in _PACKAGES.items()}
    found["python_version"] = platform.python_version()
    model = source_file(experiment.model.name)
    if commit := _commit(model.parent if model else Path.cwd()):
        found["git_commit"] = commit
    return found


def _commit(folder: Path) -> str | None:
    """With `-dirty` after it where tracked files have changed."""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() or None
