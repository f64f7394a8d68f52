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

Multiplier = Callable[[int], float]
"""It maps the number of updates done so far to a multiple of the optimizer's rate."""

# These are the defaults of the schedules' settings.
_POLYNOMIAL_POWER = 2.0
_STEP_FACTOR = 0.1
_STEP_STAGES = 3
_EXPONENTIAL_FINAL_MULTIPLE = 0.01
_CYCLES = 4
_ONE_CYCLE_WARMUP_FRACTION = 0.3
_PLATEAU_FACTOR = 0.1
_PLATEAU_PATIENCE = 2
_PLATEAU_THRESHOLD = 1e-4

# `one_cycle` starts and ends at the optimizer's rate divided by these.
_ONE_CYCLE_START_DIVISOR = 25
_ONE_CYCLE_END_DIVISOR = 1e4


@dataclass(frozen=True)
class Schedule:
    """Builds the function that maps t, the updates done before this one, to a multiple of `lr`."""

    config: ScheduleConfig
    lr: float
    run: int
    """The run has this many updates."""
    epoch: int | None = None
    """An epoch has this many updates."""
    width: int | None = None
    """`noam` needs the model's width."""

    def build(self) -> Multiplier:
        name = self.config.name
        if name == "one_cycle":
            return self._one_cycle()
        if name == "noam":
            return self._noam()
        # Each built-in schedule has a method of its name.
        builder = self._user_function if is_reference(name) else getattr(self, f"_{name}")
        after_warmup = builder()
        warmup = self.warmup
        return lambda t: t / warmup if t < warmup else after_warmup(t)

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
    def _after_warmup(self) -> int:
        return max(self._total - self.warmup, 1)

    def _constant(self) -> Multiplier:
        return lambda t: 1.0

    def _plateau(self) -> Multiplier:
        """Its drops come from the validations: see `Plateau`."""
        return self._constant()

    def _linear(self) -> Multiplier:
        return self._decay(lambda p: 1 - p, self.config.final_lr, self.warmup, self._after_warmup)

    def _cosine(self) -> Multiplier:
        return self._decay(_half_cosine, self._min_lr, self.warmup, self._after_warmup)

    def _polynomial(self) -> Multiplier:
        power = self.config.power or _POLYNOMIAL_POWER
        final = self.config.final_lr
        return self._decay(lambda p: math.pow(1 - p, power), final, self.warmup, self._after_warmup)

    def _wsd(self) -> Multiplier:
        length = self._updates(self.config.decay_steps, max(self._total // 5, 1))
        return self._decay(lambda p: 1 - p, self._min_lr, self._total - length, length)

    def _decay(
        self, shape: Callable[[float], float], lowest: float | None, start: int, length: int
    ) -> Multiplier:
        """Fall from 1 at `start` to `lowest` in `length` updates, level on either side."""
        low = self._multiple(lowest)

        def multiple(t: int) -> float:
            progress = min(max(t - start, 0) / length, 1.0)
            return low + (1 - low) * shape(progress)

        return multiple

    def _step(self) -> Multiplier:
        factor = self.config.factor or _STEP_FACTOR
        warmup = self.warmup
        if self.config.milestones:
            milestones = [self._updates(milestone, 0) for milestone in self.config.milestones]
            return lambda t: factor ** sum(milestone <= t for milestone in milestones)
        every = self._updates(self.config.every, math.ceil(self._after_warmup / _STEP_STAGES))
        return lambda t: factor ** ((t - warmup) // every)

    def _exponential(self) -> Multiplier:
        every = self._updates(self.config.every, 1)
        warmup = self.warmup
        rate = self.config.rate or math.pow(_EXPONENTIAL_FINAL_MULTIPLE, every / self._after_warmup)
        return lambda t: rate ** ((t - warmup) // every)

    def _inverse_sqrt(self) -> Multiplier:
        warmup = max(self.warmup, 1)
        return lambda t: math.sqrt(warmup / max(t, 1))

    @property
    def _period(self) -> int:
        return self._updates(self.config.period, max(self._after_warmup // _CYCLES, 2))

    def _cyclical(self) -> Multiplier:
        period, warmup = self._period, self.warmup
        low = self._multiple(self._min_lr)

        def multiple(t: int) -> float:
            into_cycle = (t - warmup) % period
            height = 1 - abs(2 * into_cycle / period - 1)
            return low + (1 - low) * height

        return multiple

    def _warm_restarts(self) -> Multiplier:
        first_period, warmup = self._period, self.warmup
        low = self._multiple(self._min_lr)
        growth = self.config.mult or 1.0

        def multiple(t: int) -> float:
            into_cycle: float = t - warmup
            period: float = first_period
            if growth <= 1:
                into_cycle %= period
            while into_cycle >= period:
                into_cycle -= period
                period *= growth
            return low + (1 - low) * _half_cosine(into_cycle / period)

        return multiple

    def _one_cycle(self) -> Multiplier:
        fraction = self.config.warmup_pct
        if fraction is None:
            fraction = _ONE_CYCLE_WARMUP_FRACTION
        rise = math.floor(fraction * self._total)
        final_lr = self.lr / _ONE_CYCLE_END_DIVISOR
        decay = self._decay(_half_cosine, final_lr, rise, max(self._total - rise, 1))

        def multiple(t: int) -> float:
            if t >= rise:
                return decay(t)
            return (1 + (_ONE_CYCLE_START_DIVISOR - 1) * t / rise) / _ONE_CYCLE_START_DIVISOR

        return multiple

    def _noam(self) -> Multiplier:
        warmup = max(self._updates(self.config.warmup_steps, self._total // 10), 1)
        size = self.config.model_size or self.width or 1
        return lambda t: min(1, math.pow((t + 1) / warmup, 1.5)) / math.sqrt(size * (t + 1))

    def _user_function(self) -> Multiplier:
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
    """Return the function that the user named as a schedule, with its signature checked."""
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
    """This multiplies `optimizer.lr`."""
    best: float | None = None
    """The best score is negated where higher is better."""
    stale: int = 0
    cooling: int = 0


class Plateau:
    """`schedule: plateau`, which follows the validations as torch's ReduceLROnPlateau does."""

    def __init__(self, experiment: Experiment, warmup: int) -> None:
        config, rate = experiment.schedule, experiment.optimizer.lr
        self.state = PlateauState()
        self.patience = _PLATEAU_PATIENCE if config.patience is None else config.patience
        self._threshold = _PLATEAU_THRESHOLD if config.threshold is None else config.threshold
        self._factor = config.factor or _PLATEAU_FACTOR
        self._cooldown = config.cooldown or 0
        self._floor = min((config.min_lr or 0.0) / rate, 1.0) if rate else 0.0
        self._sign = 1 if experiment.train.direction == "min" else -1
        self._warmup = warmup

    def step(self, update: int, score: float) -> None:
        """Take in a validation's `train.metric`. Those during the warm-up do not count."""
        if update < self._warmup:
            return
        state = self.state
        score = self._sign * score
        if state.best is None or score < state.best - self._threshold * abs(state.best):
            state.best = score
            state.stale = 0
        else:
            state.stale += 1
        if state.cooling:
            state.cooling -= 1
            state.stale = 0
        if state.stale > self.patience:
            state.multiple = max(state.multiple * self._factor, self._floor)
            state.cooling = self._cooldown
            state.stale = 0
