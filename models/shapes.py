"""What the models that read numbers and learn from labels need to know of their data."""

import torch
from torch import Tensor

from orchestrator import DataInfo, InputError


def check_labelled_numbers(model: str, data: DataInfo) -> None:
    """Refuse data other than one tensor of numbers for each row, with labels."""
    if data.problem is None:
        raise InputError(f"model.name: {model} learns from labels, and this data has none.")
    if data.kind == "tokens":
        raise InputError(f"model.name: {model} reads numbers, not tokens. Try trm.")
    others = sorted(set(data.named_inputs) - {"inputs", "lengths"})
    if others:
        raise InputError(
            f"model.name: {model} reads `inputs` and `lengths`, "
            f"but the data has inputs named {', '.join(others)}."
        )


def output_shape(data: DataInfo) -> tuple[int, ...]:
    """Of one row's output: logits for each label, or a value for each target."""
    if data.problem == "classification":
        return (*data.label_shape, data.num_classes)
    return data.label_shape or (1,)


def zero_padding(sequences: Tensor, lengths: Tensor | None) -> Tensor:
    """[rows, time, ...] with zeros past each row's length, whatever lay there, even NaN."""
    if lengths is None:
        return sequences
    past_end = torch.arange(sequences.shape[1], device=lengths.device) >= lengths[:, None]
    return sequences.masked_fill(past_end[(..., *[None] * (sequences.ndim - 2))], 0)
