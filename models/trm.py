"""The Tiny Recursive Model (Jolicoeur-Martineau 2025): one small network that refines an answer."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orchestrator import DataInfo, InputError, Prediction, Step, Task
from orchestrator.task import Batch

from .checks import check_choice, check_counts, check_number
from .trm_carry import Carry
from .trm_checks import check_data, check_tokens, count_heads, count_tokens
from .trm_layers import AttentionMixer, ChannelMixer, SequenceMixer, linear, stablemax_logits

HALT_LOSS_WEIGHT = 0.5
_INITIAL_HALT_LOGIT = -5.0


class TinyRecursiveModel(Task):
    """Labels each token of a sequence, or the whole sequence, in repeated supervision steps.

    In training one supervision step is one update. Each position in the batch keeps its example
    until that halts, and the new rows that the loader brings for it meanwhile are skipped.
    """

    start_high: Tensor
    start_low: Tensor

    def __init__(
        self,
        data: DataInfo,
        *,
        hidden_size: int = 128,
        mixer: Literal["attention", "mlp"] = "attention",
        heads: int | None = None,
        layers: int = 2,
        expansion: float = 4.0,
        prefix_length: int = 1,
        h_cycles: int = 3,
        l_cycles: int = 6,
        max_steps: int = 16,
        eval_steps: int | None = None,
        exploration: float = 0.1,
        stablemax: bool = False,
        vocab_size: int | None = None,
    ) -> None:
        super().__init__()
        eval_steps = max_steps if eval_steps is None else eval_steps
        check_counts(hidden_size=hidden_size, layers=layers, prefix_length=prefix_length)
        check_counts(h_cycles=h_cycles, l_cycles=l_cycles)
        check_counts(max_steps=max_steps, eval_steps=eval_steps)
        check_choice("mixer", mixer, ("attention", "mlp"))
        check_choice("stablemax", stablemax, (False, True))
        check_number("expansion", expansion, 0.25, 64)
        check_number("exploration", exploration, 0, 1)
        check_data(data)
        heads = count_heads(heads, mixer, hidden_size)

        self.model_size = hidden_size
        self.h_cycles = h_cycles
        self.l_cycles = l_cycles
        self.max_steps = max_steps
        self.eval_steps = eval_steps
        """Supervision steps in evaluation and prediction. It may be changed on a trained model."""
        self.exploration = exploration
        self.stablemax = stablemax
        self.length = data.input_shape[0]
        self.pooled = not data.label_shape
        self.ignore_label = data.ignore_label

        self.embedding = nn.Embedding(count_tokens(vocab_size, data), hidden_size)
        nn.init.normal_(self.embedding.weight, std=hidden_size**-0.5)
        self.prefix = nn.Parameter(torch.zeros(prefix_length, hidden_size))
        positions = prefix_length + self.length
        self.network = nn.Sequential()
        for _ in range(layers):
            mix = (
                SequenceMixer(positions, expansion)
                if mixer == "mlp"
                else AttentionMixer(hidden_size, heads, positions)
            )
            self.network.append(nn.Sequential(mix, ChannelMixer(hidden_size, expansion)))
        self.head = linear(hidden_size, data.num_classes)
        self.halt = nn.Linear(hidden_size, 1)
        nn.init.zeros_(self.halt.weight)
        nn.init.constant_(self.halt.bias, _INITIAL_HALT_LOGIT)
        self.register_buffer("start_high", torch.randn(hidden_size))
        self.register_buffer("start_low", torch.randn(hidden_size))
        self._carry = Carry()

    def step(self, batch: Batch) -> Step:
        check_tokens(batch["inputs"], self.length)
        if self.training:
            return self._supervise(batch)
        high = self._solve(batch["inputs"])
        return self._loss(high, self._halting_logit(high), batch)

    def predict(self, batch: Batch) -> Prediction:
        check_tokens(batch["inputs"], self.length)
        high = self._solve(batch["inputs"])
        return Prediction(self._logits(high), high[:, -self.length :].mean(dim=1))

    def checkpoint_layers(self) -> Sequence[nn.Sequential]:
        return [self.network]

    def training_state(self) -> Mapping[str, Tensor]:
        return self._carry.state()

    def load_training_state(self, states: Sequence[Mapping[str, Tensor]]) -> None:
        self._carry.load(states)

    def _supervise(self, batch: Batch) -> Step:
        """Make one supervision step on the examples that this batch's positions hold."""
        held = self._take(batch)
        high, low = self._refine(self._embed(held["inputs"]), held["z_high"], held["z_low"])
        q = self._halting_logit(high)
        step = self._loss(high, q, {name: held[name] for name in batch})
        steps = held["steps"] + 1
        # A state that has overflowed halts, or it would spoil the following updates too.
        busy = (steps < self.max_steps) & q.isfinite() & ((q <= 0) | (steps < held["min_steps"]))
        metrics = {**step.metrics, "steps_to_halt": _weighted_mean(steps, ~busy)}
        self._keep(held | {"z_high": high, "z_low": low, "steps": steps}, busy)
        return dataclasses.replace(step, metrics=metrics)

    # What reads `position` stays out of torch.compile, which would compile again for each update.
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _take(self, batch: Batch) -> dict[str, Tensor]:
        """Return each position's example and states: those that it holds, or else its new row's."""
        inputs, position = batch["inputs"], self.position
        end = position.offset + len(inputs)
        # Drawn for the whole batch, so that a position's draw does not depend on how it is cut up.
        generator = torch.Generator().manual_seed(position.seed)
        draws = torch.rand(max(position.batch_size, end), 2, generator=generator)
        explores, depth = draws[position.offset : end].T
        min_steps = (explores < self.exploration) * (2 + (depth * (self.max_steps - 1)).long())
        high, low = self._start(inputs.shape[0])
        incoming = {
            **batch,
            "z_high": high,
            "z_low": low,
            "steps": torch.zeros_like(min_steps, device=inputs.device),
            "min_steps": min_steps.to(inputs.device, non_blocking=True),
        }
        return self._carry.exchange(incoming, position.offset)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _keep(self, held: Mapping[str, Tensor], busy: Tensor) -> None:
        self._carry.keep(held, busy, self.position.offset, self.position.update)

    def _solve(self, inputs: Tensor) -> Tensor:
        """Return z_H after all the supervision steps of an evaluation."""
        x = self._embed(inputs)
        high, low = self._start(inputs.shape[0])
        for _ in range(self.eval_steps):
            high, low = self._refine(x, high.detach(), low.detach())
        return high

    def _start(self, rows: int) -> tuple[Tensor, Tensor]:
        shape = (rows, len(self.prefix) + self.length, self.model_size)
        return self.start_high.expand(shape), self.start_low.expand(shape)

    def _embed(self, inputs: Tensor) -> Tensor:
        """[rows, length] -> [rows, prefix + length, width]"""
        try:
            tokens = self.embedding(inputs.long())
        except IndexError:
            raise InputError(
                f"model.vocab_size: the model knows the tokens 0 to "
                f"{self.embedding.num_embeddings - 1}, but a batch has tokens from "
                f"{int(inputs.min())} to {int(inputs.max())}."
            ) from None
        prefix = self.prefix.expand(inputs.shape[0], -1, -1)
        return math.sqrt(self.model_size) * torch.cat([prefix, tokens], dim=1)

    def _refine(self, x: Tensor, high: Tensor, low: Tensor) -> tuple[Tensor, Tensor]:
        """Make one supervision step. Only its last cycle has gradients."""
        with torch.no_grad():
            for _ in range(self.h_cycles - 1):
                high, low = self._cycle(x, high, low)
        return self._cycle(x, high, low)

    def _cycle(self, x: Tensor, high: Tensor, low: Tensor) -> tuple[Tensor, Tensor]:
        context = high + x
        for _ in range(self.l_cycles):
            low = self.network(low + context)
        return self.network(high + low), low

    def _logits(self, high: Tensor) -> Tensor:
        """[rows, length, classes], or [rows, classes] with one label for each row."""
        logits: Tensor = self.head(high[:, -self.length :]).float()
        if self.pooled:
            logits = logits.mean(dim=1)
        return stablemax_logits(logits) if self.stablemax else logits

    def _halting_logit(self, high: Tensor) -> Tensor:
        q: Tensor = self.halt(high[:, 0])
        return q[:, 0].float()

    def _loss(self, high: Tensor, q: Tensor, batch: Batch) -> Step:
        """Return the answer's standard loss, plus that of q as a forecast that it is right."""
        logits = self._logits(high)
        step = self.score(logits, batch)
        labels = batch["labels"].reshape(len(q), -1)  # [rows, length or 1]
        counted = labels != self.ignore_label
        wrong = counted & (logits.argmax(dim=-1).view_as(labels) != labels)
        exact = (~wrong.any(dim=1)).float()
        # A row weighs as much as its labels, so both losses are means over the same items.
        weights = counted.sum(dim=1)
        halt_loss, _ = _weighted_mean(
            F.binary_cross_entropy_with_logits(q, exact, reduction="none"), weights
        )
        return dataclasses.replace(
            step,
            loss=step.loss + HALT_LOSS_WEIGHT * halt_loss,
            metrics={**step.metrics, "exact_accuracy": _weighted_mean(exact, weights > 0)},
        )


def _weighted_mean(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return a weighted mean, zero where nothing has weight, and the sum of the weights."""
    total = weights.sum()
    return (values * weights).sum() / total.clamp(min=1), total
