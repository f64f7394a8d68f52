"""Finding the settings that would have no effect in any trial."""

import itertools
import re
from collections.abc import Iterator, Mapping
from typing import Any, Protocol, Self, TypeVar

from orchestrator.config import tree
from orchestrator.config.data import DataConfig
from orchestrator.config.model import ModelConfig
from orchestrator.config.optimizer import OptimizerConfig
from orchestrator.config.program import OF_OUR_LOOP
from orchestrator.config.references import is_reference
from orchestrator.config.scaling import ScalingConfig
from orchestrator.config.section import Section
from orchestrator.config.space import active_values, keys_in_order, places_allowed_by
from orchestrator.config.sweep import SweepConfig
from orchestrator.config.train import LOSS_KEYS, TrainConfig
from orchestrator.errors import InputError


class Settings(Protocol):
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
"""Of one section's values. Beyond it, each key is tried on its own."""


def sections(experiment: Settings) -> tuple[str, ...]:
    """Those whose keys we know the effect of."""
    return () if experiment.run else OF_OUR_LOOP


def with_swept_arguments(experiment: S) -> S:
    """With a value for each argument of the user's code that only the search space has."""
    given = tree.flatten(experiment._json())
    keys = [k for k in experiment.sweep.space if k not in given and _ARGUMENT.match(k)]
    space = experiment.sweep.space
    drawn = active_values(space, {k: given.get(k, d.extremes()[0]) for k, d in space.items()})
    return experiment._with({key: drawn[key] for key in keys if key in drawn})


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
    options = {k: d.extremes() for k, d in space.items() if k.partition(".")[0] == section}
    for key in reversed(keys_in_order(space)):  # and the values that its conditions need
        for name, wanted in (space[key].when or {}).items() if key in options else ():
            known = options.get(name, space[name].extremes())
            more = map(space[name].value_at, places_allowed_by(space[name], wanted))
            options[name] = known + [value for value in more if value not in known]
    combinations = itertools.islice(itertools.product(*options.values()), MAX_COMBINATIONS + 1)
    trials = [dict(zip(options, values, strict=True)) for values in combinations]
    if len(trials) > MAX_COMBINATIONS:
        trials = [trials[0] | {key: value} for key in options for value in options[key]]
    for values in (active_values(space, trial) for trial in trials):
        try:
            yield experiment._with(values)
        except InputError as error:
            shown = ", ".join(f"{key}={value}" for key, value in values.items())
            raise InputError(f"sweep.space allows {shown}, but {error}") from None


def refuse_idle_settings(experiment: Settings) -> None:
    """A setting must matter to `train`, or else to some trial of the sweep."""
    for section in sections(experiment):
        for key, reason in getattr(experiment, section).idle_keys().items():
            if not any(_matters(getattr(v, section), key) for v in variants(experiment, section)):
                raise InputError(f"{section}.{key} would have no effect: {reason}.")


def refuse_idle_dimensions(experiment: Settings) -> None:
    """Every value of the search space must be valid, and every key matter to some trial."""
    for section in sections(experiment):
        idle = [getattr(v, section).idle_keys() for v in variants(experiment, section)]
        for key, reason in idle[0].items():
            if f"{section}.{key}" in experiment.sweep.space and all(key in i for i in idle):
                raise InputError(f"sweep.space: {section}.{key} would have no effect: {reason}.")


def _matters(section: Section, key: str) -> bool:
    return key in section.model_fields_set and key not in section.idle_keys()


def goes_to_users_code(experiment: Settings, key: str) -> bool:
    """Whether a key is an argument of the user's model or optimizer, which may pass over it."""
    section, _, inner = key.partition(".")
    if section not in ("model", "optimizer") or not inner:
        return False
    own = getattr(experiment, section)
    return is_reference(own.name) and inner not in type(own).model_fields


_OF_THE_SPLIT = ("validation", "test", "folds", "seed", "split", "group", "time", "series_id")
_OF_THE_TARGETS = ("target", "horizon", "problem", "positive", "kind")

OF_THE_PROBLEM = tuple(f"data.{name}" for name in (*_OF_THE_SPLIT, *_OF_THE_TARGETS))
"""They change the held-out rows or their targets."""
OF_THE_LOSS = (*(f"train.{name}" for name in LOSS_KEYS), "data.weight")
"""They change what `val/loss` and `test/loss` measure."""
