"""What the MLP, FastGRNN and the SSM share: checks of the data, output shapes and padding."""

import torch
from torch import Tensor

from orchestrator import DataInfo, InputError


def check_labelled(model: str, data: DataInfo, *, tokens: bool = False) -> None:
    """Refuse data other than one input tensor for each row, with labels."""
    if data.problem is None:
        raise InputError(
            f"model.name: {model} learns from labels, and this data has none. Set data.target."
        )
    if data.kind in ("tokens", "text") and not tokens:
        raise InputError(
            f"model.name: {model} reads numbers, not tokens. Try ssm, trm or transformers."
        )
    others = sorted(set(data.named_inputs) - {"inputs", "lengths"})
    if others:
        raise InputError(
            f"model.name: {model} reads `inputs` and `lengths`, "
            f"but the data has inputs named {', '.join(others)}."
        )


def output_shape(data: DataInfo) -> tuple[int, ...]:
    """Return the shape of one row's output: logits for each label, or a value for each target."""
    if data.problem == "classification":
        return (*data.label_shape, data.num_classes)
    return data.label_shape or (1,)


def within_lengths(sequences: Tensor, lengths: Tensor) -> Tensor:
    """For [rows, time, ...], return a mask [rows, time] of the steps that are not padding."""
    return torch.arange(sequences.shape[1], device=lengths.device) < lengths[:, None]


def zero_padding(sequences: Tensor, lengths: Tensor | None) -> Tensor:
    """Return [rows, time, ...] with zeros past each row's length, even in place of NaN."""
    if lengths is None:
        return sequences
    padding = ~within_lengths(sequences, lengths)
    return sequences.masked_fill(padding.view(padding.shape + (1,) * (sequences.ndim - 2)), 0)
