"""From the forward pass to the EMA. On a GPU the host decides nothing here, and waits for nothing.

That takes one micro-batch or counts that are no tensors, and `OptimizerStep.on_device`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from orchestrator.task import Number, Step
from orchestrator.training import scalars
from orchestrator.training.ema import ModelEMA
from orchestrator.training.gradients import GradientAccumulator, LossFunction
from orchestrator.training.optimizer_formulas import OptimizerFormula
from orchestrator.training.precision import Precision
from orchestrator.training.scalars import Flag, not_finite, on_host, variable
from orchestrator.training.sparse import densify_gradients

# In a row, under fp16. A dynamic scale falls from its start to 1 in 16 skips, and no scale
# cures a loss that is not finite.
MOST_SKIPS = 30
MOST_BAD_LOSSES = 3


class Stepped(NamedTuple):
    """What a device step did. The fields are those of `Update`."""

    loss: Number
    grad_norm: Number
    skipped: Flag
    steps: list[Step]


class Divergence:
    """Which updates to skip, and when to stop. It remembers, since a GPU is seldom asked."""

    def __init__(self, scales: bool, device: torch.device, counts: Sequence[int] = (0, 0)) -> None:
        self._scales = scales
        self._skips, self._bad_losses = (variable(count, device) for count in counts)
        self._not_finite, self._overflowed = variable(False, device), variable(False, device)

    def judge(self, loss: Number, norm: Number) -> Flag:
        """Whether to skip this update."""
        bad = not_finite(loss + norm)
        if not self._scales:
            self._not_finite |= bad
            return False
        self._skips += 1
        self._skips *= bad
        self._bad_losses += 1
        self._bad_losses *= not_finite(loss)
        self._not_finite |= self._bad_losses >= MOST_BAD_LOSSES
        self._overflowed |= self._skips >= MOST_SKIPS
        return bad

    def reason(self) -> str | None:
        if self._not_finite:
            return "The training loss or its gradient is not finite."
        if self._scales and self._overflowed:
            return f"The fp16 gradients overflowed in {MOST_SKIPS} updates in a row."
        return None

    def counts(self) -> list[int]:
        return [int(self._skips), int(self._bad_losses)]


class OptimizerStep:
    """The optimizer's step. A fused one can take its rates, and the order to skip, on the GPU."""

    def __init__(self, optimizer: Optimizer, device: torch.device) -> None:
        self._optimizer, self._device = optimizer, device
        self._rates: list[Tensor] = []
        self.for_graphs = False
        """Otherwise the host has the rates, and waits to hear whether to skip."""

    @property
    def on_device(self) -> bool:
        """Whether nothing in a step is up to the host."""
        optimizer = self._optimizer
        if not self.for_graphs or on_host(self._device) or self._device.type == "mps":
            return False
        # A skipped first step would leave fused SGD with a momentum that was never set.
        return type(optimizer) in (Adam, AdamW, SGD) and all(
            group["fused"]
            and not (group.get("momentum") and not all(map(optimizer.state.get, group["params"])))
            for group in optimizer.param_groups
        )

    def send_rates(self) -> None:
        """Before each step, and outside any graph."""
        groups = self._optimizer.param_groups if self.on_device else []
        if len(self._rates) != len(groups):
            self._rates = [
                torch.zeros((), dtype=torch.float32, device=self._device) for _ in groups
            ]
        for rate, group in zip(self._rates, groups, strict=True):
            rate.fill_(group["lr"])

    def __call__(self, skip: Flag) -> None:
        optimizer: Any = self._optimizer
        if not self._rates:
            if not skip:
                optimizer.step()
            return
        if skip is True:
            return
        groups, kept = optimizer.param_groups, [dict(group) for group in optimizer.param_groups]
        capturing = self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()
        for group, rate in zip(groups, self._rates, strict=True):
            group.update(lr=rate, **({"capturable": capturing} if "capturable" in group else {}))
        # As GradScaler tells a fused optimizer.
        optimizer.found_inf = skip.float() if isinstance(skip, Tensor) else None
        try:
            optimizer.step()
        finally:
            del optimizer.found_inf
            for group, before in zip(groups, kept, strict=True):
                group.update(before)


@dataclass
class DeviceStep:
    """The same code runs eagerly, is traced for the compiler, and is captured in a CUDA graph."""

    gradients: GradientAccumulator
    precision: Precision
    clip: Number | None
    divergence: Divergence
    optimizer: Optimizer
    optimizer_step: OptimizerStep | OptimizerFormula
    ema: ModelEMA | None
    compiled_descent: Callable[[Number], float | None] | None = None
    """Does what `descend` does and returns the norm, or else does nothing and returns None."""

    @property
    def parameters(self) -> list[Tensor]:
        return [p for group in self.optimizer.param_groups for p in group["params"]]

    def __call__(self, loss_of: LossFunction, micro_batches: Sequence[Any]) -> Stepped:
        for parameter in self.parameters:
            parameter.grad = None
        loss, correction, steps, void = self.gradients.accumulate(loss_of, micro_batches)
        norm: Number | None = self.compiled_descent(correction) if self.compiled_descent else None
        if norm is None:
            norm, skipped = self.descend(loss, correction, void)
        else:
            skipped = self.divergence.judge(loss, norm)
        if self.ema:
            self.ema.update(skipped)
        return Stepped(loss, norm, skipped, steps)

    def descend(self, loss: Number, correction: Number, void: Flag) -> tuple[Number, Flag]:
        """Clip the gradients and step the optimizer. Returns the norm, and whether it skipped."""
        norm = scalars.zero_if(void, self._unscale_and_clip(correction))
        skipped = self.divergence.judge(loss, norm)
        if isinstance(skipped, Tensor) and not self.optimizer_step.on_device:
            skipped = bool(skipped)
        self.optimizer_step(skipped if void is False else void | skipped)
        return norm, skipped

    def _unscale_and_clip(self, correction: Number) -> Number:
        """Leaves the clipped gradient of the mean loss, and returns its norm before clipping."""
        grads = [p.grad for p in self.parameters if p.grad is not None]
        if not grads:
            return 0.0
        if any(grad.is_sparse for grad in grads):
            densify_gradients(self.optimizer)
            grads = [p.grad for p in self.parameters if p.grad is not None]
        self.precision.unscale(self.optimizer)
        dense = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
        norm, factor = scalars.as_number(self.gradients.norm(dense)) * correction, correction
        if self.clip is not None:
            factor = factor * scalars.at_most(self.clip / (norm + 1e-6), 1.0)
        if isinstance(factor, Tensor) or factor != 1.0:
            torch._foreach_mul_(grads, factor)
        return norm
