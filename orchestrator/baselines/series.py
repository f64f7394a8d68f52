"""A series' baselines: the last value, and the last season."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from orchestrator.baselines.scoring import Baseline, Plan
from orchestrator.data.io.blocks import Array
from orchestrator.data.prepare.prepared import Prepared
from orchestrator.datainfo import LABEL_MASK

LONGEST_SEASON = 1500
_MAX_WINDOWS = 1024
_MAX_LABELS = 100_000
_MAX_INPUTS = 2_000_000
_MIN_DIP = 0.2
"""A season errs less than the worst of the shorter lengths, by this share."""
_TOLERANCE = 0.05
"""A length whose error is within this share of the lowest one does about as well."""
_NOISE = 8
"""Errors may differ by chance, by this share over the root of the number of values."""
_MAX_NOISE = 0.5


def plan(folds: Sequence[Prepared]) -> Plan:
    """Choose the baselines. The season is found in training rows that no fold validates."""
    info = folds[0].info
    channels = list(info.target_channels)
    if not channels:
        return Plan([], ["No baselines: they repeat a target's past, which is not an input."])

    def forecast(season: int, inputs: Array) -> Array:
        return repeat(inputs[:, :, channels], season, info.label_shape[0])

    def baseline(name: str, season: int) -> Baseline:
        return Baseline(name, lambda: [partial(forecast, season)] * len(folds))

    last_value = baseline("last_value", season=1)
    if not folds[0].splits["train"].fits:
        return Plan([last_value], ["No last season: the series is too large to look for one."])
    longest = min(info.input_shape[0], LONGEST_SEASON)
    inputs, labels = _training_windows(folds[0])
    season = find_season(inputs[:, -longest:, channels], labels)
    if not season:
        return Plan([last_value], [f"No last season: none of up to {longest:,} steps was found."])
    note = f"The season is {season:,} steps long, as found in the training rows."
    return Plan([last_value, baseline("last_season", season)], [note])


def repeat(past: Array, season: int, horizon: int) -> Array:
    """Repeat the last `season` steps of [windows, time, targets] until they fill the horizon."""
    return past.take(np.arange(horizon) % season - season, axis=1)


def find_season(past: Array, future: Array) -> int | None:
    """Find the length at which repeating errs least, or the shortest that does about as well.

    In a smooth series short lengths err little too, so only a dip after longer errors counts.
    `future` is NaN where it was not measured.
    """
    is_measured = ~np.isnan(future)
    if not is_measured.any():
        return None
    std = past.std((0, 1))
    scale = np.where(std > 0, std, 1)
    past, future = past / scale, future / scale

    def error_of(season: int) -> Any:
        forecast = repeat(past, season, future.shape[1])
        return np.square(forecast - future)[is_measured].mean()

    errors = np.array([error_of(season) for season in range(1, past.shape[1] + 1)])
    noise = min(_MAX_NOISE, _NOISE / math.sqrt(is_measured.sum()))
    padded = np.pad(errors, 1, constant_values=np.inf)
    is_local_minimum = (errors <= padded[:-2]) & (errors <= padded[2:])
    worst_so_far = np.maximum.accumulate(errors)
    is_dip = is_local_minimum & (errors < (1 - max(_MIN_DIP, noise)) * worst_so_far)
    if not is_dip.any():
        return None
    is_near_best = errors <= (1 + max(_TOLERANCE, noise)) * errors[is_dip].min() + 1e-9
    return int(np.argmax(is_dip & is_near_best)) + 1


def _training_windows(fold: Prepared) -> tuple[Array, Array]:
    """Draw windows at random, since evenly spaced ones might all begin at one point of a season."""
    inputs = math.prod(fold.info.input_shape)
    labels = math.prod(fold.info.label_shape)
    count = max(4, min(_MAX_WINDOWS, _MAX_LABELS // labels, _MAX_INPUTS // inputs))
    shuffled = replace(fold, config=fold.config.model_copy(update={"shuffle": True}))
    batch = next(shuffled.open().train.batches(count))
    future = batch["labels"]
    if LABEL_MASK in batch:
        future = future.where(batch[LABEL_MASK], math.nan)
    return batch["inputs"].numpy(), future.numpy()
