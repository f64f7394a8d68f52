"""`a.b=value` arguments."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from orchestrator.config import paths, tree, yaml_io
from orchestrator.config.space import resolve_conditions
from orchestrator.config.sweep import DEFAULT_SPACE
from orchestrator.errors import InputError


def parse(overrides: Iterable[str]) -> list[tuple[str, Any]]:
    """Parse overrides into keys and values, in order, with paths as they were written."""
    if isinstance(overrides, str):
        overrides = [overrides]
    return [_parse_one(text) for text in overrides]


def _parse_one(text: str) -> tuple[str, Any]:
    key, equals, written = text.partition("=")
    if not equals:
        raise InputError(f"{text!r} is not an override. Write key=value, like train.epochs=3.")
    key = key.strip()
    value = yaml_io.parse(written, f"The override {key}")
    if key == "name" and not isinstance(value, str):  # name=007 keeps its zeros.
        return key, written
    return key, value


def apply(settings: tree.Tree, changes: list[tuple[str, Any]], base: Path | None) -> tree.Tree:
    """Return the settings with the changes made. Their relative paths start at `base`, if given."""
    settings = _with_starting_space(settings, changes)
    settings = _without_replaced_keys(settings, changes)
    for key, written in changes:
        value = paths.anchor(key, written, base) if base else written
        settings = tree.assign(settings, key, value)
        settings = _stop_sweeping(settings, key, value)
    return settings


def _adds_variants(changes: list[tuple[str, Any]]) -> bool:
    return any(f"{key}.".startswith(tree.VARIANTS) and value is not None for key, value in changes)


def _with_starting_space(settings: tree.Tree, changes: list[tuple[str, Any]]) -> tree.Tree:
    """Spell out the search space that the changes start from, where the settings have none."""
    sweep = settings.get("sweep", {})
    if not isinstance(sweep, Mapping) or "space" in sweep:
        return settings
    if sweep.get("variants") or _adds_variants(changes):
        return tree.assign(settings, "sweep.space", {})
    dimensions = [value for key, value in changes if key.startswith(tree.SPACE)]
    if not dimensions:
        return settings
    # As in a file, a key of the user's own takes the place of the default space.
    adds_a_key = any(dimension is not None for dimension in dimensions)
    return tree.assign(settings, "sweep.space", {} if adds_a_key else DEFAULT_SPACE)


def _without_replaced_keys(settings: tree.Tree, changes: list[tuple[str, Any]]) -> tree.Tree:
    """Remove the settings that the changes take the place of."""
    final = dict(changes)
    if final.get("data.folds"):
        settings = tree.without(settings, "data.validation")
    schedulers = [value for key, value in changes if key.startswith("sweep.scheduler")]
    if _adds_variants(changes) or any(value not in (None, "asha") for value in schedulers):
        settings = tree.without(settings, "sweep.asha")
    if "model" in final:
        settings = _without_sweep_of_old_model(settings, final["model"])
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
    """Return a model's name without its folder, as only one of two names may be absolute yet."""
    name = model.get("name") if isinstance(model, Mapping) else model
    return str(name).rpartition("/")[2]


def _stop_sweeping(settings: tree.Tree, key: str, value: Any) -> tree.Tree:
    """Keep the search from undoing an override: what is overridden is no longer swept."""
    sweep = settings.get("sweep", {})
    if not isinstance(sweep, Mapping):
        return settings
    space = sweep.get("space", DEFAULT_SPACE)
    if not isinstance(space, Mapping):
        return settings
    fixed = tree.keys_set_by(key, value)
    free = {k: v for k, v in space.items() if k not in fixed and v is not None}
    free = resolve_conditions(free, {k: v for k, v in fixed.items() if k in space})
    section, _, inner = key.partition(".")
    if inner and section in free and tree.CARRIED.get(section) != inner:
        # The whole section is swept, and each of its choices would otherwise drop this key.
        free[key] = {"choice": [value]}
    return settings if free == space else tree.assign(settings, "sweep.space", free)
