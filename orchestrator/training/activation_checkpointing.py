"""Activation checkpointing: keep each segment's input, and recompute the rest going backward."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from orchestrator.task import Task
from orchestrator.training.batch_norm import batch_norms, keeping_statistics
from orchestrator.training.module_task import ModuleTask


class ActivationCheckpointing:
    """Replaces `forward` on the stacks themselves, so that no parameter changes its name."""

    def __init__(self, task: Task, size: int) -> None:
        self.called = False
        stacks = _stacks(task.module) if isinstance(task, ModuleTask) else task.checkpoint_layers()
        for stack in stacks:
            if isinstance(stack, nn.Sequential):
                self._cut(stack, size)
            else:  # The model runs this loop itself, so a segment can only be one layer.
                for layer in stack:
                    layer.forward = partial(self._recomputed, layer.forward, batch_norms([layer]))

    def _cut(self, stack: nn.Sequential, size: int) -> None:
        layers = list(stack)
        parts = [layers[start : start + size] for start in range(0, len(layers), size)]
        segments = [partial(self._recomputed, partial(_run, p), batch_norms(p)) for p in parts]
        stack.forward = partial(_run, segments)  # type: ignore[method-assign]

    def _recomputed(
        self, forward: Callable[..., Any], norms: list[nn.Module], /, *args: Any, **kwargs: Any
    ) -> Any:
        self.called = True
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        options: dict[str, Any] = {}
        if norms and not torch.compiler.is_compiling():
            options["context_fn"] = lambda: (nullcontext(), keeping_statistics(norms))
        return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, **options)


def _run(layers: Sequence[Callable[[Any], Any]], value: Any) -> Any:
    if getattr(layers[0], "inplace", False):
        value = value.clone()  # The input is needed again, unchanged.
    for layer in layers:
        value = layer(value)
    return value


def _stacks(module: nn.Module) -> Iterator[nn.Sequential | nn.ModuleList]:
    """Yield the outermost stacks of a plain module."""
    plain = type(module).forward in (nn.Sequential.forward, nn.ModuleList.forward)
    if isinstance(module, nn.Sequential | nn.ModuleList) and len(module) and plain:
        yield module
    else:
        for child in module.children():
            yield from _stacks(child)
