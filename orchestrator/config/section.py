"""What every section of the experiment file has in common."""

import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainSerializer, model_validator

from orchestrator.config.references import describe


def _no_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    part = r"(\d+(?:\.\d+)?)\s*(s|sec|m|min|h|d)\s*"
    if not re.fullmatch(f"(?:{part})+", value):
        raise ValueError(f"should be seconds, or a time such as 90s, 30m or 2h, not {value!r}")
    units = {"s": 1, "m": 60, "h": 3600, "d": 86400}
    return sum(float(number) * units[unit[0]] for number, unit in re.findall(part, value))


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


Listed = BeforeValidator(_listed)
Whole = Annotated[int, BeforeValidator(_no_boolean)]
Real = Annotated[float, BeforeValidator(_no_boolean), Field(allow_inf_nan=False)]
Count = Annotated[Whole, Field(gt=0)]
Positive = Annotated[Real, Field(gt=0)]
Seconds = Annotated[Positive, BeforeValidator(_seconds)]
Reference = Annotated[str | Callable[..., Any], PlainSerializer(describe, when_used="json")]
"""`file.py:name`, `package.module:name` or, from Python, the object itself."""


class Section(BaseModel):
    """Typed settings, with the help text of each as its docstring."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, arbitrary_types_allowed=True, use_attribute_docstrings=True
    )

    def idle_keys(self) -> dict[str, str]:
        """The keys that were given but have no effect beside the others, each with the reason.

        One is an error only if it is idle in every trial, which a section cannot know.
        """
        return {}


class Named(Section):
    """`optimizer: sgd` is short for `optimizer: {name: sgd}`."""

    bare_key: ClassVar[str] = "name"

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        return value if isinstance(value, Mapping | cls) else {cls.bare_key: value}
