"""Learning-rate schedules, as multiples of the optimizer's rate."""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Real
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

from orchestrator.config.experiment import Experiment
from orchestrator.config.optimizer import SCHEDULE_KEYS, ScheduleConfig
from orchestrator.config.references import describe, is_reference
from orchestrator.config.section import in_updates
from orchestrator.errors import InputError
from orchestrator.training.arguments import parameters_of
from orchestrator.usercode.resolving import resolve

_PLATEAU_FACTOR, _PLATEAU_PATIENCE, _PLATEAU_THRESHOLD = 0.1, 2, 1e-4


@dataclass(frozen=True)
class Schedule:
    """Maps t, the updates done before this one, to a multiple of `lr`."""

    config: ScheduleConfig
    lr: float
    run: int
    """Updates in the run."""
    epoch: int | None = None
    """Updates in an epoch."""
    width: int | None = None
    """The model's, for `noam`."""

    def build(self) -> Callable[[int], float]:
        name = self.config.name
        if name == "one_cycle":
            return self._one_cycle()
        if name == "noam":
            return self._noam()
        after = self._users() if is_reference(name) else getattr(self, f"_{name}")()
        warmup = self.warmup
        return lambda t: t / warmup if t < warmup else after(t)

    def _updates(self, duration: int | str | None, default: int) -> int:
        if duration is None:
            return default
        return in_updates(duration, epoch=self.epoch, total=self.run)

    def _multiple(self, rate: float | None) -> float:
        return rate / self.lr if rate and self.lr else 0.0

    @property
    def _min_lr(self) -> float:
        """A floor above the rate would turn each fall into a rise."""
        return min(self.config.min_lr or 0.0, self.lr)

    @property
    def _total(self) -> int:
        return self._updates(self.config.total_steps, self.run)

    @property
    def warmup(self) -> int:
        return self._updates(self.config.warmup_steps, 0)

    @property
    def _span(self) -> int:
        return max(self._total - self.warmup, 1)

    def _constant(self) -> Callable[[int], float]:
        return lambda t: 1.0

    def _plateau(self) -> Callable[[int], float]:
        """Its drops come from the validations: see `Plateau`."""
        return self._constant()

    def _linear(self) -> Callable[[int], float]:
        return self._fall(lambda p: 1 - p, self.config.final_lr, self.warmup, self._span)

    def _cosine(self) -> Callable[[int], float]:
        return self._fall(_half_cosine, self._min_lr, self.warmup, self._span)

    def _polynomial(self) -> Callable[[int], float]:
        power = self.config.power or 2.0
        final = self.config.final_lr
        return self._fall(lambda p: math.pow(1 - p, power), final, self.warmup, self._span)

    def _wsd(self) -> Callable[[int], float]:
        length = self._updates(self.config.decay_steps, max(self._total // 5, 1))
        return self._fall(lambda p: 1 - p, self._min_lr, self._total - length, length)

    def _fall(
        self, shape: Callable[[float], float], lowest: float | None, start: int, length: int
    ) -> Callable[[int], float]:
        """From 1 at `start` to `lowest` after `length` updates, and level on either side."""
        low = self._multiple(lowest)
        return lambda t: low + (1 - low) * shape(min(max(t - start, 0) / length, 1.0))

    def _step(self) -> Callable[[int], float]:
        factor, warmup = self.config.factor or 0.1, self.warmup
        if self.config.milestones:
            milestones = [self._updates(milestone, 0) for milestone in self.config.milestones]
            return lambda t: factor ** sum(milestone <= t for milestone in milestones)
        every = self._updates(self.config.every, math.ceil(self._span / 3))
        return lambda t: factor ** ((t - warmup) // every)

    def _exponential(self) -> Callable[[int], float]:
        every, warmup = self._updates(self.config.every, 1), self.warmup
        rate = self.config.rate or math.pow(0.01, every / self._span)
        return lambda t: rate ** ((t - warmup) // every)

    def _inverse_sqrt(self) -> Callable[[int], float]:
        warmup = max(self.warmup, 1)
        return lambda t: math.sqrt(warmup / max(t, 1))

    def _cyclical(self) -> Callable[[int], float]:
        period, warmup = self._updates(self.config.period, max(self._span // 4, 2)), self.warmup
        low = self._multiple(self._min_lr)
        return lambda t: low + (1 - low) * (1 - abs(2 * ((t - warmup) % period) / period - 1))

    def _warm_restarts(self) -> Callable[[int], float]:
        first, warmup = self._updates(self.config.period, max(self._span // 4, 2)), self.warmup
        low, mult = self._multiple(self._min_lr), self.config.mult or 1.0

        def multiple(t: int) -> float:
            into: float = t - warmup if mult > 1 else (t - warmup) % first
            period: float = first
            while into >= period:
                into, period = into - period, period * mult
            return low + (1 - low) * _half_cosine(into / period)

        return multiple

    def _one_cycle(self) -> Callable[[int], float]:
        fraction = 0.3 if self.config.warmup_pct is None else self.config.warmup_pct
        rise = math.floor(fraction * self._total)
        fall = self._fall(_half_cosine, self.lr / 1e4, rise, max(self._total - rise, 1))
        return lambda t: (1 + 24 * t / rise) / 25 if t < rise else fall(t)

    def _noam(self) -> Callable[[int], float]:
        warmup = max(self._updates(self.config.warmup_steps, self._total // 10), 1)
        size = self.config.model_size or self.width or 1
        return lambda t: min(1, math.pow((t + 1) / warmup, 1.5)) / math.sqrt(size * (t + 1))

    def _users(self) -> Callable[[int], float]:
        function, total = checked_function(self.config), self._total

        def multiple(t: int) -> float:
            value = function(t, total)
            number = value.item() if hasattr(value, "item") else value
            if not isinstance(number, Real) or not 0 <= float(number) < math.inf:
                raise InputError(
                    f"schedule.name: {describe(self.config.name)} returned {value!r} for update "
                    f"{t}. It should return a multiple of the rate, finite and not negative."
                )
            return float(number)

        return multiple


def checked_function(config: ScheduleConfig) -> Callable[..., Any]:
    """The function that the user named as a schedule."""
    function = resolve(config.name, "schedule.name")
    parameters = list(parameters_of(function).values())
    try:
        inspect.Signature(parameters).bind(0, 1)
        fits = parameters[0].name != "optimizer"
    except TypeError:
        fits = not parameters
    if not fits or (isinstance(function, type) and issubclass(function, LRScheduler)):
        raise InputError(
            f"schedule.name: {describe(config.name)} is no function of (update, total_updates), "
            "and torch's scheduler classes are not taken. Write `def schedule(t, total): return "
            "1 - t / total`, which gives a multiple of optimizer.lr, or choose from: "
            f"{', '.join(SCHEDULE_KEYS)}."
        )
    return function


def _half_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


@dataclass
class PlateauState:
    """What a checkpoint keeps of a plateau schedule."""

    multiple: float = 1.0
    """The factor on `optimizer.lr`."""
    best: float | None = None
    """The best score, negated where higher is better."""
    stale: int = 0
    cooling: int = 0


class Plateau:
    """`schedule: plateau`, which follows the validations as torch's ReduceLROnPlateau does."""

    def __init__(self, experiment: Experiment, warmup: int) -> None:
        config, rate = experiment.schedule, experiment.optimizer.lr
        self.state = PlateauState()
        self.patience = _PLATEAU_PATIENCE if config.patience is None else config.patience
        self._threshold = _PLATEAU_THRESHOLD if config.threshold is None else config.threshold
        self._factor, self._cooldown = config.factor or _PLATEAU_FACTOR, config.cooldown or 0
        self._floor = min((config.min_lr or 0.0) / rate, 1.0) if rate else 0.0
        self._sign = 1 if experiment.train.direction == "min" else -1
        self._warmup = warmup

    def hear(self, step: int, score: float) -> None:
        """One validation's `train.metric`. Those during the warm-up do not count."""
        if step < self._warmup:
            return
        state, score = self.state, self._sign * score
        if state.best is None or score < state.best - self._threshold * abs(state.best):
            state.best, state.stale = score, 0
        else:
            state.stale += 1
        if state.cooling:
            state.cooling, state.stale = state.cooling - 1, 0
        if state.stale > self.patience:
            state.multiple = max(state.multiple * self._factor, self._floor)
            state.cooling, state.stale = self._cooldown, 0
