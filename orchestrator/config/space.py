"""The search space: the values that each key may take, and the conditions (`when`) on it."""

import graphlib
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from orchestrator.config.section import Real, Section, Whole
from orchestrator.errors import InputError, suggest

Draw = dict[str, float]
"""A draw gives each key a place: a number in its range, or the index of one of its choices."""

KINDS = ("choice", "uniform", "loguniform", "randint", "lograndint")


def refuse_range(key: str, value: Any) -> None:
    """Refuse a range where a number is expected. Only a whole key of the space is drawn."""
    if isinstance(value, dict) and _has_one_kind(value) and value.keys() <= {*KINDS, "when"}:
        raise InputError(
            f"{key} is {value}, but a range is drawn only as a key of its own in sweep.space, not "
            f"inside a choice or another section. Write sweep.space: {{{key}: {value}}}."
        )


def _has_one_kind(value: dict[Any, Any]) -> bool:
    return len(value.keys() - {"when", "retired"}) == 1


class Dimension(Section):
    """The values that one key may take. Exactly one field is set, and perhaps `when`."""

    choice: list[Any] | None = Field(default=None, min_length=1)
    """One of these values."""
    uniform: tuple[Real, Real] | None = None
    """A number in [low, high]."""
    loguniform: tuple[Real, Real] | None = None
    """A number in [low, high], each order of magnitude equally likely."""
    randint: tuple[Whole, Whole] | None = None
    """A whole number from low to high, both included."""
    lograndint: tuple[Whole, Whole] | None = None
    """A whole number in [low, high], each order of magnitude equally likely."""
    when: dict[str, Any] | None = Field(default=None, min_length=1)
    """Other swept keys, each with a value or a list of values. Otherwise this one is not set."""
    # The indices of the choices that a resume has removed. They stay in `choice`, since earlier
    # draws are indices into it. Only the journal has this field, and so the manual does not.
    retired: list[int] | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_one_kind(cls, value: Any) -> Any:
        if isinstance(value, cls):
            return value
        if not isinstance(value, dict) or not _has_one_kind(value) or None in value.values():
            raise ValueError(
                "should be one of {choice: [...]}, {uniform: [low, high]}, "
                "{loguniform: [low, high]}, {randint: [low, high]} and {lograndint: [low, high]}"
            )
        return value

    @model_validator(mode="after")
    def _check_bounds(self) -> Self:
        if self.bounds and self.bounds[0] >= self.bounds[1]:
            raise ValueError(f"needs [low, high] with low below high, not {list(self.bounds)}")
        if self.loguniform and self.loguniform[0] <= 0:
            raise ValueError(
                f"loguniform needs bounds above 0, not {list(self.loguniform)}. They are the "
                "values themselves, not exponents: try [1e-4, 1e-1], or use uniform"
            )
        if self.lograndint and self.lograndint[0] < 1:
            raise ValueError(f"lograndint needs bounds from 1 on, not {list(self.lograndint)}")
        if self.retired and not set(self.retired) < set(range(len(self.choice or ()))):
            raise ValueError("has `retired`, which only a resume sets. Remove it")
        return self

    @model_serializer(mode="wrap")
    def _only_its_kind(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {kind: values for kind, values in handler(self).items() if values is not None}

    @property
    def bounds(self) -> tuple[float, float] | None:
        return self.uniform or self.loguniform or self.randint or self.lograndint

    @property
    def kind(self) -> str:
        return next(kind for kind in KINDS if getattr(self, kind))

    @property
    def is_log(self) -> bool:
        return bool(self.loguniform or self.lograndint)

    @property
    def is_whole(self) -> bool:
        return bool(self.randint or self.lograndint)

    @property
    def places(self) -> Sequence[int] | None:
        """The places that a new draw can have, or None for a range of real numbers."""
        if whole := self.randint or self.lograndint:
            return range(whole[0], whole[1] + 1)
        if not self.choice:
            return None
        places = range(len(self.choice))
        return [place for place in places if place not in self.retired] if self.retired else places

    @property
    def size(self) -> float:
        """The number of values that a new draw can have."""
        if whole := self.randint or self.lograndint:
            return whole[1] - whole[0] + 1
        return len(self.places or ()) if self.choice else math.inf

    @property
    def offered(self) -> list[Any]:
        """The choices that a new draw can have. A range has none."""
        return [self.choice[place] for place in self.places or ()] if self.choice else []

    def written_choices(self, at_first: list[Any] | None) -> list[Any]:
        """Return `choice`, with the job's original choices spelled as the user wrote them."""
        written = at_first or []
        return [*written, *(self.choice or [])[len(written) :]]

    def value_at(self, place: float) -> Any:
        return self.choice[int(place)] if self.choice else place

    def place_of(self, value: Any, *, bounded: bool = True) -> float | None:
        """Invert `value_at`. Return None for a value that this dimension does not have."""
        if self.choice:
            equal = [i for i in self.places or () if named(self.choice[i]) == named(value)]
            for place in equal:
                if type(self.choice[place]) is type(value):  # 1 equals True, so prefer its type.
                    return place
            return equal[0] if equal else None
        assert self.bounds
        if type(value) not in (int, float) or not math.isfinite(value):
            return None
        if (self.is_whole and value % 1) or (self.is_log and value <= 0):
            return None
        if bounded and not self.bounds[0] <= value <= self.bounds[1]:
            return None
        return int(value) if self.is_whole else float(value)

    def extremes(self) -> list[Any]:
        """Return enough values to tell whether all are valid: every choice, or both bounds.

        Bounds may be whole where the values between them are not, so one of those comes too.
        """
        if real := self.uniform or self.loguniform:
            return [*real, real[0] + (real[1] - real[0]) / math.pi]
        return self.offered or list(self.bounds or ())


def named(value: Any) -> Any:
    """Shorten {name: sgd} to `sgd`, which is the same setting."""
    return value["name"] if isinstance(value, dict) and value.keys() == {"name"} else value


Space = Mapping[str, Dimension]


def fits(space: Space, draw: Draw) -> bool:
    """Whether a draw lies within the bounds, and has no choice that a resume has removed."""
    for key, place in draw.items():
        dimension = space[key]
        if dimension.choice and place in (dimension.retired or ()):
            return False
        if dimension.bounds and dimension.place_of(place) is None:
            return False
    return True


def without_retired(written: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a dimension as the journal has it to what a user would write for it."""
    plain = dict(written)
    if retired := plain.pop("retired", None):
        plain["choice"] = [c for place, c in enumerate(plain["choice"]) if place not in retired]
    return plain


_MAX_PARENT_VALUES = 1000
"""A key that a condition names may have at most this many values."""


def condition_holds(wanted: Any, value: Any) -> bool:
    """Whether a value is the wanted one, or in a list of them. A mapping matches by name too."""
    spellings = [value]
    if isinstance(value, dict) and "name" in value:
        spellings.append(value["name"])
    if wanted in spellings:
        return True
    return isinstance(wanted, list) and any(spelling in wanted for spelling in spellings)


def places_allowed_by(parent: Dimension, wanted: Any) -> list[int]:
    """Return the places of a key at which a condition on it holds."""
    places = parent.places or ()
    return [place for place in places if condition_holds(wanted, parent.value_at(place))]


def keys_in_order(space: Space) -> list[str]:
    """Sort the keys so that each comes after those that its conditions name."""
    graph = {key: list(dimension.when or ()) for key, dimension in space.items()}
    return list(graphlib.TopologicalSorter(graph).static_order())


def check_conditions(space: Space) -> None:
    """Raise ValueError for a condition that can never hold."""
    for key, dimension in space.items():
        for parent, wanted in (dimension.when or {}).items():
            _check_condition(f"`when` of {key}", space, parent, wanted)
    try:
        keys_in_order(space)
    except graphlib.CycleError as error:
        raise ValueError(f"the conditions form a cycle: {' -> '.join(error.args[1])}") from None
    if not any(dimension.when for dimension in space.values()):
        return
    reachable: set[str] = set()
    for fixed, free in conditional_branches(space):
        reachable.update(fixed, free)
    for key in space:
        if key not in reachable:
            raise ValueError(f"`when` of {key} contradicts the conditions of the keys it names")


def _check_condition(where: str, space: Space, name: str, wanted: Any) -> None:
    if name not in space:
        raise ValueError(f"{where} names {name}, which is not swept. {suggest(name, space)}")
    parent = space[name]
    if parent.size > _MAX_PARENT_VALUES:
        raise ValueError(
            f"{where} names {name}, which must be a choice, or at most "
            f"{_MAX_PARENT_VALUES:,} integers"
        )
    lists_alternatives = isinstance(wanted, list) and wanted and wanted not in (parent.choice or ())
    alternatives = wanted if lists_alternatives else [wanted]
    for value in alternatives:
        if not places_allowed_by(parent, value):
            raise ValueError(f"{where} needs {name} to be {value!r}, which it never is")


def active_values(space: Space, values: Mapping[str, Any]) -> dict[str, Any]:
    """Keep the values whose conditions hold. A condition on a key that is absent is ignored."""
    kept = dict(values)
    for key in keys_in_order(space):
        for parent, wanted in (space[key].when or {}).items():
            if parent not in values:
                continue
            if parent not in kept or not condition_holds(wanted, kept[parent]):
                kept.pop(key, None)
    return kept


def inactive_keys(space: Space, values: Mapping[str, Any]) -> list[str]:
    """Return the keys that these values lack because a condition fails."""
    absent = [key for key in space if space[key].when and key not in values]
    return [key for key in absent if key not in active_values(space, {**values, key: None})]


def active_draw(space: Space, draw: Draw) -> Draw:
    """Drop the keys of a draw whose conditions fail."""
    values = active_values(space, {key: space[key].value_at(place) for key, place in draw.items()})
    return {key: draw[key] for key in space if key in values}


def conditional_branches(space: Space) -> Iterator[tuple[Draw, list[str]]]:
    """Yield each way to set the keys that conditions name, with the other keys then active."""
    parents = {name for dimension in space.values() for name in dimension.when or ()}

    def is_active(key: str, fixed: Draw) -> bool:
        for parent, wanted in (space[key].when or {}).items():
            if parent not in fixed:
                return False
            if not condition_holds(wanted, space[parent].value_at(fixed[parent])):
                return False
        return True

    def branches(fixed: Draw, unset: list[str]) -> Iterator[tuple[Draw, list[str]]]:
        if not unset:
            yield fixed, [key for key in space if key not in parents and is_active(key, fixed)]
            return
        parent, *others = unset
        if not is_active(parent, fixed):
            yield from branches(fixed, others)
            return
        for place in space[parent].places or ():
            yield from branches(fixed | {parent: place}, others)

    return branches({}, [key for key in keys_in_order(space) if key in parents])


def count_combinations(space: Space, keys: list[str]) -> float:
    return math.prod(space[key].size for key in keys)


def space_size(space: Space) -> float:
    """Count the distinct configurations in a space."""
    return sum(count_combinations(space, free) for _, free in conditional_branches(space))


def resolve_conditions(space: Mapping[str, Any], fixed: Mapping[str, Any]) -> dict[str, Any]:
    """Simplify a space, as the user writes it, once some of its former keys have fixed values.

    A condition that those values meet is removed, and so is a key whose condition they fail.
    """
    remaining = dict(space)
    for key, written in space.items():
        when = written.get("when") if isinstance(written, Mapping) else None
        if not isinstance(when, Mapping):
            continue
        decided = when.keys() & fixed.keys()
        if not decided:
            continue
        if not all(condition_holds(when[name], fixed[name]) for name in decided):
            del remaining[key]
            # No condition matches a new object, so the keys that depend on this one go too.
            return resolve_conditions(remaining, {**fixed, key: object()})
        undecided = {name: wanted for name, wanted in when.items() if name not in fixed}
        dimension = {**written, "when": undecided}
        remaining[key] = {field: value for field, value in dimension.items() if value != {}}
    return remaining
