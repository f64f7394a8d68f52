"""Metrics over a whole split, with every row counted once."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from orchestrator.config.train import TrainConfig
from orchestrator.errors import InputError
from orchestrator.task import Batch, Step, Task
from orchestrator.training.batches import MicroBatcher, on_device, placed, rows_of
from orchestrator.training.contract import Rows
from orchestrator.training.determinism import outside_deterministic_mode
from orchestrator.training.devices import device_of
from orchestrator.training.distributed import SINGLE_PROCESS, ProcessGroup
from orchestrator.training.label_mask import ADVICE, MaskedSteps
from orchestrator.training.meter import Meter, Totals, means
from orchestrator.training.named_metrics import KEY, replay
from orchestrator.training.objective import Objective

Observations = Mapping[str, Sequence[tuple[Tensor, ...]]]
CompiledStep = Callable[[Task, Batch], Step | None]
"""Gives the step of a task on a batch, or None where that has to run eagerly."""

BATCHES_KEPT_APART = 16
"""The small results of so many batches are then joined. Each that is kept lies between freed
activations, and keeps malloc from using their memory again: gigabytes over a million rows."""


class Scores(NamedTuple):
    """The sums and observations of one process's part of the rows."""

    totals: Totals
    observed: Observations
    rows: int


def evaluate(
    task: Task,
    batches: Iterable[Batch],
    *,
    group: ProcessGroup = SINGLE_PROCESS,
    compiled: CompiledStep | None = None,
) -> dict[str, float]:
    """`loss`, `rows` and the task's metrics, in fp32. In a group, each passes its own batches."""
    return combine(task, group.gather(score(task, batches, compiled)))


def score(task: Task, batches: Iterable[Batch], compiled: CompiledStep | None = None) -> Scores:
    meter, observer, masked = Meter(), _Observer(task), MaskedSteps(task)
    rows = 0
    with evaluating(task):
        for number, batch in enumerate(filter(rows_of, batches), start=1):
            step = compiled(task, batch) if compiled else None
            step = checked(step or masked(task.step, batch), rows_of(batch))
            meter.add(step)
            observer.add(step)
            rows += rows_of(batch)
            if number % BATCHES_KEPT_APART == 0:
                meter.totals()
                observer.join_recent()
    observer.join_recent()
    return Scores(meter.totals(), observer.observations, rows)


