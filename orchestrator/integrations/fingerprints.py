"""A cheap way to recognise weights, and so to tell a further stage of training from a new fold."""

from typing import Any

_VALUES_PER_TENSOR = 16
_MOST_TRAINED_TENSORS = 32


def fingerprints(model: Any, *, trained_only: bool) -> list[int]:
    """Hash each tensor, or some of those that training changes. Sharded ones are left out."""
    import torch

    if model is None:
        return []
    tensors = [
        parameter
        for parameter in model.parameters()
        if type(parameter) is torch.nn.Parameter and parameter.is_floating_point()
        if not (parameter.is_meta or parameter.is_sparse)
    ]
    if trained_only:
        tensors = _spread([t for t in tensors if t.requires_grad], _MOST_TRAINED_TENSORS)
    samples = (_spread(tensor.detach().flatten(), _VALUES_PER_TENSOR) for tensor in tensors)
    return [hash(tuple(sample.tolist())) for sample in samples]


def _spread(items: Any, most: int) -> Any:
    return items[:: len(items) // most + 1]
