"""Settings as nested mappings, addressed by dotted keys."""

from collections.abc import Mapping
from typing import Any

from orchestrator.errors import InputError

Tree = dict[str, Any]

NAMED_SECTIONS = ("model", "optimizer", "schedule")
"""Sections that may be written as just their name."""

CARRIED = {"optimizer": "lr", "schedule": "warmup_steps"}
"""These keys survive when their section is replaced, so that each can be swept on its own."""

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
    """Convert a section that is written as just its name to a mapping."""
    if section in NAMED_SECTIONS and (isinstance(value, str) or callable(value)):
        return {"name": value}
    return value


def assign(tree: Mapping[str, Any], key: str, value: Any) -> Tree:
    """Return a copy of `tree` with `key` set. A mapping replaces what was there."""
    steps = split(key)
    if not all(steps):
        raise InputError(f"{key!r} is not a key. Write it like train.epochs.")
    value = expand(key, value)
    old = tree.get(key)
    if isinstance(value, Mapping) and isinstance(old, Mapping) and CARRIED.get(key) in old:
        value = {CARRIED[key]: old[CARRIED[key]], **value}
    return _assign(tree, steps, value, in_params=steps[0] == "params")


def _assign(tree: Mapping[str, Any], steps: list[str], value: Any, in_params: bool) -> Tree:
    """Set a nested key. Below `params` the keys are the user's own, and have no short forms."""
    first, *rest = steps
    if not rest:
        return {**tree, first: value}
    if in_params and _is_kept_dotted(tree, steps):
        return {**tree, ".".join(steps): value}
    inner = tree.get(first)
    if not in_params:
        inner = _long_form(first, inner)
    if not isinstance(inner, Mapping):
        inner = {}
    return {**tree, first: _assign(inner, rest, value, in_params)}


def _long_form(key: str, value: Any) -> Any:
    """Convert a setting that is written as a bare name or path to a mapping."""
    if key in _HAVE_A_SHORT_FORM and (isinstance(value, str) or callable(value)):
        return {"path" if key == "init_from" else "name": value}
    return expand(key, value)


def _is_kept_dotted(params: Mapping[str, Any], steps: list[str]) -> bool:
    """Whether a key is dotted in `params` already, or is below a value like `optim: adam`."""
    return ".".join(steps) in params or not isinstance(params.get(steps[0]), Mapping | None)


def assign_all(tree: Mapping[str, Any], values: Mapping[str, Any]) -> Tree:
    """Set several keys, whole sections first so that they do not undo the keys inside them."""
    result = dict(tree)
    for key in sorted(values, key=lambda key: key.count(".")):
        result = assign(result, key, values[key])
    return result


def without(tree: Mapping[str, Any], key: str) -> Tree:
    """Return a copy of `tree` without the key `section.name`."""
    section, _, name = key.partition(".")
    settings = tree.get(section)
    if not isinstance(settings, Mapping):
        return dict(tree)
    return {**tree, section: {k: v for k, v in settings.items() if k != name}}


def keys_set_by(key: str, value: Any) -> Tree:
    """Return all the dotted keys that `key=value` decides, each with its value."""
    value = expand(key, value)
    keys = {key: value, key.removesuffix(".name"): value}
    if isinstance(value, Mapping):
        keys |= flatten(value, f"{key}.")
    return keys


def flatten(tree: Mapping[str, Any], prefix: str = "") -> Tree:
    flat: Tree = {}
    for key, value in tree.items():
        if isinstance(value, Mapping) and value and prefix != SPACE:
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