class _Observer:
    """Collects `Step.observed`. A metric of the task's own gets each batch's values apart."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._recent: dict[str, list[tuple[Tensor, ...]]] = defaultdict(list)
        self.observations: dict[str, list[tuple[Tensor, ...]]] = {}

    def add(self, step: Step) -> None:
        for name, values in step.observed.items():
            self._recent[name].append(tuple(value.cpu() for value in values))

    def join_recent(self) -> None:
        for name, updates in self._recent.items():
            if name in ("auc", KEY) and name not in self._own_metrics:
                updates = [tuple(map(torch.cat, zip(*updates, strict=True)))]
            self.observations.setdefault(name, []).extend(updates)
        self._recent.clear()

    @functools.cached_property
    def _own_metrics(self) -> set[str]:
        return set(self._task.whole_set_metrics())


def combine(task: Task, parts: Sequence[Scores]) -> dict[str, float]:
    observed, rows = [p.observed for p in parts], sum(p.rows for p in parts)
    metrics = means(p.totals for p in parts)
    masks_gaps = isinstance(task.objective, Objective) and task.objective.info.masks_gaps
    if masks_gaps and rows and "loss" not in metrics:
        raise InputError(
            f"data.target: none of the {rows:,} windows can be scored, as their targets are "
            f"missing. A loss that takes whole windows leaves out those with any gap. {ADVICE}"
        )
    with outside_deterministic_mode():
        metrics |= _whole_set(task, observed)
        metrics |= _further(task, observed, metrics) if rows else {}
    if isinstance(task.objective, Objective) and task.objective.info.next_token and metrics:
        metrics.setdefault(
            "perplexity", torch.tensor(metrics["loss"], dtype=torch.float64).exp().item()
        )
    return metrics | {"rows": rows}


def placed_batches(
    task: Task, rows: Rows, train: TrainConfig, group: ProcessGroup, together: bool = True
) -> Iterator[Batch]:
    """This worker's micro-batches of a split, on the task's device. Keeps `task.position` true.

    Every worker gets as many, some perhaps without rows. `together` is as for `placed`.
    """
    cut, device = MicroBatcher(train.batch_size, train.grad_accum_steps, group), device_of(task)
    rows = placed(rows, train, device, together)
    for batch in on_device(
        rows.batches(train.batch_size, rank=group.rank, workers=group.size), device
    ):
        parts = cut(batch)
        for _ in range(train.grad_accum_steps - len(parts)):
            parts.append(({name: values[:0] for name, values in batch.items()}, parts[-1][1]))
        for part, offset in parts:
            if (task.position.offset, task.position.batch_size) != (offset, train.batch_size):
                task.position = dataclasses.replace(
                    task.position, offset=offset, batch_size=train.batch_size
                )
            yield part


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    """Eval mode without gradients. Afterwards each layer is in the mode that it had."""
    training = [layer for layer in module.modules() if layer.training]
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        if training:
            module.train()
            for layer in set(module.modules()).difference(training):
                layer.training = False


def checked(step: Any, rows: int) -> Step:
    """What `Task.step` returned, with its count filled in."""
    if not isinstance(step, Step) or not isinstance(step.loss, Tensor):
        raise InputError(
            "model: step(batch) should return orchestrator.Step(loss, …) with a tensor as its "
            f"loss, but returned {step!r:.80}."
        )
    if step.loss.numel() != 1:
        raise InputError(
            f"model: the loss should be one number, a mean, but has shape {list(step.loss.shape)}."
        )
    return Step(step.loss, step.metrics, rows, step.observed) if step.count is None else step


def _whole_set(task: Task, workers: Sequence[Observations]) -> dict[str, float]:
    """Replays all workers' observations: torchmetrics' own sync fails on a worker with none."""
    metrics = task.whole_set_metrics()
    results: dict[str, float] = {}
    for name in dict.fromkeys(name for observed in workers for name in observed):
        updates = [values for observed in workers for values in observed.get(name, ())]
        if name in metrics:
            results.update(replay(name, metrics[name], updates))
        elif name == "auc":
            results.update(_auc(*(torch.cat(column) for column in zip(*updates, strict=True))))
        elif name != KEY:
            raise InputError(f"model: Step.observed has {name!r}, but whole_set_metrics does not.")
    return results


def _further(
    task: Task, workers: Sequence[Observations], others: Mapping[str, float]
) -> dict[str, float]:
    """Those of `train.metrics`."""
    if not (isinstance(task.objective, Objective) and task.objective.metrics.configs):
        return {}
    if not (kept := [values for observed in workers for values in observed.get(KEY, ())]):
        raise InputError(
            f"{KEY}: this model shows no predictions to score. A module returns them beside its "
            "loss, as `logits`. A Task returns the Step of self.score(outputs, batch), or one with "
            "its `observed`."
        )
    further = task.objective.metrics.compute(*map(torch.cat, zip(*kept, strict=True)))
    for name in further.keys() & others.keys():
        raise InputError(f"{KEY}: the model reports {name!r} itself. Rename yours with `as: NAME`.")
    return further


def _auc(scores: Tensor, labels: Tensor) -> dict[str, float]:
    """By rank sums, with ties counted half. Importing torchmetrics costs more than a trial."""
    positive = labels == 1
    positives, negatives = int(positive.sum()), int((~positive).sum())
    if not positives or not negatives:
        return {}
    _, which, ties = scores.unique(return_inverse=True, return_counts=True)
    ranks = ties.cumsum(0) - (ties.double() - 1) / 2
    wins = float(ranks[which[positive]].sum()) - positives * (positives + 1) / 2
    return {"auc": wins / (positives * negatives)}
