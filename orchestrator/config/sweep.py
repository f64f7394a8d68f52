"""The `sweep` section."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from orchestrator.config.section import Count, Real, Seconds, Section
from orchestrator.config.space import Dimension
from orchestrator.errors import suggest

SWEEPABLE = ("model", "data", "train", "optimizer", "schedule")

DEFAULT_SPACE: dict[str, Any] = {
    "optimizer.lr": {"loguniform": [1e-4, 1e-1]},
    "schedule": {"choice": ["constant", "cosine", {"name": "one_cycle", "warmup_pct": 0.3}]},
    "train.precision": {"choice": ["fp32", "bf16"]},
}


class AshaConfig(Section):
    grace: Count = Field(1, description="Validations that every trial gets before it can stop.")
    reduction_factor: Annotated[Real, Field(gt=1)] = Field(
        3, description="About one trial in this many goes on at each rung."
    )


class ConfirmConfig(Section):
    top: Count = Field(3, description="How many of the best settings to train again.")
    seeds: Annotated[Count, Field(ge=2)] = Field(3, description="Fresh seeds for each of them.")


class SweepConfig(Section):
    trials: Count = Field(24, description="How many settings to try. Caps a grid only if given.")
    metric: str = Field(
        "val/loss", description="What ranks the trials. Follows `train.metric` if that is set."
    )
    mode: Literal["min", "max"] = Field(
        "min", description="Unless given, `max` for a metric such as accuracy or AUC."
    )
    search: Literal["random", "tpe", "grid"] = Field(
        "random", description="`tpe` learns from finished trials; `grid` tries every combination."
    )
    asha: AshaConfig | Literal[False] = Field(
        AshaConfig(), description="Stops poor trials early. `false` runs all to the end."
    )
    concurrency: Count | Literal["auto"] = Field(
        "auto", description="Trials at a time. `auto` is as many as the cluster holds."
    )
    time_budget: Seconds | None = Field(
        None, description="After this long, such as `2h`, no trial starts and the others stop."
    )
    confirm: ConfirmConfig | None = Field(
        None, description="Train the best settings again on fresh seeds, and rank by the mean."
    )
    space: dict[str, Dimension] = Field(
        default_factory=lambda: {k: Dimension(**v) for k, v in DEFAULT_SPACE.items()},
        description="Dotted keys and their values. By default rate, schedule and precision.",
    )

    @field_validator("asha", "confirm", mode="before")
    @classmethod
    def _switched_on(cls, value: Any) -> Any:
        return {} if value is True else value

    @field_validator("confirm", mode="before")
    @classmethod
    def _switched_off(cls, value: Any) -> Any:
        return None if value is False else value

    @field_validator("space")
    @classmethod
    def _sweepable(cls, space: dict[str, Dimension]) -> dict[str, Dimension]:
        for key in space:
            if (section := key.partition(".")[0]) not in SWEEPABLE:
                raise ValueError(
                    f"{key} cannot be swept: a key starts with one of {', '.join(SWEEPABLE)}"
                    + ("" if section in ("scaling", "seed") else f". {suggest(section, SWEEPABLE)}")
                )
        return space

    @model_validator(mode="after")
    def _countable(self) -> Self:
        if self.search == "grid":
            for key, dimension in self.space.items():
                if dimension.uniform or dimension.loguniform:
                    raise ValueError(f"a grid needs choice or randint for {key}, not a range")
        return self

    def values_of(self, draw: Mapping[str, float]) -> dict[str, Any]:
        """The settings that a draw stands for: it has a number, or the index of a choice."""
        choices = {key: self.space[key].choice for key in draw}
        return {key: c[int(draw[key])] if c else draw[key] for key, c in choices.items()}

    @property
    def planned_trials(self) -> int:
        if self.search != "grid":
            return self.trials
        size = math.prod(
            d.randint[1] - d.randint[0] + 1 if d.randint else len(d.choice or ())
            for d in self.space.values()
        )
        return min(size, self.trials) if "trials" in self.model_fields_set else size
