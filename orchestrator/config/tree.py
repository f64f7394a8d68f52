"""Settings as nested mappings, addressed by dotted keys."""

from collections.abc import Mapping
from typing import Any

from orchestrator.errors import InputError

Tree = dict[str, Any]

NAMED_SECTIONS = ("model", "optimizer", "schedule")
"""Sections that may be written as just their name."""

CARRIED = {"optimizer": "lr", "schedule": "warmup_steps"}
"""What outlives the replacement of its section, so that it can be set or swept on its own."""

SPACE = "sweep.space."
VARIANTS = "sweep.variants."
_HAVE_A_SHORT_FORM = (
    "init_from",
    "loss",
    "search",
    "scheduler",
    "transform",
    "collate",
    "train",
    "validation",
    "test",
)


def split(key: str) -> list[str]:
    """Split a dotted key. A key of the search space or of a variant is one step, dots and all."""
    if key.startswith(VARIANTS):
        return ["sweep", "variants", *key.removeprefix(VARIANTS).split(".", 1)]
    if key.startswith(SPACE):
        return ["sweep", "space", key.removeprefix(SPACE)]
    return key.split(".")


def expand(section: str, value: Any) -> Any:
    """A section that is written as its name, as a mapping."""
    if section in NAMED_SECTIONS and (isinstance(value, str) or callable(value)):
        return {"name": value}
    return value


def assign(tree: Mapping[str, Any], key: str, value: Any) -> Tree:
    """A copy of `tree` with `key` set. A mapping replaces what was there."""
    steps = split(key)
    if not all(steps):
        raise InputError(f"{key!r} is not a key. Write it like train.epochs.")
    value = expand(key, value)
    old = tree.get(key)
    if isinstance(value, Mapping) and isinstance(old, Mapping) and CARRIED.get(key) in old:
        value = {CARRIED[key]: old[CARRIED[key]], **value}
    return _assign(tree, steps, value, free=steps[0] == "params")


def _assign(tree: Mapping[str, Any], steps: list[str], value: Any, free: bool = False) -> Tree:
    first, *rest = steps
    if not rest:
        return {**tree, first: value}
    if free and _is_kept_dotted(tree, steps):
        return {**tree, ".".join(steps): value}
    inner = tree.get(first) if free else expand(first, tree.get(first))
    if not free and first in _HAVE_A_SHORT_FORM and (isinstance(inner, str) or callable(inner)):
        inner = {"path" if first == "init_from" else "name": inner}
    return {**tree, first: _assign(inner if isinstance(inner, Mapping) else {}, rest, value, free)}


def _is_kept_dotted(params: Mapping[str, Any], steps: list[str]) -> bool:
    """It may be written so, or lie below a value that has to stay, as `optim: adam` for Hydra."""
    return ".".join(steps) in params or not isinstance(params.get(steps[0]), Mapping | None)


def assign_all(tree: Mapping[str, Any], values: Mapping[str, Any]) -> Tree:
    """Whole sections first, so that they do not undo the keys inside them."""
    result = dict(tree)
    for key in sorted(values, key=lambda key: key.count(".")):
        result = assign(result, key, values[key])
    return result


def without(tree: Mapping[str, Any], key: str) -> Tree:
    section, _, name = key.partition(".")
    if not isinstance(own := tree.get(section), Mapping):
        return dict(tree)
    return {**tree, section: {k: v for k, v in own.items() if k != name}}


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Tree:
    flat: Tree = {}
    for key, value in tree.items():
        if isinstance(value, Mapping) and value and prefix != SPACE:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
