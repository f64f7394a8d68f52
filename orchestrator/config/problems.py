"""pydantic's findings as sentences that name the key."""

import typing
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel, ValidationError

from orchestrator.config.tree import split
from orchestrator.errors import suggest


def explain(error: ValidationError, root: type[BaseModel]) -> str:
    """One line for each key at fault."""
    found: dict[str, list[Mapping[str, Any]]] = {}
    for problem in error.errors():
        key = _walk(root, problem["loc"], problem["type"] == "extra_forbidden")
        found.setdefault(key, []).append(problem)
    # Of a union's members, the one that got furthest is the one that was meant.
    keys = [k for k in found if not k or not any(other.startswith(f"{k}.") for other in found)]
    unknown = [k for k in keys if found[k][0]["type"] == "extra_forbidden"]
    return "\n".join(_sentence(root, key, found[key]) for key in unknown or keys)


def _sentence(root: type[BaseModel], key: str, problems: list[Mapping[str, Any]]) -> str:
    first = problems[0]
    if first["type"] == "extra_forbidden":
        return f"{key} is not a setting. {_nearest(root, key)}"
    if first["type"] == "missing":
        is_item = isinstance(first["loc"][-1], int)
        return f"{key} has too few values." if is_item else f"{key} is required."
    if own := next((p for p in problems if p["type"] == "value_error"), None):
        text = str(own["ctx"]["error"])
        text = text if not key or text.startswith(key) else f"{key}: {text}"
        return text if text.endswith((".", "?")) else f"{text}."
    wanted = " or ".join(dict.fromkeys(_wanted(problem) for problem in problems))
    sentence = f"{key} should {wanted}, not {repr(first['input'])[:80]}."
    if first["type"] == "literal_error" and isinstance(first["input"], str):
        hint = suggest(first["input"], first["ctx"]["expected"].split("'")[1::2])
        return f"{sentence} {hint}" if hint.endswith("?") else sentence
    return sentence


def _wanted(problem: Mapping[str, Any]) -> str:
    if problem["type"] in ("model_type", "dict_type", "model_attributes_type"):
        return "be a mapping of settings"
    if problem["type"] == "callable_type":
        return "be a class or function"
    if problem["type"] == "literal_error":
        return f"be {problem['ctx']['expected']}"
    return str(problem["msg"]).partition("should ")[2].partition(", ")[0] or "be valid"


def _walk(root: type[BaseModel], location: tuple[int | str, ...], unknown: bool) -> str:
    """The dotted key of a location, without the steps that pydantic adds for unions."""
    steps: list[str] = []
    section: type[BaseModel] | None = root
    keyed = False
    for index, step in enumerate(location):
        if keyed or (unknown and index == len(location) - 1):
            steps.append(str(step))
            keyed = False
        elif section and step in section.model_fields:
            steps.append(str(step))
            annotation = section.model_fields[str(step)].annotation
            keyed = typing.get_origin(annotation) is dict
            section = section_in(annotation)
    return ".".join(steps)


def section_in(annotation: Any) -> type[BaseModel] | None:
    """The section that a field holds, perhaps inside a union, list or mapping."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(section_in, typing.get_args(annotation))), None)


def _keys(section: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield f"{prefix}{name}"
        if inner := section_in(field.annotation):
            yield from _keys(inner, f"{prefix}{name}.")


def _nearest(root: type[BaseModel], key: str) -> str:
    known = list(_keys(root))
    parent, _, name = key.rpartition(".")
    parent = "sweep.space" if split(key)[:2] == ["sweep", "space"] else parent
    if key in known:
        return "Nest the keys, as in train: {epochs: 3}."
    siblings = [k.rpartition(".")[2] for k in known if k.rpartition(".")[0] == parent]
    hint = suggest(name, siblings)
    elsewhere = [k for k in known if k.endswith(f".{_SYNONYMS.get(name, name)}")]
    return f"Did you mean {elsewhere[0]!r}?" if elsewhere else hint


_SYNONYMS = {
    "learning_rate": "lr",
    "num_epochs": "epochs",
    "num_samples": "trials",
    "num_workers": "workers",
    "label": "target",
}
