"""The `sweep` section, with its schedulers and variants."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, ValidationInfo, field_validator, model_validator

from orchestrator.config import lossless, tree
from orchestrator.config.direction import Mode
from orchestrator.config.program import LOOP_SECTIONS
from orchestrator.config.references import is_reference
from orchestrator.config.section import (
    Count,
    Listed,
    Named,
    Real,
    Reference,
    Seconds,
    Section,
    as_list,
    path_as_text,
)
from orchestrator.config.space import (
    Dimension,
    Space,
    check_conditions,
    resolve_conditions,
    space_size,
)
from orchestrator.errors import InputError, suggest


def dotted(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Spell a variant's settings with dotted keys.

    `model: {dropout: 0}` means `model.dropout: 0`. A mapping under a dotted key replaces what was
    there, and so does one with a `name`, which stands for another model, optimizer or schedule.
    """
    values: dict[str, Any] = {}
    for key, value in settings.items():
        values |= {key: value} if "." in key else _flatten_section(key, value)
    return values


def _flatten_section(key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not value:
        return {key: value}
    names_another = "name" in value and not key.startswith("params")
    if names_another or not all(isinstance(name, str) for name in value):
        return {key: value}
    values: dict[str, Any] = {}
    for name, inner in value.items():
        values |= _flatten_section(f"{key}.{name}", inner)
    return values


def with_names_as_text(settings: tree.Tree) -> tree.Tree:
    """Convert the variants' names to text, since YAML reads 64 or 0.5 as a number."""
    sweep = settings.get("sweep")
    variants = sweep.get("variants") if isinstance(sweep, Mapping) else None
    if not isinstance(variants, Mapping):
        return settings
    named = {str(name): own for name, own in variants.items()}
    if len(named) < len(variants):
        raise InputError("sweep.variants: each variant needs a name of its own.")
    return tree.assign(settings, "sweep.variants", named)


def space_beside(space: Space, values: Mapping[str, Any]) -> dict[str, Dimension]:
    """Return the part of a search space that a variant with these values leaves open."""
    fixed: dict[str, Any] = {}
    for key, value in values.items():
        fixed |= tree.keys_set_by(key, value)
    free = {key: {"when": space[key].when} for key in space if key not in fixed}
    free = resolve_conditions(free, {key: value for key, value in fixed.items() if key in space})
    return {key: space[key].model_copy(update={"when": free[key].get("when")}) for key in free}


class AshaConfig(Section):
    grace: Count | Literal["auto"] = "auto"
    """Validations that every trial gets before it is judged. `auto` is a fifth of a trial's, and
    at most `train.patience`; with `run` it is 3."""
    reduction_factor: Annotated[Real, Field(gt=1)] = 3
    """About one trial in this many goes on at each rung."""
    promote: bool | Literal["auto"] = "auto"
    """Pause every trial at a rung and promote the best, in place of stopping the others. `auto`
    does so if trials can pause and `search` is `bayes`, `random` or `grid`."""


class PbtConfig(Named):
    """Population-based training."""

    name: Literal["pbt"]
    population: Annotated[Count, Field(ge=2)] = 8
    """The number of members, which are the sweep's trials."""
    every: Count = 2
    """The validations of a generation, after which the worst members go on from the best."""


SWEEPABLE = (*LOOP_SECTIONS, "params")

DEFAULT_SPACE: dict[str, Any] = {
    "optimizer.lr": {"loguniform": [1e-4, 1e-1]},
    "schedule": {"choice": ["constant", "cosine", {"name": "one_cycle", "warmup_pct": 0.3}]},
    "train.precision": {"choice": ["fp32", "bf16"]},
}


def _with_population(sweep: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in PBT's defaults: random search, and a population of `trials`."""
    scheduler = sweep["scheduler"]
    scheduler = {"name": scheduler} if isinstance(scheduler, str) else dict(scheduler)
    if "trials" in sweep:
        scheduler.setdefault("population", sweep["trials"])
    return {"search": "random", **sweep, "scheduler": scheduler}


def _component_name(component: Any) -> Any:
    if isinstance(component, PbtConfig):
        return component.name
    return component.get("name", "") if isinstance(component, Mapping) else component


def _require_sweepable(key: str, verb: str) -> None:
    if key == "seed":
        raise ValueError(
            f"seed cannot be {verb}: the luckiest would win. Set sweep.seeds, which trains each "
            "configuration on several seeds and gives their mean"
        )
    section = key.partition(".")[0]
    if section not in SWEEPABLE:
        message = f"{key} cannot be {verb}: a key starts with one of {', '.join(SWEEPABLE)}"
        if section != "scaling":  # That one is no misspelling.
            message += f". {suggest(section, SWEEPABLE)}"
        raise ValueError(message)


class ConfirmConfig(Section):
    top: Count = 3
    """How many of the best settings to train again."""
    seeds: Annotated[Count, Field(ge=2)] = 3
    """Fresh seeds for each of them."""


class ComponentConfig(Named):
    """A searcher, scheduler or callback of Ray Tune. Any further key is an argument."""

    model_config = ConfigDict(extra="allow")

    name: Reference = Field(description="Its class, or a function that returns one.")

    @model_validator(mode="before")
    @classmethod
    def _can_be_built_again(cls, value: Any) -> Any:
        given = dict(value) if isinstance(value, Mapping | cls) else {"name": value}
        name = given.pop("name", "")
        if not (isinstance(name, str) or callable(name)) or not lossless.is_plain(given):
            raise ValueError(
                "give a class with plain arguments, or a function that builds the object, so "
                "that a resume can build it again"
            )
        return value


class SweepConfig(Section):
    trials: Count = 24
    """How many settings to try, for each variant. Caps a grid only if given."""
    metric: str | Annotated[list[str], Field(min_length=1)] = "val/loss"
    """What ranks the trials. Follows `train.metric` if that is set. Several give a Pareto front."""
    mode: Mode | list[Mode] = "min"
    """`min` or `max` for each metric. By default it follows from the name, if that is known."""
    search: Literal["random", "bayes", "tpe", "grid"] | ComponentConfig = "bayes"
    """`bayes` and `tpe` learn from the trials; `grid` tries every combination. Or a searcher of
    Tune."""
    start_from: Annotated[list[str | dict[str, Any]], Listed] = Field(default=[])
    """Settings to try first, and the folders of earlier sweeps to learn from."""
    scheduler: Literal["asha"] | PbtConfig | ComponentConfig = "asha"
    """`asha`, `pbt`, or a scheduler of Ray Tune, which is given as a searcher is."""
    callbacks: Annotated[list[ComponentConfig], Listed] = Field(default=[])
    """Callbacks of Ray Tune, such as its loggers."""
    asha: AshaConfig | Literal[False] = AshaConfig()
    """Stops poor trials early. `false` runs all to the end."""
    concurrency: Count | Literal["auto"] = "auto"
    """Trials at a time. `auto` is as many as the cluster holds."""
    time_budget: Seconds | None = None
    """After this long, such as `2h`, no trial starts and the others stop."""
    confirm: ConfirmConfig | None = None
    """Train the best settings again on fresh seeds, and rank by the mean."""
    seeds: Count = 1
    """Train each configuration on this many seeds, and rank by the mean. Above 1, `asha` is off
    unless it is given."""
    variants: dict[str, dict[str, Any]] = Field(default={})
    """Named configurations, each with the dotted keys that it changes. All train to their end and
    are scored on the test split."""
    space: dict[str, Dimension] = Field(
        default_factory=lambda: {k: Dimension(**v) for k, v in DEFAULT_SPACE.items()},
        description="Dotted keys and their values. By default rate, schedule and precision, or "
        "none with `run` or `variants`.",
    )

    @model_validator(mode="before")
    @classmethod
    def _one_scheduler(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        name = _component_name(given.get("scheduler", ""))
        if name == "pbt":
            given = _with_population(given)
        elif not is_reference(name):
            return given
        if given.get("asha", False) is not False:
            raise ValueError("sweep.asha would have no effect beside sweep.scheduler. Remove it")
        return {**given, "asha": False}

    @model_validator(mode="before")
    @classmethod
    def _asha_off_for_seeds_and_variants(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        if given.get("variants"):
            return {"asha": False, "space": {}, **given}
        if given.get("seeds", 1) not in (1, "1"):
            return {"asha": False, **given}
        return given

    @field_validator("variants", mode="before")
    @classmethod
    def _check_variant_names(cls, value: Any) -> Any:
        """YAML reads a name with nothing under it as null."""
        if not isinstance(value, Mapping):
            return {} if value is None else value
        if not all(isinstance(name, str) and name.strip() for name in value):
            raise ValueError("each variant needs a name of its own, as text")
        return {name: {} if own is None else own for name, own in value.items()}

    @field_validator("variants")
    @classmethod
    def _check_variant_keys(cls, variants: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        for name, settings in variants.items():
            for key in dotted(settings):
                _require_sweepable(key, f"set by the variant {name}")
        return variants

    @model_validator(mode="after")
    def _check_seeds_and_variants(self) -> Self:
        if self.seeds > 1 and self.confirm:
            raise ValueError(
                "sweep.seeds repeats every configuration, and sweep.confirm only the best. "
                "Remove one of them"
            )
        if self.seeds > 1 and self.pbt:
            raise ValueError("sweep.seeds cannot repeat a trial whose settings pbt changes")
        if self.variants and (self.asha or self.scheduler != "asha"):
            key = "sweep.asha" if self.scheduler == "asha" else "sweep.scheduler"
            raise ValueError(f"{key} would have no effect: all variants train to their end")
        if self.variants and self.start_from:
            raise ValueError("sweep.start_from cannot be used with sweep.variants. Remove one")
        return self

    @field_validator("search", "scheduler", mode="before")
    @classmethod
    def _parse_component(cls, value: Any, info: ValidationInfo) -> Any:
        if is_reference(name := _component_name(value)):
            return ComponentConfig.model_validate(value)
        known: tuple[str, ...] = ("random", "bayes", "tpe", "grid")
        if info.field_name == "scheduler":
            if name == "pbt":
                return PbtConfig.model_validate(value)
            known = ("asha", "pbt")
        if name not in known:
            raise ValueError(
                f"should be {', '.join(known)} or a class of Ray Tune, as package.module.Class or "
                f"file.py:Class, not {name!r}. {suggest(name, known)}"
            )
        if isinstance(value, Mapping) and len(value) > 1:
            raise ValueError(f"{name} takes no arguments here")
        return name

    @field_validator("metric", mode="before")
    @classmethod
    def _require_metric(cls, value: Any) -> Any:
        if value is None:
            raise ValueError(
                "is not chosen yet. Name the score that ranks the trials, best one on validation "
                "data, here or with the override sweep.metric=NAME"
            )
        return value

    @field_validator("metric", "mode")
    @classmethod
    def _unwrap_single(cls, value: Any) -> Any:
        return value[0] if isinstance(value, list) and len(value) == 1 else value

    @field_validator("start_from", mode="before")
    @classmethod
    def _paths_as_text(cls, value: Any) -> Any:
        return [path_as_text(entry) for entry in as_list(value)]

    @field_validator("asha", "confirm", mode="before")
    @classmethod
    def _expand_switch(cls, value: Any, info: ValidationInfo) -> Any:
        if value is True:
            return {}
        if value is False and info.field_name == "confirm":
            return None
        return value

    @field_validator("space")
    @classmethod
    def _check_space(cls, space: dict[str, Dimension]) -> dict[str, Dimension]:
        for key in space:
            _require_sweepable(key, "swept")
        check_conditions(space)
        return space

    @model_validator(mode="after")
    def _a_mode_for_each_metric(self) -> Self:
        if len(set(self.metrics)) < len(self.metrics):
            raise ValueError("sweep.metric names a metric twice")
        if "mode" in self.model_fields_set and len(self.modes) != len(self.metrics):
            raise ValueError(f"sweep.mode needs min or max for each of {', '.join(self.metrics)}")
        return self

    @model_validator(mode="after")
    def _check_grid(self) -> Self:
        if self.search == "grid":
            for key, dimension in self.space.items():
                if dimension.uniform or dimension.loguniform:
                    raise ValueError(f"a grid needs choice or randint for {key}, not a range")
            if self.start_from:
                raise ValueError("sweep.start_from would have no effect: a grid has a fixed order")
        return self

    @model_validator(mode="after")
    def _check_pbt(self) -> Self:
        if not self.pbt:
            return self
        sizes = (self.pbt.population, self.planned_trials)
        if "trials" in self.model_fields_set and self.trials not in sizes:
            raise ValueError(
                f"sweep.trials is {self.trials}, but under pbt the trials are the "
                f"{self.pbt.population} members of sweep.scheduler.population"
            )
        if self.confirm:
            raise ValueError("sweep.confirm cannot repeat a trial whose settings pbt changes")
        if self.callbacks:
            raise ValueError("sweep.callbacks cannot follow a trial whose settings pbt changes")
        return self

    @property
    def pbt(self) -> PbtConfig | None:
        return self.scheduler if isinstance(self.scheduler, PbtConfig) else None

    @property
    def tune_scheduler(self) -> ComponentConfig | None:
        return self.scheduler if isinstance(self.scheduler, ComponentConfig) else None

    def values_of(self, draw: Mapping[str, float]) -> dict[str, Any]:
        """Convert a draw to the settings that it stands for."""
        return {key: self.space[key].value_at(place) for key, place in draw.items()}

    @property
    def given(self) -> list[dict[str, Any]]:
        """The entries of `start_from` that are settings, and not folders."""
        return [entry for entry in self.start_from if not isinstance(entry, str)]

    def variant_values(self, name: str | None) -> dict[str, Any]:
        """Return what a variant sets, by dotted keys. A trial of no variant has None."""
        return {} if name is None else dotted(self.variants[name])

    def of_variant(self, name: str) -> Self:
        """Return the sweep that searches one variant. A key that it sets is not searched."""
        space = space_beside(self.space, self.variant_values(name))
        return self.model_copy(update={"space": space, "variants": {}})

    @property
    def varied_keys(self) -> list[str]:
        """The keys of the space and of the variants."""
        return [*self.space, *(key for name in self.variants for key in self.variant_values(name))]

    def given_for(self, entry: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """Split one of `given`, by dotted keys, into the swept settings and the others."""
        given = self._dotted(self.given[entry]) if entry < len(self.given) else {}
        swept = {key: value for key, value in given.items() if key in self.space}
        return swept, {key: value for key, value in given.items() if key not in swept}

    def _dotted(self, settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        """Flatten settings to dotted keys, but keep the value of a swept key whole."""
        flat: dict[str, Any] = {}
        for name, value in settings.items():
            key = f"{prefix}{name}"
            if key not in self.space and isinstance(value, Mapping) and value:
                flat |= self._dotted(value, f"{key}.")
            else:
                flat[key] = value
        return flat

    @property
    def metrics(self) -> list[str]:
        return [self.metric] if isinstance(self.metric, str) else self.metric

    @property
    def modes(self) -> list[Mode]:
        return [self.mode] if isinstance(self.mode, str) else self.mode

    @property
    def has_components(self) -> bool:
        return bool(self.callbacks or self.tune_scheduler) or not isinstance(self.search, str)

    @property
    def trials_per_variant(self) -> int:
        counts = [self.of_variant(name).planned_trials for name in self.variants]
        return max(counts) if counts else self.planned_trials

    @property
    def planned_trials(self) -> int:
        """The number of configurations over all variants, not counting repeats on more seeds."""
        if self.variants:
            return sum(self.of_variant(name).planned_trials for name in self.variants)
        if not self.space:
            return 1
        trials = self.pbt.population if self.pbt else self.trials
        if self.search not in ("grid", "bayes"):
            return trials
        is_capped = self.search == "bayes" or self.pbt or "trials" in self.model_fields_set
        size = space_size(self.space)
        return int(min(size, trials) if is_capped else size)
