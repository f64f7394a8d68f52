"""The host's side of an update: it sets the learning rates, and has `update.py` do the rest."""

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
from orchestrator.config.train import TrainConfig
from orchestrator.errors import InputError
from orchestrator.task import Number, Step
from orchestrator.training.ddp import Reducer
from orchestrator.training.devices import device_of
from orchestrator.training.ema import ModelEMA
from orchestrator.training.precision import Precision
from orchestrator.training.scalars import Flag, variable
from orchestrator.training.schedules import Schedule
from orchestrator.training.update import (
    DeviceStep,
    Divergence,
    GradientAccumulator,
    LossFunction,
    OptimizerStep,
    Stepped,
)

_DEVICE_OPTIONS = ("fused", "foreach", "capturable")


class Update(NamedTuple):
    """What one update did. On a GPU the numbers are tensors, so that nothing waits for it."""

    loss: Number
    """The loss is the mean over the items of all micro-batches and workers."""
    grad_norm: Number
    """The norm is taken before clipping."""
    lr: float
    skipped: Flag
    """The fp16 gradients overflowed, and the weights are as they were."""
    steps: list[Step]
    """These are what the loss function returned on this worker."""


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
    ) -> None:
        """The arguments mean what the settings of the same names do. `schedule` is a name, a
        mapping or a function of (update, total_steps). Move the model to its device first."""
        _check_arguments(model, grad_clip, ema_decay)
        _check_parameters(model, precision)
        self.step = 0
        """This counts the updates so far, skipped ones included."""
        self.optimizer = optimizer
        device = device_of(model)
        self._device = device
        self.precision = Precision(precision, loss_scale, device)
        self.gradients = self._build_accumulator(model)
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
        self._schedule = _build_schedule(schedule, self._rates.nominal, total_steps)
        self._is_schedule_free = all(hasattr(optimizer, mode) for mode in ("train", "eval"))

    def _build_accumulator(self, model: nn.Module) -> GradientAccumulator:
        return GradientAccumulator(model, self.precision, reducer=None)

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
        """Set the learning rates, and then have the device take its step."""
        if self._is_schedule_free:
            cast(Any, self.optimizer).train()
        lr = self._rates.apply(self._schedule(self.step), first_update=not self.step)
        try:
            self._optimizer_step.send_rates()
            loss, norm, skipped, steps = device_step()
        finally:
            self._rates.remember()
        self.step += 1
        return Update(loss, norm, lr, skipped, steps)

    def divergence(self) -> str | None:
        """Return why training cannot go on, or None.

        The answer is the same on every worker. On a GPU this waits for the device.
        """
        return self._device_step.divergence.reason()

    def state_dict(self) -> dict[str, Any]:
        """Return all state but the model's own weights, for `load_state_dict`."""
        ema = None
        if self._ema:
            ema = {"updates": int(self._ema.updates), "weights": weights_of(self._ema.model)}
        return {
            "step": self.step,
            "optimizer": self.optimizer.state_dict(),
            "rates": self._rates.state_dict(),
            "scaler": self.precision.scaler.state_dict(),
            "skips": self._device_step.divergence.counts(),
            "typical_count": self.gradients.typical_count,
            "ema": ema,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # How the optimizer computes suits the device that it is on now, not the one it was on.
        groups = []
        stored_groups = state["optimizer"]["param_groups"]
        for stored, group in zip(stored_groups, self.optimizer.param_groups, strict=True):
            device_options = {key: group[key] for key in _DEVICE_OPTIONS if key in group}
            groups.append({**stored, **device_options})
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


class TrainerUpdater(Updater):
    """Adds what the built-in loop needs to the public `Updater`: compiled steps, and FSDP."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        train: TrainConfig,
        schedule: Callable[[int, int], float],
        total_steps: int,
        reducer: Reducer | None,
    ) -> None:
        """Without a `reducer`, several workers use DDP."""
        self._reducer = reducer
        super().__init__(
            model,
            optimizer,
            precision=train.precision,
            loss_scale=train.loss_scale,
            grad_clip=train.grad_clip,
            ema_decay=train.ema_decay,
            schedule=schedule,
            total_steps=total_steps,
        )
        self._optimizer_step.for_graphs = train.compile == "cuda_graphs"

    def _build_accumulator(self, model: nn.Module) -> GradientAccumulator:
        return GradientAccumulator(model, self.precision, self._reducer)

    @property
    def device_step(self) -> DeviceStep:
        return self._device_step

    def update_with(self, run_device_step: Callable[[], Stepped]) -> Update:
        """Make one update, in which the caller runs `device_step` or a compiled form of it."""
        return self._update(run_device_step)

    @contextmanager
    def evaluation_weights(self) -> Iterator[None]:
        """Have a schedule-free optimizer put its weights for evaluation into the model."""
        if not self._is_schedule_free:
            yield
            return
        optimizer: Any = self.optimizer
        optimizer.train()
        # Switching there and back rounds the weights, and rank 0 switches more often than the
        # other workers. So the exact weights are put back afterwards.
        parameters = self._device_step.parameters
        training_weights = [parameter.detach().clone() for parameter in parameters]
        optimizer.eval()
        try:
            yield
        finally:
            optimizer.train()
            with torch.no_grad():
                torch._foreach_copy_(parameters, training_weights)


class LearningRates:
    """A rate that the user sets is that of the next update, and the schedule goes on from it.

    Before the first update it takes the place of the optimizer's own, and so is warmed up. Later
    a rising schedule takes it no higher than itself, or than the rate that the group began with.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._bases = [float(group["lr"]) for group in optimizer.param_groups]
        self._initial_rate = self._bases[0]
        self._ceilings: dict[str, float] = {}
        """The keys are the groups' indices as text, since a checkpoint stores them as JSON."""
        self._last_rates: list[Any] = []
        """These are the very objects that the groups held after the last step."""
        self.nominal = float(optimizer.defaults.get("lr", self._initial_rate))

    def apply(self, multiple: float, first_update: bool) -> float:
        """Set each group's rate. Return the one to log: the first's, without its `lr_scale`."""
        groups = self._optimizer.param_groups
        for index, (group, is_set) in enumerate(zip(groups, self._set_by_user(), strict=True)):
            rate = float(group["lr"])
            if is_set and index == len(self._bases):  # The user has added this group.
                self._bases.append(rate)
            elif is_set and first_update:
                self._bases[index] = rate
            elif is_set:
                self._continue_from(rate, index, multiple)
                group["lr"] = rate * 1.0  # This makes a new object, for `_set_by_user`.
                continue
            ceiling = self._ceilings.get(str(index), inf) * 1.0  # So does this.
            group["lr"] = min(self._bases[index] * multiple, ceiling)
        return self._rate_to_log(multiple)

    def remember(self) -> None:
        """Note the rates. Call this after the optimizer's step, which may write its own."""
        self._last_rates = [group["lr"] for group in self._optimizer.param_groups]

    def state_dict(self) -> dict[str, Any]:
        return {"bases": list(self._bases), "set": self._set_by_user(), "ceilings": self._ceilings}

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Call this after the optimizer's. A checkpoint of format 1 has no such state."""
        self.remember()
        if state:
            self._bases = list(state["bases"])
            self._ceilings = dict(state["ceilings"])
            pairs = zip(self._last_rates, state["set"], strict=True)
            self._last_rates = [None if is_set else rate for rate, is_set in pairs]

    def _continue_from(self, rate: float, index: int, multiple: float) -> None:
        """Rescale a group's schedule so that it passes through the rate that the user has set."""
        ceiling = self._ceilings.get(str(index), self._bases[index])
        self._ceilings[str(index)] = max(ceiling, rate)
        self._bases[index] = rate / (multiple or 1.0)

    def _rate_to_log(self, multiple: float) -> float:
        rate = self._optimizer.param_groups[0]["lr"]
        if rate == self._initial_rate * multiple:
            return self.nominal * multiple
        if not self._initial_rate:
            return float(rate)
        return float(rate) * (self.nominal / self._initial_rate)

    def _set_by_user(self) -> list[bool]:
        # By identity, since setting a rate to the value that it has holds it against the schedule.
        last_rates = iter(self._last_rates)
        return [group["lr"] is not next(last_rates, None) for group in self._optimizer.param_groups]


def _check_arguments(model: nn.Module, grad_clip: float | None, ema_decay: float | None) -> None:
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


def _build_schedule(schedule: Any, lr: float, total_steps: int | None) -> Callable[[int], float]:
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
        idle_keys = config.idle_keys()
        if idle_keys:
            key = next(iter(idle_keys))
            raise ValueError(f"{key} has no effect: {idle_keys[key]}")
        return Schedule(config, lr, total_steps).build()
    except ValueError as error:
        raise InputError(f"schedule: {error}") from None
