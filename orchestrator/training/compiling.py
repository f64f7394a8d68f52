"""`train.compile`. Only the training step is compiled: the model and its names stay plain."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from orchestrator.config.train import TrainConfig
from orchestrator.task import Batch, Step

StepFunction = Callable[[Batch], Step]


def compile_step(
    step: StepFunction, train: TrainConfig, device: torch.device, notice: Callable[[str], None]
) -> StepFunction:
    if not train.compile:
        return step
    if train.compile == "cuda_graphs":
        if device.type == "cuda" and train.grad_accum_steps == 1:
            return _graphed(torch.compile(step, mode="reduce-overhead"))
        why = (
            "a replay would overwrite the gradients that train.grad_accum_steps adds up"
            if device.type == "cuda"
            else "this worker has no CUDA device"
        )
        notice(f"train.compile: the model is compiled, but runs without CUDA graphs, as {why}.")
    return torch.compile(step)


def _graphed(compiled: StepFunction) -> StepFunction:
    """A replay overwrites the outputs of the one before, and the meter still holds those."""

    def step(batch: Batch) -> Step:
        torch.compiler.cudagraph_mark_step_begin()
        result = compiled(batch)
        metrics = {name: _copy(metric) for name, metric in result.metrics.items()}
        return Step(result.loss.clone(), metrics, _copy(result.count))

    return step


def _copy(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_copy, value))
    return value.clone() if isinstance(value, Tensor) else value
