"""The syntax of the search space."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from orchestrator.config.section import Real, Section, Whole
from orchestrator.errors import InputError

Draw = dict[str, float]
"""For each key a number, or the index of a choice: Tune never looks inside the user's values."""

KINDS = ("choice", "uniform", "loguniform", "randint", "lograndint")


def refuse_range(key: str, value: Any) -> None:
    """For a value that is to be a number. Only a whole key of the search space is drawn."""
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
    """The same, each order of magnitude equally likely."""
    when: dict[str, Any] | None = Field(default=None, min_length=1)
    """Other swept keys, each with a value or a list of values. Otherwise this one is not set."""
    # The indices of the choices that a resume has removed. They stay in `choice`, since earlier
    # draws are indices into it. Only the journal has this field, and so the manual does not.
    retired: list[int] | None = None

    @model_validator(mode="before")
    @classmethod
    def _one_kind(cls, value: Any) -> Any:
        if isinstance(value, cls):
            return value
        if not isinstance(value, dict) or not _has_one_kind(value) or None in value.values():
            raise ValueError(
                "should be one of {choice: [...]}, {uniform: [low, high]}, "
                "{loguniform: [low, high]}, {randint: [low, high]} and {lograndint: [low, high]}"
            )
        return value

    @model_validator(mode="after")
    def _ordered(self) -> Self:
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
        """All that a new draw can hold for it, unless that is a continuum."""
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
        """`choice`, with those that the job began with spelled as the user wrote them."""
        written = at_first or []
        return [*written, *(self.choice or [])[len(written) :]]

    def value_at(self, place: float) -> Any:
        return self.choice[int(place)] if self.choice else place

    def place_of(self, value: Any, *, bounded: bool = True) -> float | None:
        """The inverse of `value_at`. None for a value that it does not have."""
        if self.choice:
            equal = [i for i in self.places or () if named(self.choice[i]) == named(value)]
            alike = (i for i in equal if type(self.choice[i]) is type(value))  # 1 == True
            return next(alike, equal[0] if equal else None)
        assert self.bounds
        if type(value) not in (int, float) or not math.isfinite(value):
            return None
        if (self.is_whole and value % 1) or (self.is_log and value <= 0):
            return None
        if bounded and not self.bounds[0] <= value <= self.bounds[1]:
            return None
        return int(value) if self.is_whole else float(value)

    def extremes(self) -> list[Any]:
        """Enough values to tell whether all are valid: every choice, or both bounds.

        Bounds may be whole where the values between them are not, so one of those comes too.
        """
        if real := self.uniform or self.loguniform:
            return [*real, real[0] + (real[1] - real[0]) / math.pi]
        return self.offered or list(self.bounds or ())


def named(value: Any) -> Any:
    """`sgd` and {name: sgd} are one setting."""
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
