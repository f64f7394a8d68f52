"""Scoring baselines with the code that scores a trial."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from orchestrator.data.io import blocks
from orchestrator.data.io.blocks import Array
from orchestrator.data.loader.hooks import tensors
from orchestrator.data.prepare.prepared import Prepared
from orchestrator.data.prepare.preprocessor import joined
from orchestrator.datainfo import DataInfo
from orchestrator.task import Batch, Step, Task
from orchestrator.training.evaluation import evaluate
from orchestrator.training.objective import Objective
from orchestrator.training.records import finite

Predict = Callable[[Array], Array]
"""Maps inputs to logits or values, as a model does."""

_MAX_BATCH_OUTPUTS = 2**15 - 1
"""torch works on so few values with one thread, and so gives the same bits anywhere."""
_MAX_BATCH_INPUTS = 2**21


class Baseline(NamedTuple):
    name: str
    fit: Callable[[], Sequence[Predict]]
    """Returns a model for each fold. They are valid until the next baseline is fitted."""


class Plan(NamedTuple):
    """The baselines to fit, with notes on what was sampled or left out."""

    baselines: Sequence[Baseline]
    notes: Sequence[str]


class StandIn(Task):
    """A task that scores any function's outputs with the standard loss and metrics."""

    def __init__(self, outputs: Callable[[Batch], Tensor], objective: Objective) -> None:
        super().__init__()
        self._outputs, self.objective = outputs, objective

    def step(self, batch: Batch) -> Step:
        return self.score(self.predict(batch), batch)

    def predict(self, batch: Batch) -> Tensor:
        return self._outputs(batch)


def score(
    models: Sequence[Predict], folds: Sequence[Prepared], objectives: Sequence[Objective]
) -> dict[str, float]:
    """Score a baseline, which has a model for each fold, as a trial is scored."""
    tasks = [
        StandIn(_on_tensors(model), objective)
        for model, objective in zip(models, objectives, strict=True)
    ]
    batch_size = min(_batch_size(fold.info) for fold in folds)
    metrics: dict[str, float] = {}
    if all(fold.rows.get("validation") for fold in folds):
        metrics |= _score_validation(tasks, folds, batch_size)
    if folds[0].rows.get("test"):
        metrics |= _prefixed("test", _score_test(tasks, folds, batch_size))
    return finite(metrics)


def _score_validation(
    tasks: Sequence[Task], folds: Sequence[Prepared], batch_size: int
) -> dict[str, float]:
    """Average the folds' validation metrics."""
    by_fold = [
        _prefixed("val", evaluate(task, batches_of(fold, "validation", batch_size)))
        for task, fold in zip(tasks, folds, strict=True)
    ]
    if len(folds) == 1:
        return by_fold[0]
    from orchestrator.training.folds import mean_metrics  # Only folds pay for this import.

    return mean_metrics(by_fold)


def _score_test(
    tasks: Sequence[Task], folds: Sequence[Prepared], batch_size: int
) -> dict[str, float]:
    """Score the mean of the folds' models on the test rows."""
    if len(folds) == 1:
        return evaluate(tasks[0], batches_of(folds[0], "test", batch_size))
    from orchestrator.inference.ensemble import Mean  # Only folds pay for this import.

    mean = Mean(tasks, [fold.preprocessing for fold in folds])
    by_suffix = dict(zip(mean.suffixes, folds, strict=True))
    streams = [batches_of(fold, "test", batch_size) for fold in by_suffix.values()]
    return evaluate(mean, (joined(by_suffix, batches) for batches in zip(*streams, strict=True)))


def batches_of(fold: Prepared, split: str, size: int) -> Iterator[Batch]:
    """Read a split's batches without Ray. A table is read a shard at a time."""
    if fold.info.kind == "table":
        return map(tensors, blocks.recut(fold.splits[split].read_all(), itertools.repeat(size)))
    opened = replace(fold, other_folds=()).open()
    rows = opened.test if split == "test" else opened.validation
    return rows.batches(size) if rows else iter(())


def _on_tensors(model: Predict) -> Callable[[Batch], Tensor]:
    return lambda batch: torch.from_numpy(model(batch["inputs"].numpy()))


def _batch_size(info: DataInfo) -> int:
    outputs = info.num_classes or math.prod(info.label_shape)
    return max(
        1, min(_MAX_BATCH_OUTPUTS // outputs, _MAX_BATCH_INPUTS // math.prod(info.input_shape))
    )


def _prefixed(split: str, metrics: dict[str, float]) -> dict[str, float]:
    return {f"{split}/{name}": value for name, value in metrics.items()}
