"""Two cases in which batch norm needs help: a single row, and a recomputed forward pass."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def batch_norms(modules: Iterable[nn.Module]) -> list[nn.Module]:
    return [m for module in modules for m in module.modules() if isinstance(m, _BatchNorm)]


@contextmanager
def allowing_one_row(layers: Iterable[nn.Module]) -> Iterator[None]:
    """One value per channel has no variance, so such an input gets the running statistics."""

    def choose_mode(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        layer.training = inputs[0].numel() > inputs[0].shape[1]

    training = [layer for layer in layers if layer.training]
    hooks = [layer.register_forward_pre_hook(choose_mode) for layer in training]
    try:
        yield
    finally:
        for layer, hook in zip(training, hooks, strict=True):
            hook.remove()
            layer.training = True


@contextmanager
def keeping_statistics(layers: Iterable[nn.Module]) -> Iterator[None]:
    """Forward passes inside leave the running statistics as they were."""
    kept = [(m, name, buffer) for m in layers for name, buffer in m.named_buffers(recurse=False)]
    with torch.no_grad():
        for layer, name, buffer in kept:
            setattr(layer, name, buffer.clone())
    try:
        yield
    finally:
        for layer, name, buffer in kept:
            setattr(layer, name, buffer)
