"""The versions and the commit that a job ran with."""

import os
import platform
import subprocess
from importlib import metadata
from pathlib import Path

from orchestrator.config.model import ModelConfig
from orchestrator.config.references import source_file
from orchestrator.environment import VERSION

COMMIT_VARIABLE = "ORCHESTRATOR_JOB_COMMIT"
"""Carries the commit to a submitted job, which has the code but not its repository."""


def provenance(model: ModelConfig) -> dict[str, str]:
    found = {"orchestrator_version": VERSION, "python_version": platform.python_version()}
    found |= {f"{package}_version": metadata.version(package) for package in ("torch", "ray")}
    if commit := os.environ.get(COMMIT_VARIABLE) or commit_of(model):
        found["git_commit"] = commit
    return found


def commit_of(model: ModelConfig) -> str | None:
    """Of the model's file, or else of this folder; `-dirty` where tracked files have changed."""
    file = source_file(model.name)
    folder = file.parent if file else Path.cwd()
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=10)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.strip() or None
