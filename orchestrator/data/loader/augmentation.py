"""Refusing user code that would augment the rows that are scored or predicted."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from orchestrator.config.data import DataConfig, RowRange
from orchestrator.data.loader.hooks import Hooks
from orchestrator.data.loader.seeding import draws, reseed
from orchestrator.errors import InputError
from orchestrator.training.randomness import keeping_random_state

TRIED_ROWS = 32
_TRIES = 3
_TRIES_IF_IT_DRAWS = 24
"""Code that draws may change only a few rows in a hundred, or none, as with a strength of 0."""


def refuse_augmented_split(config: DataConfig, hooks: Hooks, dataset: Any) -> None:
    """Refuse to hold items out of a training dataset that gives them differently each time."""
    if not hooks.only_training_is_augmented:
        return
    for key, rows in _held_out(config, len(dataset)).items():
        with keeping_random_state():
            varies = _varies(partial(_fetched, dataset, rows))
        if varies:
            raise InputError(
                "data.train gives another item each time that it is asked for one, so the rows "
                f"that data.{key} takes from it would be augmented too. Move the augmentation to "
                "a data.transform that has a parameter `training`, or give data.validation and "
                "data.test datasets of their own."
            )


def refuse_random_hooks(config: DataConfig, hooks: Hooks, items: Any, rows: Sequence[int]) -> None:
    """Refuse a `transform` or `collate` that is random outside training, by trying `rows`."""
    if not (hooks and hooks.only_training_is_augmented):
        return
    with keeping_random_state(), hooks.in_mode(training=False):
        reseed(0)
        fetched = _fetched(items, rows)

        def transformed() -> list[Any]:
            return [hooks.transformed(_copied(item), training=False) for item in fetched]

        if config.transform and not hooks.knows_training and _varies(transformed):
            raise _random_hook("transform", "inputs")
        if not config.collate or hooks.collate_knows_training:
            return
        ready = transformed()
        if _varies(lambda: hooks.collated(_copied(ready), training=False)):
            raise _random_hook("collate", "items")


def _fetched(items: Any, rows: Sequence[int]) -> list[Any]:
    return [items[row] for row in rows]


def _random_hook(key: str, argument: str) -> InputError:
    return InputError(
        f"data.{key} is random, so it would augment validation, test and predicted rows too. "
        f"Give it a parameter `training`, as in `def {key}({argument}, training)`, and augment "
        "only if that is true. An nn.Module may ask `self.training`."
    )


def _held_out(config: DataConfig, length: int) -> dict[str, list[int]]:
    """Pick some of the rows of `data.train` that each setting may hold out, by its key."""
    spans: dict[tuple[int, int], str] = {(0, length): "folds"} if config.folds else {}
    for key in ("validation", "test"):
        part = getattr(config, key)
        if isinstance(part, RowRange):
            spans.setdefault((min(part.rows[0], length - 1), min(part.rows[1], length)), key)
        elif isinstance(part, float) and part:
            spans.setdefault((0, length), key)
    return {
        key: np.unique(np.linspace(start, stop - 1, TRIED_ROWS, dtype=int)).tolist()
        for (start, stop), key in spans.items()
    }


def _varies(make: Callable[[], Any]) -> bool:
    """Tell whether results differ by seed. Comparing them also finds the code's own generators."""
    first, has_drawn = draws(make)
    first = _copied(first)
    for seed in range(1, _TRIES_IF_IT_DRAWS if has_drawn else _TRIES):
        reseed(seed)
        if _differ(first, make()):
            return True
    return False


def _copied(item: Any) -> Any:
    """Copy an item for a transform that may work in place, without the rest of a view's storage."""
    if isinstance(item, torch.Tensor):
        return item.detach().clone()
    if type(item) in (list, tuple):
        return type(item)(map(_copied, item))
    if type(item) is dict:
        return {name: _copied(value) for name, value in item.items()}
    return copy.deepcopy(item)


def _differ(one: Any, other: Any) -> bool:
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() != other.keys() or any(_differ(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) != len(other) or any(map(_differ, one, other))
    if isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor):
        one, other = one.to_dense(), other.to_dense()
        return one.shape != other.shape or not torch.equal(one.nan_to_num(), other.nan_to_num())
    one, other = np.asarray(one), np.asarray(other)  # Also numbers, texts and Pillow's images.
    if object in (one.dtype, other.dtype):
        return False  # An object of the user's own need not equal its copy.
    are_floats = one.dtype.kind == "f" and other.dtype.kind == "f"
    return not np.array_equal(one, other, equal_nan=are_floats)
