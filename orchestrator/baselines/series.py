"""A series' baselines: the last value, and the last season."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from orchestrator.baselines.scoring import Baseline, Lineup
from orchestrator.data.io.blocks import Array
from orchestrator.data.prepare.prepared import Prepared
from orchestrator.datainfo import LABEL_MASK

LONGEST_SEASON = 1500
_MOST_WINDOWS = 1024
_MOST_LABELS = 100_000
_MOST_INPUTS = 2_000_000
_DIP = 0.2
"""A season errs less than the worst of the shorter lengths, by this share."""
_AS_GOOD = 0.05
_CHANCE, _MOST_CHANCE = 8, 0.5
"""Over the root of the number of values, the share by which errors may differ by chance."""


def lineup(folds: Sequence[Prepared]) -> Lineup:
    """The season is found in the first fold's training rows, which no fold validates."""
    info = folds[0].info
    if not (channels := list(info.target_channels)):
        return Lineup([], ["No baselines: they repeat a target's past, which is not an input."])

    def forecast(season: int, inputs: Array) -> Array:
        return repeat(inputs[:, :, channels], season, info.label_shape[0])

    def baseline(name: str, season: int) -> Baseline:
        return Baseline(name, lambda: [partial(forecast, season)] * len(folds))

    last, longest = baseline("last_value", 1), min(info.input_shape[0], LONGEST_SEASON)
    if not folds[0].splits["train"].fits:
        return Lineup([last], ["No last season: the series is too large to look for one."])
    inputs, labels = _training_windows(folds[0])
    if not (season := find_season(inputs[:, -longest:, channels], labels)):
        return Lineup([last], [f"No last season: none of up to {longest:,} steps was found."])
    note = f"The season is {season:,} steps long, as found in the training rows."
    return Lineup([last, baseline("last_season", season)], [note])


def repeat(past: Array, season: int, horizon: int) -> Array:
    """The last `season` steps of [windows, time, targets], over and over."""
    return past.take(np.arange(horizon) % season - season, axis=1)


def find_season(past: Array, future: Array) -> int | None:
    """The length at which repeating errs least, or the shortest that does about as well.

    In a smooth series short lengths err little too, so only a dip after longer errors counts.
    `future` is NaN where it was not measured.
    """
    if not (measured := ~np.isnan(future)).any():
        return None
    scale = past.std((0, 1))
    past, future = (values / np.where(scale > 0, scale, 1) for values in (past, future))
    lengths = range(1, past.shape[1] + 1)
    errors = np.array(
        [np.square(repeat(past, n, future.shape[1]) - future)[measured].mean() for n in lengths]
    )
    chance = min(_MOST_CHANCE, _CHANCE / math.sqrt(measured.sum()))
    around = np.pad(errors, 1, constant_values=np.inf)
    dips = (errors <= around[:-2]) & (errors <= around[2:])
    dips &= errors < (1 - max(_DIP, chance)) * np.maximum.accumulate(errors)
    if not dips.any():
        return None
    as_good = errors <= (1 + max(_AS_GOOD, chance)) * errors[dips].min() + 1e-9
    return int(np.argmax(dips & as_good)) + 1


def _training_windows(fold: Prepared) -> tuple[Array, Array]:
    """Drawn at random, since evenly spaced ones might all begin at one point of the season."""
    inputs, labels = (math.prod(shape) for shape in (fold.info.input_shape, fold.info.label_shape))
    count = max(4, min(_MOST_WINDOWS, _MOST_LABELS // labels, _MOST_INPUTS // inputs))
    shuffled = replace(fold, config=fold.config.model_copy(update={"shuffle": True}))
    batch = next(shuffled.open().train.batches(count))
    future = batch["labels"]
    if LABEL_MASK in batch:
        future = future.where(batch[LABEL_MASK], math.nan)
    return batch["inputs"].numpy(), future.numpy()
