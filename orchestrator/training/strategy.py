"""How the workers of a run share a model."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from orchestrator.checkpoint.checkpoints import Checkpoint
from orchestrator.checkpoint.weights import load_weights, weights_of
from orchestrator.task import Batch, Task
from orchestrator.training.build import own_module
from orchestrator.training.ddp import Reducer
from orchestrator.training.distributed import ProcessGroup
from orchestrator.training.evaluation import CompiledStep, evaluate

T = TypeVar("T")


class Strategy:
    """Each worker has the whole model: one device, or DDP. Every worker makes the same calls."""

    reducer: Reducer | None = None
    """None leaves it to the `Updater`, which takes DDP."""

    sharded = False

    def __init__(self, task: Task, group: ProcessGroup, device: torch.device) -> None:
        self._task = task.to(device)
        self._group = group

    def trained(self, parameter: Tensor) -> Tensor:
        """Return what this worker's optimizer updates of a parameter."""
        return parameter

    def evaluate(
        self, task: Task, batches: Iterable[Batch], compiled: CompiledStep | None = None
    ) -> dict[str, float]:
        return evaluate(task, batches, group=self._group, compiled=compiled)

    def local_weights(self, task: Task) -> dict[str, Tensor]:
        """Return this worker's part of the weights."""
        return weights_of(own_module(task))

    def with_full_weights(
        self, task: Task, without: Iterable[str], use: Callable[[Any], T]
    ) -> T | None:
        """Call `use` with all the weights on rank 0, and return its result there."""
        if self._group.rank != 0:
            return None
        return use(_without(self.local_weights(task), without))

    def state(self, optimizer: Optimizer, without: Iterable[str]) -> dict[str, Any]:
        """Return the weights and the optimizer's state, for a checkpoint."""
        weights = _without(self.local_weights(self._task), without)
        return {"model": weights, "optimizer": optimizer.state_dict()}

    def read(self, checkpoint: Checkpoint) -> dict[str, Any]:
        return checkpoint.state()

    def load(self, weights: Mapping[str, Any]) -> None:
        load_weights(own_module(self._task), weights, "the checkpoint")


def _without(weights: Mapping[str, T], names: Iterable[str]) -> dict[str, T]:
    left_out = set(names)
    return {name: value for name, value in weights.items() if name not in left_out}
