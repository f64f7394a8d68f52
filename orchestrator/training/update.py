"""One update: accumulate, unscale, clip, schedule, step."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from orchestrator.checkpoint.weights import load_weights, weights_of
from orchestrator.config.schedule import ScheduleConfig
from orchestrator.errors import InputError
from orchestrator.task import Number, Step
from orchestrator.training.devices import device_of
from orchestrator.training.ema import ModelEMA
from orchestrator.training.gradients import GradientAccumulator, LossFunction, as_number
from orchestrator.training.precision import Precision
from orchestrator.training.rates import LearningRates
from orchestrator.training.schedules import Schedule
from orchestrator.training.sparse import densify_gradients

# In a row, under fp16. A dynamic scale falls from its start to 1 in 16 skips, and no scale
# cures a loss that is not finite.
MOST_SKIPS = 30
MOST_BAD_LOSSES = 3
_DEVICE_OPTIONS = ("fused", "foreach", "capturable")


class Update(NamedTuple):
    """What one update did. On a GPU the numbers are tensors, so that nothing waits for it."""

    loss: Number
    """The mean over the items of all micro-batches and workers."""
    grad_norm: Number
    """Before clipping."""
    lr: float
    skipped: bool
    """The fp16 gradients overflowed, and the weights are as they were."""
    steps: list[Step]
    """What the loss function returned on this worker."""


class Updater:
    """The trainer's update, for a loop of your own.

        updater = Updater(model, optimizer, precision="bf16", schedule="cosine", total_steps=900)
        for micro_batches in batches:
            updater.update(lambda part: F.cross_entropy(model(part[0]), part[1]), micro_batches)

    The arguments mean what the settings of the same names do. `schedule` is a name, a mapping
    like the `schedule` section, or a function of (update, total_steps). Move the model to its
    device first. Under torch.distributed pass the plain model: it is wrapped in DDP here.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        *,
        precision: Literal["fp32", "bf16", "fp16"] = "fp32",
        loss_scale: Literal["dynamic"] | float = "dynamic",
        grad_clip: float | None = 1.0,
        ema_decay: float | None = None,
        schedule: str | Mapping[str, Any] | Callable[[int, int], float] | None = None,
        total_steps: int | None = None,
    ) -> None:
        _check(model, grad_clip, ema_decay)
        _check_parameters(model, precision)
        self.step = 0
        """Updates so far, skipped ones included."""
        self.optimizer = optimizer
        self.precision = Precision(precision, loss_scale, device_of(model))
        self.gradients = GradientAccumulator(model, self.precision)
        self._ema = ModelEMA(model, ema_decay) if ema_decay else None
        self._rates = LearningRates(optimizer)
        self._schedule = _schedule(schedule, self._rates.nominal, total_steps)
        self._has_modes = all(hasattr(optimizer, mode) for mode in ("train", "eval"))
        self._clip = grad_clip
        self._skips = self._bad_losses = 0
        self._poison: Number = 0.0  # NaN ever after a loss or a norm that was not finite.

    @property
    def average(self) -> nn.Module | None:
        """A copy of the model that holds the EMA of its weights."""
        return self._ema.model if self._ema else None

    def update(self, loss_of: LossFunction, micro_batches: Sequence[Any]) -> Update:
        """Make one update from all the micro-batches, as if they were one batch.

        A micro-batch is a tensor, or a tuple or mapping of them. `loss_of` runs under autocast
        and returns the mean loss of its rows, or a `Step` with a count of its own.
        """
        if self._has_modes:
            cast(Any, self.optimizer).train()
        for parameter in self._parameters:
            parameter.grad = None
        loss, correction, steps = self.gradients.accumulate(loss_of, micro_batches)
        norm = self._unscale_and_clip(correction)
        lr = self._rates.apply(self._schedule(self.step), first_update=not self.step)
        skipped = self._judge(loss, norm)
        if not skipped:
            self.optimizer.step()
            if self._ema:
                self._ema.update()
        self._rates.note()
        self.step += 1
        return Update(loss, norm, lr, skipped, steps)

    @contextmanager
    def _evaluating(self) -> Iterator[None]:
        """With the weights that a schedule-free optimizer puts in place for evaluation."""
        if not self._has_modes:
            yield
            return
        optimizer: Any = self.optimizer
        optimizer.train()
        # Its way there and back rounds, and one worker goes it more often than the others.
        kept = [parameter.detach().clone() for parameter in self._parameters]
        optimizer.eval()
        try:
            yield
        finally:
            optimizer.train()
            with torch.no_grad():
                torch._foreach_copy_(self._parameters, kept)

    def divergence(self) -> str | None:
        """Why training cannot go on, if so. The same on every worker; waits for a GPU."""
        if math.isnan(self._poison) or self._bad_losses >= MOST_BAD_LOSSES:
            return "The training loss or its gradient is not finite."
        if self._skips >= MOST_SKIPS:
            return f"The fp16 gradients overflowed in {self._skips} updates in a row."
        return None

    def state_dict(self) -> dict[str, Any]:
        """All but the model's own weights. The schedule's whole state is the step."""
        ema = self._ema
        return {
            "step": self.step,
            "optimizer": self.optimizer.state_dict(),
            "rates": self._rates.state_dict(),
            "scaler": self.precision.scaler.state_dict(),
            "skips": [self._skips, self._bad_losses],
            "typical_count": self.gradients.typical_count,
            "ema": ema and {"updates": ema.updates, "weights": weights_of(ema.model)},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # How the optimizer computes suits the device that it is on now, not the one it was on.
        groups = [
            {**stored, **{key: group[key] for key in _DEVICE_OPTIONS if key in group}}
            for stored, group in zip(
                state["optimizer"]["param_groups"], self.optimizer.param_groups, strict=True
            )
        ]
        self.optimizer.load_state_dict({**state["optimizer"], "param_groups": groups})
        self._rates.load_state_dict(state.get("rates"))
        self.precision.scaler.load_state_dict(state["scaler"])
        self.step = state["step"]
        self._skips, self._bad_losses = state["skips"]
        self._poison = 0.0
        self.gradients.typical_count = state["typical_count"]
        if self._ema:
            self._ema.updates = state["ema"]["updates"]
            load_weights(self._ema.model, state["ema"]["weights"], "the saved average")

    @property
    def _parameters(self) -> list[Tensor]:
        return [p for group in self.optimizer.param_groups for p in group["params"]]

    def _unscale_and_clip(self, correction: Number) -> Number:
        """Leaves the clipped gradient of the mean loss, and returns its norm before clipping."""
        grads = [p.grad for p in self._parameters if p.grad is not None]
        if not grads:
            return 0.0
        if any(grad.is_sparse for grad in grads):
            densify_gradients(self.optimizer)
            grads = [p.grad for p in self._parameters if p.grad is not None]
        self.precision.unscale(self.optimizer)
        dense = [grad.coalesce().values() if grad.is_sparse else grad for grad in grads]
        norm = as_number(torch.linalg.vector_norm(torch.stack(torch._foreach_norm(dense))))
        norm, factor = norm * correction, correction
        if self._clip:
            room = self._clip / (norm + 1e-6)
            factor = factor * (room.clamp(max=1.0) if isinstance(room, Tensor) else min(room, 1.0))
        if isinstance(factor, Tensor) or factor != 1.0:
            torch._foreach_mul_(grads, factor)
        return norm

    def _judge(self, loss: Number, norm: Number) -> bool:
        """Whether to skip this update. Only fp16 needs the answer at once."""
        if not self.precision.scales:
            self._poison = self._poison + (loss + norm) * 0.0
            return False
        skipped = not math.isfinite(loss + norm)
        self._skips = self._skips + 1 if skipped else 0
        self._bad_losses = self._bad_losses + 1 if skipped and not math.isfinite(loss) else 0
        return skipped


def _check(model: nn.Module, grad_clip: float | None, ema_decay: float | None) -> None:
    if isinstance(model, DistributedDataParallel):
        raise InputError("model: pass the plain model, and call that. Updater wraps it in DDP.")
    if grad_clip is not None and not grad_clip > 0:
        raise InputError(f"grad_clip: {grad_clip!r} is not above 0. None turns clipping off.")
    if ema_decay is not None and not 0 < ema_decay < 1:
        raise InputError(f"ema_decay: {ema_decay!r} is not between 0 and 1.")


def _check_parameters(model: nn.Module, precision: str) -> None:
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter.layout != torch.strided:
            raise InputError(
                f"model: the parameter {name} is a sparse tensor. Make its values the parameter, "
                "and build the sparse tensor from them in forward."
            )
        if parameter.requires_grad and parameter.is_complex() and precision == "fp16":
            raise InputError(
                f"precision: fp16 cannot scale the gradient of the complex parameter {name}. "
                "Use fp32 or bf16."
            )


def _schedule(schedule: Any, lr: float, total_steps: int | None) -> Callable[[int], float]:
    if schedule is None:
        return lambda t: 1.0
    if not total_steps:
        raise InputError("total_steps: a schedule needs the number of updates in the run.")
    try:
        config = ScheduleConfig.model_validate(schedule)
        for key, reason in config.idle_keys().items():
            raise ValueError(f"{key} has no effect: {reason}")
        return Schedule(config, lr, total_steps).build()
    except ValueError as error:
        raise InputError(f"schedule: {error}") from None
