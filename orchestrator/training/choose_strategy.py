"""Choosing the strategy that `scaling.strategy` names.

This is not in `strategy.py`, which `fsdp.py` imports. FSDP is imported only when it is chosen.
"""

import torch

from orchestrator.config.experiment import Experiment
from orchestrator.task import Task
from orchestrator.training.distributed import ProcessGroup
from orchestrator.training.strategy import Strategy


def strategy_for(
    experiment: Experiment, task: Task, group: ProcessGroup, device: torch.device
) -> Strategy:
    """Put the task on its device. Outside a process group there is nobody to share it with."""
    if experiment.scaling.strategy == "fsdp":
        from orchestrator.training import fsdp

        fsdp.refuse_unsuited(task)
        if torch.distributed.is_initialized():
            return fsdp.FSDPStrategy(task, group, device)
    return Strategy(task, group, device)
