"""The `optimizer` and `schedule` sections."""

from typing import Annotated, Any, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from orchestrator.config.references import is_reference
from orchestrator.config.section import (
    Count,
    Duration,
    Interval,
    Named,
    Positive,
    Real,
    Reference,
    Whole,
)
from orchestrator.errors import suggest

_COMMON_OPTIMIZER_KEYS = ("maximize", "foreach", "fused")
_ADAM_KEYS = ("betas", "eps", "amsgrad", "capturable", *_COMMON_OPTIMIZER_KEYS)
# Listed here so that a misspelling is caught without importing torch.
BUILT_IN_OPTIMIZERS = {
    "adamw": _ADAM_KEYS,
    "adam": _ADAM_KEYS,
    "sgd": ("momentum", "dampening", "nesterov", *_COMMON_OPTIMIZER_KEYS),
    "adagrad": ("lr_decay", "initial_accumulator_value", "eps", *_COMMON_OPTIMIZER_KEYS),
}


class OptimizerConfig(Named):
    """Which optimizer to use. Any further key, such as `momentum` or `betas`, goes to it."""

    model_config = ConfigDict(extra="allow")

    name: Reference = "adamw"
    """`adamw`, `adam`, `sgd`, `adagrad`, or a class such as `torch.optim.RMSprop`."""
    lr: Annotated[Real, Field(ge=0)] = 1e-3
    """The learning rate that the schedule starts from or peaks at."""
    weight_decay: Annotated[Real, Field(ge=0)] | None = 0.01
    """Decoupled for `adamw`, an L2 penalty for the others. The default is for `adamw`; other
    optimizers keep their own, which is 0 in torch."""

    @property
    def arguments(self) -> dict[str, Any]:
        """The keywords for the optimizer's constructor."""
        decay = {} if self.weight_decay is None else {"weight_decay": self.weight_decay}
        return {"lr": self.lr, **decay, **(self.model_extra or {})}

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: Any) -> Any:
        if not is_reference(name) and name not in BUILT_IN_OPTIMIZERS:
            raise ValueError(f"{name!r} is no optimizer. {suggest(name, BUILT_IN_OPTIMIZERS)}")
        return name

    @model_validator(mode="after")
    def _check_arguments(self) -> Self:
        if self.name != "adamw" and "weight_decay" not in self.model_fields_set:
            self.__dict__["weight_decay"] = None  # Still counts as unset.
        if isinstance(self.name, str) and self.name in BUILT_IN_OPTIMIZERS:
            known = (*type(self).model_fields, *BUILT_IN_OPTIMIZERS[self.name])
            for key in self.model_extra or {}:
                if key not in known:
                    hint = suggest("lr" if key == "learning_rate" else key, known)
                    raise ValueError(f"optimizer.{key} is no setting of {self.name}. {hint}")
        return self


Rate = Annotated[Real, Field(ge=0)]

_LENGTH_KEYS = ("warmup_steps", "total_steps")
SCHEDULE_KEYS = {
    "constant": ("warmup_steps",),
    "linear": (*_LENGTH_KEYS, "final_lr"),
    "cosine": (*_LENGTH_KEYS, "min_lr"),
    "polynomial": (*_LENGTH_KEYS, "final_lr", "power"),
    "step": (*_LENGTH_KEYS, "factor", "every", "milestones"),
    "exponential": (*_LENGTH_KEYS, "rate", "every"),
    "one_cycle": ("total_steps", "warmup_pct"),
    "noam": (*_LENGTH_KEYS, "model_size"),
    "inverse_sqrt": ("warmup_steps",),
    "wsd": (*_LENGTH_KEYS, "decay_steps", "min_lr"),
    "cyclical": (*_LENGTH_KEYS, "period", "min_lr"),
    "warm_restarts": (*_LENGTH_KEYS, "period", "mult", "min_lr"),
    "plateau": ("warmup_steps", "factor", "patience", "threshold", "cooldown", "min_lr"),
}


class ScheduleConfig(Named):
    """How the learning rate changes. A length is in updates, epochs (`2ep`) or percent (`5%`)."""

    name: Reference = Field(
        default="constant",
        description=f"{', '.join(f'`{name}`' for name in SCHEDULE_KEYS)}, or `file.py:function`: "
        "a function of (update, total updates) that returns a multiple of `optimizer.lr`.",
    )
    warmup_steps: Duration | None = None
    """The rate rises from 0 for this long. By default 0, or 10% for `noam`. Not for `one_cycle`."""
    total_steps: Interval | None = None
    """The length that the schedule spans. By default the run's."""
    min_lr: Rate | None = None
    """`cosine`, `wsd`, `cyclical`, `warm_restarts`, `plateau`: the lowest rate. By default 0."""
    final_lr: Rate | None = None
    """`linear`, `polynomial`: the rate at the end. By default 0."""
    power: Positive | None = None
    """`polynomial`: the exponent. By default 2."""
    factor: Positive | None = None
    """`step`, `plateau`: what each drop multiplies the rate by. By default 0.1."""
    every: Interval | None = None
    """`step`: the time between drops, by default a third of the run. `exponential`: the time
    between decays, by default 1."""
    milestones: Annotated[list[Duration], Field(min_length=1)] | None = None
    """`step`: when the rate drops, in place of `every`."""
    rate: Positive | None = None
    """`exponential`: the factor of each decay. By default the run ends at 1% of `optimizer.lr`."""
    warmup_pct: Annotated[Real, Field(ge=0, lt=1)] | None = None
    """`one_cycle`: the fraction of the run that rises. By default 0.3."""
    model_size: Count | None = None
    """`noam`: the model's width. By default the model's own where known, else 1."""
    decay_steps: Interval | None = None
    """`wsd`: the length of the final decay. By default 20%."""
    period: Interval | None = None
    """`cyclical`, `warm_restarts`: the length of the first cycle. By default 25%."""
    mult: Annotated[Real, Field(ge=1)] | None = None
    """`warm_restarts`: each cycle is this many times the last. By default 1."""
    patience: Annotated[Whole, Field(ge=0)] | None = None
    """`plateau`: how many validations in a row may fail to improve `train.metric`. One more drops
    the rate. By default 2."""
    threshold: Annotated[Real, Field(ge=0, lt=1)] | None = None
    """`plateau`: the share of the best score that an improvement must exceed. By default 0.0001."""
    cooldown: Annotated[Whole, Field(ge=0)] | None = None
    """`plateau`: the validations after a drop that do not count as failures. By default 0."""

    @field_validator("name")
    @classmethod
    def _check_name(cls, name: Any) -> Any:
        if not is_reference(name) and name not in SCHEDULE_KEYS:
            raise ValueError(f"{name!r} is no schedule. {suggest(name, SCHEDULE_KEYS)}")
        return name

    @model_validator(mode="after")
    def _check_arguments(self) -> Self:
        if self.name == "step" and self.every and self.milestones:
            raise ValueError("give schedule.every or schedule.milestones, not both")
        if self.name == "plateau" and (self.factor or 0) >= 1:
            raise ValueError("schedule.factor should be below 1, since a plateau lowers the rate")
        return self

    def idle_keys(self) -> dict[str, str]:
        name = "user's own" if is_reference(self.name) else str(self.name)
        used = SCHEDULE_KEYS.get(name, _LENGTH_KEYS)
        idle = {}
        for key, value in self:
            if key == "name" or value is None or key in used:
                continue
            users = [schedule for schedule, keys in SCHEDULE_KEYS.items() if key in keys]
            idle[key] = f"the {name} schedule does not use it; it is for {', '.join(users)}"
        return idle
