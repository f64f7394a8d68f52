"""The syntax of the search space."""

import math
from typing import Any, Self

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from orchestrator.config.section import Real, Section, Whole
from orchestrator.errors import InputError


def refuse_range(key: str, value: Any) -> None:
    """For a value that is to be a number. Only a whole key of the search space is drawn."""
    if (
        isinstance(value, dict)
        and len(value) == 1
        and value.keys() <= Dimension.model_fields.keys()
    ):
        raise InputError(
            f"{key} is {value}, but a range is drawn only as a key of its own in sweep.space, not "
            f"inside a choice or another section. Write sweep.space: {{{key}: {value}}}."
        )


class Dimension(Section):
    """The values that one key may take. Exactly one field is set."""

    choice: list[Any] | None = Field(default=None, min_length=1)
    """One of these values."""
    uniform: tuple[Real, Real] | None = None
    """A number in [low, high]."""
    loguniform: tuple[Real, Real] | None = None
    """A number in [low, high], each order of magnitude equally likely."""
    randint: tuple[Whole, Whole] | None = None
    """A whole number from low to high, both included."""

    @model_validator(mode="before")
    @classmethod
    def _one_kind(cls, value: Any) -> Any:
        if isinstance(value, cls):
            return value
        if not isinstance(value, dict) or len(value) != 1 or None in value.values():
            raise ValueError(
                "should be one of {choice: [...]}, {uniform: [low, high]}, "
                "{loguniform: [low, high]} and {randint: [low, high]}"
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
        return self

    @model_serializer(mode="wrap")
    def _only_its_kind(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {kind: values for kind, values in handler(self).items() if values is not None}

    @property
    def bounds(self) -> tuple[float, float] | None:
        return self.uniform or self.loguniform or self.randint

    def extremes(self) -> list[Any]:
        """Enough values to tell whether all are valid: every choice, or both bounds.

        Bounds may be whole where the values between them are not, so one of those comes too.
        """
        if real := self.uniform or self.loguniform:
            return [*real, real[0] + (real[1] - real[0]) / math.pi]
        return self.choice or list(self.bounds or ())
