"""The settings that `init` suggests for a model, from the files in recipes/."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orchestrator.config import tree, yaml_io
from orchestrator.config.references import SHIPPED_MODELS

_FOLDER = Path(__file__).with_name("recipes")
_LENGTH_KEYS = {"train.epochs", "train.max_steps", "train.eval_every"}


def with_recipe(settings: tree.Tree, model: str, rows: int, chosen: Mapping[str, Any]) -> tree.Tree:
    """Apply a model's recipe, given the training rows and the user's own settings, `chosen`."""
    for name in _recipe_names(model, chosen):
        recipe = yaml_io.read(_FOLDER / f"{name}.yaml")
        for key, value in (recipe["settings"] | _for_size(recipe, rows)).items():
            settings = tree.assign(settings, key, value)
        # A share of the recipe's length says nothing of a length that the user sets.
        if "grace_share" in recipe and not chosen.keys() & _LENGTH_KEYS:
            grace = int(recipe["grace_share"] * settings["train"]["epochs"])
            settings = tree.assign(settings, "sweep.asha.grace", grace)
    if "train.max_steps" in chosen:
        settings = tree.without(settings, "train.epochs")
    return settings


def _recipe_names(model: str, chosen: Mapping[str, Any]) -> list[str]:
    names = ["common"]
    if model in SHIPPED_MODELS and (_FOLDER / f"{model}.yaml").is_file():
        names.append(model)
    if model == "transformers" and chosen.get("model.lora", True) in (None, False):
        names.append("without_lora")
    return names


def _for_size(recipe: Mapping[str, Any], rows: int) -> tree.Tree:
    for size in recipe.get("by_size", []):
        if rows < size.get("below", math.inf):
            return dict(size["settings"])
    return {}
