"""One update. The host sets the learning rates here, and `device_step` does the rest."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from math import inf
from typing import Any, Literal, NamedTuple, cast

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from orchestrator.checkpoint.weights import load_weights, weights_of
from orchestrator.config.optimizer import ScheduleConfig
from orchestrator.errors import InputError
from orchestrator.task import Number, Step
from orchestrator.training.ddp import Reducer
from orchestrator.training.device_step import DeviceStep, Divergence, OptimizerStep, Stepped
from orchestrator.training.devices import device_of
from orchestrator.training.ema import ModelEMA
from orchestrator.training.gradients import GradientAccumulator, LossFunction
from orchestrator.training.precision import Precision
from orchestrator.training.scalars import Flag, variable
from orchestrator.training.schedules import Schedule

_DEVICE_OPTIONS = ("fused", "foreach", "capturable")


class Update(NamedTuple):
    """What one update did. On a GPU the numbers are tensors, so that nothing waits for it."""

    loss: Number
    """The mean over the items of all micro-batches and workers."""
    grad_norm: Number
    """Before clipping."""
    lr: float
    skipped: Flag
    """The fp16 gradients overflowed, and the weights are as they were."""
    steps: list[Step]
    """What the loss function returned on this worker."""


class Updater:
    """An updater makes the trainer's update in a loop of your own.

        updater = Updater(model, optimizer, precision="bf16", schedule="cosine", total_steps=900)
        for micro_batches in batches:
            updater.update(lambda part: F.cross_entropy(model(part[0]), part[1]), micro_batches)

    Under torch.distributed, pass the plain model: it is wrapped in DDP here.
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
        _reducer: Reducer | None = None,
    ) -> None:
        """The arguments mean what the settings of the same names do. `schedule` is a name, a
        mapping or a function of (update, total_steps). Move the model to its device first."""
        _check(model, grad_clip, ema_decay)
        _check_parameters(model, precision)
        self.step = 0
        """Updates so far, skipped ones included."""
        self.optimizer = optimizer
        device = self._device = device_of(model)
        self.precision = Precision(precision, loss_scale, device)
        self.gradients = GradientAccumulator(model, self.precision, _reducer)
        self._ema = ModelEMA(model, ema_decay) if ema_decay else None
        self._optimizer_step = OptimizerStep(optimizer, device)
        self._device_step = DeviceStep(
            self.gradients,
            self.precision,
            grad_clip,
            Divergence(self.precision.scales, device),
            optimizer,
            self._optimizer_step,
            self._ema,
        )
        self._rates = LearningRates(optimizer)
        self._schedule = _schedule(schedule, self._rates.nominal, total_steps)
        self._has_modes = all(hasattr(optimizer, mode) for mode in ("train", "eval"))

    @property
    def average(self) -> nn.Module | None:
        """This copy of the model holds the EMA of its weights."""
        return self._ema.model if self._ema else None

    def update(self, loss_of: LossFunction, micro_batches: Sequence[Any]) -> Update:
        """Make one update from all the micro-batches, as if they were one batch. `loss_of`
        returns the mean loss of one micro-batch, or a `Step` with a count of its own.

        A micro-batch is a tensor, or a tuple or mapping of them. `loss_of` runs under autocast.
        """
        return self._update(lambda: self._device_step(loss_of, micro_batches))

    def _update(self, device_step: Callable[[], Stepped]) -> Update:
        """Sets the rates, and then has the device take its step."""
        if self._has_modes:
            cast(Any, self.optimizer).train()
        lr = self._rates.apply(self._schedule(self.step), first_update=not self.step)
        try:
            self._optimizer_step.send_rates()
            loss, norm, skipped, steps = device_step()
        finally:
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
        parameters = self._device_step.parameters
        kept = [parameter.detach().clone() for parameter in parameters]
        optimizer.eval()
        try:
            yield
        finally:
            optimizer.train()
            with torch.no_grad():
                torch._foreach_copy_(parameters, kept)

    def divergence(self) -> str | None:
        """Return why training cannot go on, or None.

        The answer is the same on every worker. On a GPU this waits for the device.
        """
        return self._device_step.divergence.reason()

    def state_dict(self) -> dict[str, Any]:
        """Return all state but the model's own weights, for `load_state_dict`."""
        ema = self._ema
        return {
            "step": self.step,
            "optimizer": self.optimizer.state_dict(),
            "rates": self._rates.state_dict(),
            "scaler": self.precision.scaler.state_dict(),
            "skips": self._device_step.divergence.counts(),
            "typical_count": self.gradients.typical_count,
            "ema": ema and {"updates": int(ema.updates), "weights": weights_of(ema.model)},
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
        self._device_step.divergence = Divergence(
            self.precision.scales, self._device, state["skips"]
        )
        self.gradients.typical_count = state["typical_count"]
        if self._ema:
            self._ema.updates = variable(state["ema"]["updates"], self._device)
            load_weights(self._ema.model, state["ema"]["weights"], "the saved average")


class LearningRates:
    """A rate that the user sets is that of the next update, and the schedule goes on from it.

    Before the first update it takes the place of the optimizer's own, and so is warmed up. Later
    a rising schedule takes it no higher than itself, or than the rate that the group began with.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._bases = [float(group["lr"]) for group in optimizer.param_groups]
        self._first = self._bases[0]
        self._ceilings: dict[str, float] = {}
        self._left: list[Any] = []
        self.nominal = float(optimizer.defaults.get("lr", self._first))

    def apply(self, multiple: float, first_update: bool) -> float:
        """Returns the rate to log: the first group's, without its `lr_scale`."""
        groups = self._optimizer.param_groups
        for index, (group, is_set) in enumerate(zip(groups, self._set_by_user(), strict=True)):
            rate, is_new = float(group["lr"]), index == len(self._bases)
            if is_set and not (first_update or is_new):
                ceiling = self._ceilings.get(str(index), self._bases[index])
                self._ceilings[str(index)] = max(ceiling, rate)
                self._bases[index] = rate / (multiple or 1.0)
                group["lr"] = rate * 1.0  # a new object; see `_set_by_user`
                continue
            if is_set:
                self._bases[index : index + 1] = [rate]
            group["lr"] = min(
                self._bases[index] * multiple, 1.0 * self._ceilings.get(str(index), inf)
            )
        if groups[0]["lr"] == self._first * multiple:
            return self.nominal * multiple
        return float(groups[0]["lr"]) * (self.nominal / self._first if self._first else 1.0)

    def note(self) -> None:
        """Call after the optimizer's step, which may write rates of its own."""
        self._left = [group["lr"] for group in self._optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {"bases": list(self._bases), "set": self._set_by_user(), "ceilings": self._ceilings}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """After the optimizer's. A checkpoint of format 1 has none."""
        self.note()
        if state:
            self._bases, self._ceilings = list(state["bases"]), dict(state["ceilings"])
            pairs = zip(self._left, state["set"], strict=True)
            self._left = [None if is_set else rate for rate, is_set in pairs]

    def _set_by_user(self) -> list[bool]:
        # By identity, since setting a rate to the value that it has holds it against the schedule.
        left = iter(self._left)
        return [group["lr"] is not next(left, None) for group in self._optimizer.param_groups]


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
        if config.name == "plateau":
            raise ValueError(
                "plateau follows validations, which an Updater does not see. Step torch's "
                "ReduceLROnPlateau beside it."
            )
        for key, reason in config.idle_keys().items():
            raise ValueError(f"{key} has no effect: {reason}")
        return Schedule(config, lr, total_steps).build()
    except ValueError as error:
        raise InputError(f"schedule: {error}") from None
