"""`a.b=value` arguments."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from orchestrator.config import paths, tree, yaml_io
from orchestrator.config.space import resolve_conditions
from orchestrator.config.sweep import DEFAULT_SPACE
from orchestrator.errors import InputError


def parse(overrides: Iterable[str]) -> list[tuple[str, Any]]:
    """Keys and values in the order given, with paths as they were written."""
    if isinstance(overrides, str):
        overrides = [overrides]
    return [_parse_one(text) for text in overrides]


def _parse_one(text: str) -> tuple[str, Any]:
    key, equals, written = text.partition("=")
    if not equals:
        raise InputError(f"{text!r} is not an override. Write key=value, like train.epochs=3.")
    key = key.strip()
    value = yaml_io.parse(written, f"The override {key}")
    return key, written if key == "name" and not isinstance(value, str) else value


def apply(settings: tree.Tree, changes: list[tuple[str, Any]], base: Path | None) -> tree.Tree:
    """`settings` with the changes made, their paths taken from `base` if there is one."""
    swept = [value for key, value in changes if key.startswith(tree.SPACE)]
    sweep = settings.get("sweep", {})
    adds_variants = any(f"{key}.".startswith(tree.VARIANTS) and v is not None for key, v in changes)
    if adds_variants:
        settings = tree.without(settings, "sweep.asha")
    if isinstance(sweep, Mapping) and (adds_variants or sweep.get("variants")):
        settings = tree.assign(settings, "sweep.space", sweep.get("space", {}))
    elif swept and isinstance(sweep, Mapping) and "space" not in sweep:
        # As in a file, a key of the user's own takes the place of the default space.
        adds = any(value is not None for value in swept)
        settings = tree.assign(settings, "sweep.space", {} if adds else DEFAULT_SPACE)
    if dict(changes).get("data.folds"):
        settings = tree.without(settings, "data.validation")
    schedulers = [value for key, value in changes if key.startswith("sweep.scheduler")]
    if any(value not in (None, "asha") for value in schedulers):
        settings = tree.without(settings, "sweep.asha")
    if "model" in dict(changes):
        settings = _without_sweep_of_old_model(settings, dict(changes)["model"])
    for key, written in changes:
        value = paths.anchor(key, written, base) if base else written
        settings = _hold(tree.assign(settings, key, value), key, value)
    return settings


def _without_sweep_of_old_model(settings: tree.Tree, new_model: Any) -> tree.Tree:
    """`model=OTHER` replaces a model's arguments, and so also those that are swept."""
    sweep = settings.get("sweep")
    space = sweep.get("space") if isinstance(sweep, Mapping) else None
    if not isinstance(space, Mapping) or _name_of(new_model) == _name_of(settings.get("model")):
        return settings
    if "model" in space or "model.name" in space:  # The space is not that of one model.
        return settings
    others = {key: kind for key, kind in space.items() if not str(key).startswith("model.")}
    return tree.assign(settings, "sweep.space", others)


def _name_of(model: Any) -> str:
    """Without the folder of its file, which only one of two names may have been given yet."""
    name = model.get("name") if isinstance(model, Mapping) else model
    return str(name).rpartition("/")[2]


def _hold(settings: tree.Tree, key: str, value: Any) -> tree.Tree:
    """Keep the search from undoing an override: what is overridden is no longer swept."""
    sweep = settings.get("sweep", {})
    if not isinstance(sweep, Mapping):
        return settings
    space = sweep.get("space", DEFAULT_SPACE)
    if not isinstance(space, Mapping):
        return settings
    value = tree.expand(key, value)
    held = dict.fromkeys([key, key.removesuffix(".name")], value)
    if isinstance(value, Mapping):
        held |= tree.flatten(value, f"{key}.")
    free = {k: v for k, v in space.items() if k not in held and v is not None}
    free = resolve_conditions(free, {k: v for k, v in held.items() if k in space})
    section, _, inner = key.partition(".")
    if inner and section in free and tree.CARRIED.get(section) != inner:
        free[key] = {"choice": [value]}  # each choice of the section would drop it otherwise
    return settings if free == space else tree.assign(settings, "sweep.space", free)
