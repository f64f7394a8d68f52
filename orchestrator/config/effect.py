"""What settings affect: those that no trial would use, and those that change what is scored."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, Self, TypeVar

from orchestrator.config import tree
from orchestrator.config.data import DataConfig
from orchestrator.config.model import ModelConfig
from orchestrator.config.optimizer import OptimizerConfig
from orchestrator.config.program import LOOP_SECTIONS
from orchestrator.config.references import is_reference
from orchestrator.config.scaling import ScalingConfig
from orchestrator.config.section import Section
from orchestrator.config.space import Space, active_values, keys_in_order, places_allowed_by
from orchestrator.config.sweep import SweepConfig
from orchestrator.config.train import LOSS_KEYS, TrainConfig
from orchestrator.errors import InputError


class Settings(Protocol):
    """The part of an `Experiment` that these checks use. That class imports this module."""

    @property
    def run(self) -> Any: ...

    @property
    def model(self) -> ModelConfig: ...

    @property
    def data(self) -> DataConfig: ...

    @property
    def train(self) -> TrainConfig: ...

    @property
    def optimizer(self) -> OptimizerConfig: ...

    @property
    def scaling(self) -> ScalingConfig: ...

    @property
    def sweep(self) -> SweepConfig: ...

    def model_copy(self, *, update: Mapping[str, Any] | None = None) -> Self: ...

    def _json(self) -> tree.Tree: ...

    def _with(self, values: Mapping[str, Any]) -> Self: ...


S = TypeVar("S", bound=Settings)

_ARGUMENT = re.compile(r"(params|train\.loss|data\.(train|validation|test|transform|collate))\.")
MAX_COMBINATIONS = 512
"""If one section's values have more combinations, each key is tried on its own."""


def sections(experiment: Settings) -> tuple[str, ...]:
    """Return the sections whose keys have effects that are known here."""
    return () if experiment.run else LOOP_SECTIONS


def with_swept_arguments(experiment: S) -> S:
    """Give a value to each argument of the user's code that only the search space has."""
    space = experiment.sweep.space
    given = tree.flatten(experiment._json())
    values = {key: given.get(key, dimension.extremes()[0]) for key, dimension in space.items()}
    missing = {
        key: value
        for key, value in active_values(space, values).items()
        if key not in given and _ARGUMENT.match(key)
    }
    return experiment._with(missing)


def with_variant(experiment: S, name: str) -> S:
    """Return one of `sweep.variants` as an experiment of its own."""
    try:
        variant = experiment._with(experiment.sweep.variant_values(name))
    except InputError as error:
        raise InputError(f"sweep.variants.{name}: {error}") from None
    return variant.model_copy(update={"sweep": experiment.sweep.of_variant(name)})


def variants(experiment: S, section: str) -> Iterator[S]:
    """Yield the experiment, or each of `sweep.variants`, at the space's extremes for a section."""
    if not experiment.sweep.variants:
        yield from _extremes(experiment, section)
    for name in experiment.sweep.variants:
        yield from _extremes(with_variant(experiment, name), section)


def _extremes(experiment: S, section: str) -> Iterator[S]:
    space = experiment.sweep.space
    candidates = _values_to_try(space, section)
    combinations = itertools.islice(itertools.product(*candidates.values()), MAX_COMBINATIONS + 1)
    trials = [dict(zip(candidates, values, strict=True)) for values in combinations]
    if len(trials) > MAX_COMBINATIONS:
        first = trials[0]
        trials = [first | {key: value} for key in candidates for value in candidates[key]]
    for trial in trials:
        values = active_values(space, trial)
        try:
            yield experiment._with(values)
        except InputError as error:
            shown = ", ".join(f"{key}={value}" for key, value in values.items())
            raise InputError(f"sweep.space allows {shown}, but {error}") from None


def _values_to_try(space: Space, section: str) -> dict[str, list[Any]]:
    """Return the extremes of a section's keys, and the values that their conditions need."""
    candidates = {key: space[key].extremes() for key in space if key.partition(".")[0] == section}
    for key in reversed(keys_in_order(space)):
        if key not in candidates:
            continue
        for name, wanted in (space[key].when or {}).items():
            parent = space[name]
            known = candidates.get(name, parent.extremes())
            needed = [parent.value_at(place) for place in places_allowed_by(parent, wanted)]
            candidates[name] = known + [value for value in needed if value not in known]
    return candidates


def refuse_idle_settings(experiment: Settings) -> None:
    """Refuse a setting that has no effect, neither on `train` nor on any trial of the sweep."""
    for section in sections(experiment):
        for key, reason in getattr(experiment, section).idle_keys().items():
            if not any(
                _has_effect(getattr(v, section), key) for v in variants(experiment, section)
            ):
                raise InputError(f"{section}.{key} would have no effect: {reason}.")


def refuse_idle_dimensions(experiment: Settings) -> None:
    """Refuse a search space with an invalid value, or with a key that affects no trial."""
    for section in sections(experiment):
        idle = [getattr(v, section).idle_keys() for v in variants(experiment, section)]
        for key, reason in idle[0].items():
            if f"{section}.{key}" in experiment.sweep.space and all(key in i for i in idle):
                raise InputError(f"sweep.space: {section}.{key} would have no effect: {reason}.")


def _has_effect(section: Section, key: str) -> bool:
    return key in section.model_fields_set and key not in section.idle_keys()


def goes_to_users_code(experiment: Settings, key: str) -> bool:
    """Whether a key is an argument of the user's model or optimizer, which may ignore it."""
    section, _, inner = key.partition(".")
    if section not in ("model", "optimizer") or not inner:
        return False
    own = getattr(experiment, section)
    return is_reference(own.name) and inner not in type(own).model_fields


_SPLIT_KEYS = ("validation", "test", "folds", "seed", "split", "group", "time", "series_id")
_TARGET_KEYS = ("target", "horizon", "problem", "positive", "kind")

PROBLEM_SETTINGS = tuple(f"data.{name}" for name in (*_SPLIT_KEYS, *_TARGET_KEYS))
"""These settings change the held-out rows or their targets, so that scores are not comparable."""
LOSS_SETTINGS = (*(f"train.{name}" for name in LOSS_KEYS), "data.weight")
"""These settings change what `val/loss` and `test/loss` measure."""
