"""A selective state-space model, for forecasting and for labelling sequences or their steps."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator import DataInfo, InputError, Prediction, Step, Task
from orchestrator.task import Batch

from .checks import check_counts, check_fraction
from .shapes import check_labelled, output_shape, within_lengths, zero_padding
from .ssm_block import Block
from .ssm_forecast import Forecaster


class SelectiveSSM(Task):
    """The data decides the task.

    A series is forecast; `patch_size`, `per_channel` and `normalize_windows` are for that alone.
    Labels with a time axis make it sequence to sequence. Other labels belong to the whole row.
    """

    def __init__(
        self,
        data: DataInfo,
        hidden_size: int = 32,
        num_layers: int = 2,
        state_dim: int = 16,
        num_heads: int = 4,
        expand: int = 2,
        dropout: float = 0.0,
        patch_size: int | None = None,
        per_channel: bool | None = None,
        normalize_windows: bool | None = None,
    ) -> None:
        super().__init__()
        check_counts(hidden_size=hidden_size, num_layers=num_layers, state_dim=state_dim)
        check_counts(num_heads=num_heads, expand=expand)
        check_fraction("dropout", dropout)
        check_labelled("ssm", data, tokens=True)
        inner = expand * hidden_size
        if inner % num_heads:
            raise InputError(
                f"model.num_heads: {num_heads} does not divide expand × hidden_size, {inner}."
            )
        self.model_size = hidden_size
        self.layers = nn.Sequential(
            *(Block(hidden_size, inner, num_heads, state_dim, dropout) for _ in range(num_layers))
        )
        options: dict[str, Any] = {
            "patch_size": patch_size,
            "per_channel": per_channel,
            "normalize_windows": normalize_windows,
        }
        given = {key: value for key, value in options.items() if value is not None}
        self.ends: Forecaster | Labeller
        if data.kind == "series":
            self.ends = Forecaster(data, hidden_size, dropout, **given)
        elif given:
            raise InputError(f"model.{next(iter(given))} has no effect: the data is no series.")
        else:
            self.ends = Labeller(data, hidden_size)
            # For `train.compile: auto`. No graph can hold a step that picks out the real steps.
            self.has_varying_shapes = self.ends.per_step and "lengths" in data.named_inputs

    def step(self, batch: Batch) -> Step:
        outputs = self.predict(batch).outputs
        if "lengths" in batch and isinstance(self.ends, Labeller) and self.ends.per_step:
            # Each real step becomes a row, so that padding counts in no loss and no metric.
            real = within_lengths(outputs, batch["lengths"])
            answers = {key: batch[key][real] for key in ("labels", "soft_logits") if key in batch}
            step = self.score(outputs[real], answers)
            return step if step.count is not None else dataclasses.replace(step, count=real.sum())
        return self.score(outputs, batch)

    def predict(self, batch: Batch) -> Prediction:
        if isinstance(self.ends, Forecaster):
            return Prediction(*self.ends(batch["inputs"], self.layers))
        return Prediction(*self.ends(batch["inputs"], self.layers, batch.get("lengths")))

    def parameter_groups(self) -> Sequence[Mapping[str, Any]]:
        blocks = [block for block in self.modules() if isinstance(block, Block)]
        exempt = [p for block in blocks for p in (block.a_log, block.d, block.delta_bias)]
        return [{"params": exempt, "weight_decay": 0.0}]

    def checkpoint_layers(self) -> Sequence[nn.Sequential]:
        return [self.layers]


class Labeller(nn.Module):
    """Embeds each step, and answers from each state or from their mean."""

    def __init__(self, data: DataInfo, size: int) -> None:
        super().__init__()
        self.embed = _embedding(data, size)
        # A table's labels are its target columns, even if there are as many of them as steps.
        self.per_step = data.kind != "table" and data.label_shape[:1] == data.input_shape[:1]
        self.output_shape = output_shape(data)[1:] if self.per_step else output_shape(data)
        self.head = nn.Linear(size, math.prod(self.output_shape))

    def forward(
        self, inputs: Tensor, layers: nn.Module, lengths: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Return the outputs, and the mean state of each row."""
        dtype = self.head.weight.dtype
        inputs = inputs.to(torch.int64 if isinstance(self.embed, nn.Embedding) else dtype)
        states = layers(self.embed(zero_padding(inputs, lengths)).to(dtype))  # [rows, time, size]
        steps = states.shape[1] if lengths is None else lengths.clamp(min=1)[:, None]
        mean = zero_padding(states, lengths).sum(1) / steps
        outputs = self.head(states if self.per_step else mean)
        return outputs.view(*outputs.shape[:-1], *self.output_shape), mean


def _embedding(data: DataInfo, size: int) -> nn.Module:
    if data.vocab_size is not None:
        return nn.Embedding(data.vocab_size, size)
    if len(data.input_shape) != 2:
        raise InputError(
            f"model.name: ssm reads rows of [time, features], not {list(data.input_shape)}. "
            "Set data.shape, or data.window and data.horizon for a series."
        )
    return nn.Linear(data.input_shape[1], size)
