"""Train and sweep PyTorch models on Ray."""

import importlib
from typing import TYPE_CHECKING, Any

from orchestrator import environment
from orchestrator.errors import InputError, OrchestratorError, RunError

if TYPE_CHECKING:
    from orchestrator.api import load, resume, status, sweep, train
    from orchestrator.config.experiment import Experiment
    from orchestrator.datainfo import DataInfo
    from orchestrator.exporting.export import export
    from orchestrator.runs.result import Result
    from orchestrator.task import Artifact, Prediction, Step, Task
    from orchestrator.training.callbacks import Callback
    from orchestrator.training.update import Updater

__version__ = environment.VERSION

__all__ = [
    "Artifact",
    "Callback",
    "DataInfo",
    "Experiment",
    "InputError",
    "OrchestratorError",
    "Prediction",
    "Result",
    "RunError",
    "Step",
    "Task",
    "Updater",
    "export",
    "load",
    "resume",
    "status",
    "sweep",
    "train",
]

# Loaded on first use, so that the command line starts without torch or Ray.
_HOMES = {
    "Artifact": "task",
    "Callback": "training.callbacks",
    "DataInfo": "datainfo",
    "Experiment": "config.experiment",
    "Prediction": "task",
    "Result": "runs.result",
    "Step": "task",
    "Task": "task",
    "Updater": "training.update",
    "export": "exporting.export",
    "load": "api",
    "resume": "api",
    "status": "api",
    "sweep": "api",
    "train": "api",
}

environment.set_defaults()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'orchestrator' has no attribute {name!r}")
    return getattr(importlib.import_module(f"orchestrator.{_HOMES[name]}"), name)
