"""`train.class_weights`: working out `balanced`, and matching a mapping's keys to the classes."""

import contextlib
from collections.abc import Iterable, Mapping

import torch

from orchestrator.config.experiment import Experiment
from orchestrator.config.train import TrainConfig
from orchestrator.datainfo import DataInfo, Label
from orchestrator.errors import InputError, suggest
from orchestrator.task import Batch
from orchestrator.training.batches import row_weights
from orchestrator.training.contract import TrialData
from orchestrator.training.distributed import ProcessGroup


def with_balanced_weights(
    experiment: Experiment, data: TrialData, group: ProcessGroup
) -> Experiment:
    """Work out `train.class_weights: balanced`, if that is set. Every worker calls this."""
    train = experiment.train
    if train.class_weights != "balanced":
        return experiment
    batches = data.train.batches(train.batch_size, rank=group.rank, workers=group.size)
    return experiment.model_copy(update={"train": balanced(train, data.info, batches, group)})


def balanced(
    train: TrainConfig, info: DataInfo, batches: Iterable[Batch], group: ProcessGroup
) -> TrainConfig:
    """Return `train` with weights that give each class the same total, row weights included."""
    _require_classes(info)
    local_totals = torch.zeros(len(info.classes), dtype=torch.float64)
    for batch in batches:
        labels, rows = batch["labels"].long(), row_weights(batch, info)
        counted = (labels != info.ignore_label) & (labels >= 0) & (labels < len(local_totals))
        weights = None if rows is None else rows.double()[counted]
        local_totals += labels[counted].bincount(weights, minlength=len(local_totals))
    totals = [sum(each) for each in zip(*group.gather(local_totals.tolist()), strict=True)]
    seen = {str(label): total for label, total in zip(info.classes, totals, strict=True) if total}
    share = sum(totals) / max(len(seen), 1)
    by_class = {label: share / total for label, total in seen.items()}
    return train.model_copy(update={"class_weights": by_class})


def in_class_order(given: Mapping[str, float], info: DataInfo) -> list[float]:
    """Return the weight of each class. One that is not named has the weight 1."""
    _require_classes(info)
    exact = {str(label): index for index, label in enumerate(info.classes)}
    loose = {_loose(label): index for index, label in enumerate(info.classes)}
    found: dict[int, float] = {}
    for key, weight in given.items():
        index = exact.get(key, loose.get(_loose(key)))
        if index is None:
            raise InputError(
                f"train.class_weights: there is no class {key!r}. {suggest(key, exact)}"
            )
        if index in found:
            raise InputError(f"train.class_weights names the class {info.classes[index]!r} twice.")
        found[index] = weight
    weights = [found.get(index, 1.0) for index in range(len(info.classes))]
    if not any(weights):
        raise InputError("train.class_weights: every class has the weight 0.")
    return weights


def _loose(label: Label) -> str | float:
    """Normalise a label, so that `true` finds True, and 1 finds 1.0."""
    with contextlib.suppress(ValueError):
        return float(str(label))
    return str(label).lower()


def _require_classes(info: DataInfo) -> None:
    if not info.classes:
        raise InputError(
            "train.class_weights: the target has no classes. To weight rows, use data.weight."
        )
