"""What all sections of the experiment file share: base classes, types and error messages."""

import os
import re
import typing
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    ValidationError,
    model_validator,
)

from orchestrator.config.references import describe
from orchestrator.config.tree import split
from orchestrator.errors import suggest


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


def as_list(value: Any) -> Any:
    if value is None:
        return []
    return value if isinstance(value, list | tuple) else [value]


def path_as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Listed = BeforeValidator(as_list)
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
        """Return the given keys that the other keys leave without effect, each with the reason.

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


_WITH_UNIT = re.compile(r"(\d+\.?\d*|\.\d+)\s*(ep|%)")


def _check_duration(value: Any) -> int | str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if isinstance(value, str) and value.isdecimal():
        value = int(value)
    if type(value) is int and value >= 0:
        return value
    if isinstance(value, str) and (match := _WITH_UNIT.fullmatch(value)):
        if match[2] == "%" and float(match[1]) > 100:
            raise ValueError("should be at most 100% of the run")
        return value
    raise ValueError("should be a number of updates, epochs such as 2ep, or a share such as 5%")


def _check_interval(value: Any) -> int | str:
    duration = _check_duration(value)
    if not _amount_and_unit(duration)[0]:
        raise ValueError("should be greater than 0")
    return duration


def _amount_and_unit(duration: int | str) -> tuple[float, str]:
    match = _WITH_UNIT.fullmatch(str(duration))
    return (float(match[1]), match[2]) if match else (float(duration), "")


Duration = Annotated[int | str, PlainValidator(_check_duration, json_schema_input_type=int | str)]
"""A length of training is in updates (`100`), epochs (`20ep`) or a part of the run (`5%`)."""
Interval = Annotated[int | str, PlainValidator(_check_interval, json_schema_input_type=int | str)]
"""An interval is a duration above zero."""


def in_updates(duration: int | str, *, epoch: int | None, total: int) -> int:
    """Convert a duration to updates, given those of an epoch and the run. Only 0 becomes 0."""
    amount, unit = _amount_and_unit(duration)
    if unit == "ep":
        if epoch is None:
            raise ValueError(f"{duration} needs the number of updates in an epoch")
        amount *= epoch
    elif unit == "%":
        amount *= total / 100
    return max(round(amount), 1) if amount else 0


def explain(error: ValidationError, root: type[BaseModel]) -> str:
    """Turn pydantic's errors into one sentence for each key at fault."""
    by_key: dict[str, list[Mapping[str, Any]]] = {}
    for problem in error.errors():
        key = _dotted_key(root, problem["loc"], problem["type"] == "extra_forbidden")
        by_key.setdefault(key, []).append(problem)

    def has_deeper_error(key: str) -> bool:
        return bool(key) and any(other.startswith(f"{key}.") for other in by_key)

    # Of a union's members, the one that got furthest is the one that was meant.
    keys = [key for key in by_key if not has_deeper_error(key)]
    unknown = [key for key in keys if by_key[key][0]["type"] == "extra_forbidden"]
    return "\n".join(_sentence(root, key, by_key[key]) for key in unknown or keys)


def _sentence(root: type[BaseModel], key: str, problems: list[Mapping[str, Any]]) -> str:
    first = problems[0]
    if first["type"] == "extra_forbidden":
        return f"{key} is not a setting. {_suggest_key(root, key)}"
    if first["type"] == "missing":
        is_item = isinstance(first["loc"][-1], int)
        return f"{key} has too few values." if is_item else f"{key} is required."
    from_validators = [problem for problem in problems if problem["type"] == "value_error"]
    if from_validators:
        text = str(from_validators[0]["ctx"]["error"])
        if not text.startswith(key):
            text = f"{key}: {text}"
        return text if text.endswith((".", "?")) else f"{text}."
    wanted = " or ".join(dict.fromkeys(_requirement(problem) for problem in problems))
    sentence = f"{key} should {wanted}, not {repr(first['input'])[:80]}."
    if first["type"] == "literal_error" and isinstance(first["input"], str):
        hint = suggest(first["input"], first["ctx"]["expected"].split("'")[1::2])
        return f"{sentence} {hint}" if hint.endswith("?") else sentence
    return sentence


def _requirement(problem: Mapping[str, Any]) -> str:
    if problem["type"] in ("model_type", "dict_type", "model_attributes_type"):
        return "be a mapping of settings"
    if problem["type"] == "callable_type":
        return "be a class or function"
    if problem["type"] == "literal_error":
        return f"be {problem['ctx']['expected']}"
    return str(problem["msg"]).partition("should ")[2].partition(", ")[0] or "be valid"


def _dotted_key(root: type[BaseModel], location: tuple[int | str, ...], unknown: bool) -> str:
    """Convert an error's location to a dotted key, without the steps that unions add."""
    steps: list[str] = []
    section: type[BaseModel] | None = root
    in_mapping = False
    for index, step in enumerate(location):
        if in_mapping or (unknown and index == len(location) - 1):
            steps.append(str(step))
            in_mapping = False
        elif section and step in section.model_fields:
            steps.append(str(step))
            annotation = section.model_fields[str(step)].annotation
            in_mapping = typing.get_origin(annotation) is dict
            section = section_in(annotation)
    return ".".join(steps)


def section_in(annotation: Any) -> type[BaseModel] | None:
    """Return the section that a field holds, perhaps inside a union, list or mapping."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    for argument in typing.get_args(annotation):
        if section := section_in(argument):
            return section
    return None


def _all_keys(section: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield f"{prefix}{name}"
        if inner := section_in(field.annotation):
            yield from _all_keys(inner, f"{prefix}{name}.")


def _suggest_key(root: type[BaseModel], key: str) -> str:
    known = list(_all_keys(root))
    if key in known:
        return "Nest the keys, as in train: {epochs: 3}."
    parent, _, name = key.rpartition(".")
    for candidate in known:
        if candidate.endswith(f".{_SYNONYMS.get(name, name)}"):
            return f"Did you mean {candidate!r}?"
    if split(key)[:2] == ["sweep", "space"]:
        parent = "sweep.space"
    siblings = [other.rpartition(".")[2] for other in known if other.rpartition(".")[0] == parent]
    return suggest(name, siblings)


_SYNONYMS = {
    "learning_rate": "lr",
    "num_epochs": "epochs",
    "num_samples": "trials",
    "num_workers": "workers",
    "label": "target",
}
