"""`sweep.variants`: what a named configuration sets, and what is left of the space beside it."""

from collections.abc import Mapping
from typing import Any

from orchestrator.config import conditions, tree
from orchestrator.config.space import Dimension, Space
from orchestrator.errors import InputError


def dotted(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Spell a variant's settings with dotted keys.

    `model: {dropout: 0}` means `model.dropout: 0`. A mapping under a dotted key replaces what was
    there, and so does one with a `name`, which stands for another model, optimizer or schedule.
    """
    values: dict[str, Any] = {}
    for key, value in settings.items():
        values |= {key: value} if "." in key else _opened(key, value)
    return values


def _opened(key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not value:
        return {key: value}
    names_another = "name" in value and not key.startswith("params")
    if names_another or not all(isinstance(name, str) for name in value):
        return {key: value}
    values: dict[str, Any] = {}
    for name, inner in value.items():
        values |= _opened(f"{key}.{name}", inner)
    return values


def with_names_as_text(settings: tree.Tree) -> tree.Tree:
    """YAML reads a variant's name such as 64 or 0.5 as a number."""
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
    held: dict[str, Any] = {}
    for key, written in values.items():
        value = tree.expand(key, written)
        held[key] = held[key.removesuffix(".name")] = value
        if isinstance(value, Mapping):
            held |= tree.flatten(value, f"{key}.")
    free = {key: {"when": space[key].when} for key in space if key not in held}
    free = conditions.settled(free, {key: value for key, value in held.items() if key in space})
    return {key: space[key].model_copy(update={"when": free[key].get("when")}) for key in free}
