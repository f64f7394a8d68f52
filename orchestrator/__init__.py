"""Train and sweep PyTorch models on Ray."""

import importlib
from typing import TYPE_CHECKING, Any

from orchestrator import environment, trial
from orchestrator.errors import InputError, OrchestratorError, RunError

if TYPE_CHECKING:
    from orchestrator.api import load, status, sweep, train
    from orchestrator.config.experiment import Experiment
    from orchestrator.datainfo import DataInfo
    from orchestrator.exporting.export import export
    from orchestrator.integrations.transformers import transformers_callback
    from orchestrator.jobs.start import resume
    from orchestrator.runs.result import Result
    from orchestrator.task import Artifact, Prediction, Step, Task
    from orchestrator.training.callbacks import Callback
    from orchestrator.training.updater import Updater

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
    "transformers_callback",
    "trial",
]

# Loaded on first use, so that the command line starts without torch or Ray.
_NAMES_BY_MODULE = {
    "api": ["load", "status", "sweep", "train"],
    "config.experiment": ["Experiment"],
    "datainfo": ["DataInfo"],
    "exporting.export": ["export"],
    "integrations.transformers": ["transformers_callback"],
    "jobs.start": ["resume"],
    "runs.result": ["Result"],
    "task": ["Artifact", "Prediction", "Step", "Task"],
    "training.callbacks": ["Callback"],
    "training.updater": ["Updater"],
}

environment.set_defaults()


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            if not environment.is_posix():
                raise RunError(environment.USE_WSL)
            return getattr(importlib.import_module(f"orchestrator.{module}"), name)
    raise AttributeError(f"module 'orchestrator' has no attribute {name!r}")
