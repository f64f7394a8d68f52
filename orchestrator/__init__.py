"""Train and sweep PyTorch models on Ray."""

import importlib
from typing import TYPE_CHECKING, Any

from orchestrator.errors import InputError, OrchestratorError, RunError

if TYPE_CHECKING:
    from orchestrator.datainfo import DataInfo
    from orchestrator.task import Artifact, Prediction, Step, Task

__all__ = [
    "Artifact",
    "DataInfo",
    "InputError",
    "OrchestratorError",
    "Prediction",
    "RunError",
    "Step",
    "Task",
]

# Loaded on first use, so that the command line starts without torch or Ray.
_HOMES = {
    "Artifact": "task",
    "DataInfo": "datainfo",
    "Prediction": "task",
    "Step": "task",
    "Task": "task",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'orchestrator' has no attribute {name!r}")
    return getattr(importlib.import_module(f"orchestrator.{_HOMES[name]}"), name)
