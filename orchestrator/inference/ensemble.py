"""The mean of the folds' models, as one model.

Each was trained on an encoding of its own. A batch holds them all: the first fold's as `inputs`
and `labels`, and any that differs as `inputs_fold2` and so on.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orchestrator.checkpoint.model_folder import FOLDS, FORMAT, fold_name, members
from orchestrator.config.experiment import Experiment
from orchestrator.data.io.blocks import Array
from orchestrator.data.prepare.preprocessor import Preprocessor, joined
from orchestrator.datainfo import DataInfo
from orchestrator.storage import Folder
from orchestrator.task import Batch, Prediction, Step, Task
from orchestrator.training.contract import Rows, TrialData
from orchestrator.training.distributed import ProcessGroup
from orchestrator.training.evaluation import evaluate, placed_batches
from orchestrator.training.objective import Objective
from orchestrator.training.records import finite
from orchestrator.training.saved_model import SavedModel, load_model, running_best

Preprocessing = Mapping[str, Any]


def load(folder: Folder, model: str | Callable[..., Any] | None = None) -> SavedModel:
    """Load a model folder: its one model, or the mean of its folds' models."""
    models = [load_model(member, model) for member in members(folder)]
    first = models[0]
    if len(models) == 1:
        return first
    stored = folder.read_versioned(FOLDS, FORMAT)
    encodings = [saved.preprocessing for saved in models]
    task = Mean([saved.task for saved in models], encodings)
    by_suffix = zip(task.suffixes, encodings, strict=True)
    others = {suffix: encoding for suffix, encoding in by_suffix if suffix}
    return replace(
        first,
        task=task,
        preprocessing={**first.preprocessing, "others": others},
        step=stored["step"],
        metrics=stored["metrics"],
    )


def score_test(experiment: Experiment, data: TrialData, folder: Folder) -> dict[str, float]:
    """Return the `test/…` metrics of the mean of a trial's folds. Every rank calls this."""
    folds = [data, *data.other_folds]
    group = ProcessGroup.current()
    if not data.test:
        return {}
    with contextlib.ExitStack() as stack:
        tasks = []
        for index, fold in enumerate(folds):
            best = running_best(experiment, fold.info, folder, group, f"best/{fold_name(index)}")
            tasks.append(stack.enter_context(best))
        task = Mean(tasks, [fold.preprocessing for fold in folds])
        by_suffix = zip(task.suffixes, folds, strict=True)
        rows = _JoinedRows({suffix: fold.test for suffix, fold in by_suffix if fold.test})
        metrics = evaluate(task, placed_batches(task, rows, experiment.train, group), group=group)
    return finite({f"test/{name}": value for name, value in metrics.items()})


class Mean(Task):
    """Averages the models' probabilities, or their values in the user's units.

    Their embeddings are concatenated. It is scored with the first model's objective.
    """

    def __init__(self, tasks: Sequence[Task], encodings: Sequence[Preprocessing]) -> None:
        super().__init__()
        objective = tasks[0].objective
        assert isinstance(objective, Objective)
        self.tasks = nn.ModuleList(tasks)
        self.objective = objective
        self._info = objective.info
        self.suffixes = _suffixes(encodings)
        # For each model, the scale and the shift that bring its outputs to the first one's units.
        self._rescalings: list[tuple[list[float], list[float]]] = []
        if self._info.problem == "regression":
            scalings = [_target_scaling(encoding, self._info) for encoding in encodings]
            first_scale, first_origin = scalings[0]
            for scale, origin in scalings:
                shift = (origin - first_origin) / first_scale
                self._rescalings.append(((scale / first_scale).tolist(), shift.tolist()))
        self.eval()

    def step(self, batch: Batch) -> Step:
        """Score the mean's outputs, or without labels, average the models' own losses."""
        if not self._info.problem:
            steps = [task.step(own) for task, own in self._tasks_with_batches(batch)]
            return Step(torch.stack([step.loss for step in steps]).mean(0), count=steps[0].count)
        predictions = self._predict_each(batch)
        outputs = self._mean(predictions).outputs
        # A loss of the user's expects as many logits as the models give.
        if self._info.num_classes == 2 and predictions[0].outputs.numel() < outputs.numel():
            outputs = outputs.diff()
        return self.score(outputs, batch)

    def predict(self, batch: Batch) -> Prediction:
        return self._mean(self._predict_each(batch))

    def _predict_each(self, batch: Batch) -> list[Prediction]:
        return [as_prediction(task.predict(own)) for task, own in self._tasks_with_batches(batch)]

    def _mean(self, predictions: Sequence[Prediction]) -> Prediction:
        outputs = [_at_least_float32(prediction.outputs) for prediction in predictions]
        vectors = [own.embeddings.flatten(1) for own in predictions if own.embeddings is not None]
        embeddings = torch.cat(vectors, 1) if vectors else None
        if self._info.problem == "classification":
            log_probabilities = torch.stack([self._log_probabilities(own) for own in outputs])
            return Prediction(log_probabilities.logsumexp(0) - math.log(len(outputs)), embeddings)
        as_tensor = outputs[0].new_tensor
        for index, (scale, shift) in enumerate(self._rescalings):
            outputs[index] = outputs[index] * as_tensor(scale) + as_tensor(shift)
        return Prediction(torch.stack(outputs).mean(0), embeddings)

    def _tasks_with_batches(self, batch: Batch) -> Iterator[tuple[Any, Batch]]:
        """Yield each model with the batch in its own encoding, under the usual names."""
        other_suffixes = tuple(suffix for suffix in self.suffixes if suffix)
        names = [name for name in batch if not name.endswith(other_suffixes)]
        for task, suffix in zip(self.tasks, self.suffixes, strict=True):
            yield task, {name: batch[name + suffix] for name in names}

    def _log_probabilities(self, logits: Tensor) -> Tensor:
        classes = self._info.num_classes
        if classes == 2 and logits.ndim == 1 + len(self._info.label_shape):
            logits = logits[..., None]
        if logits.shape[-1] == 1:  # The other class has the logit 0.
            return F.log_softmax(F.pad(logits, (1, 0)), -1)
        return F.log_softmax(logits[..., :classes], -1)


def as_prediction(result: Tensor | Prediction) -> Prediction:
    """Bring either form that `Task.predict` may return to one."""
    return result if isinstance(result, Prediction) else Prediction(result)


def target_values(table: pa.Table) -> Array:
    """Convert decoded regression targets to an array with one column for each of the table's."""
    return np.stack([np.ravel(column.to_pylist()) for column in table.columns], -1)


def _at_least_float32(values: Tensor) -> Tensor:
    return values if values.dtype == torch.float64 else values.float()


def _suffixes(encodings: Sequence[Preprocessing]) -> list[str]:
    """Name each fold's keys in a batch after the first fold that has the same encoder."""
    encoders = [encoding["encoder"] for encoding in encodings]
    first_folds = [encoders.index(encoder) for encoder in encoders]
    return [f"_{fold_name(fold)}" if fold else "" for fold in first_folds]


def _target_scaling(encoding: Preprocessing, info: DataInfo) -> tuple[Array, Array]:
    """Return the scale and the origin with which each target is decoded."""
    preprocessor = Preprocessor.from_json(encoding)

    def decoded(output: float) -> Array:
        table = preprocessor.decode(np.full((1, *info.label_shape), output))
        return target_values(table).ravel()[: info.output_size]

    origin = decoded(0.0)
    return decoded(1.0) - origin, origin


class _JoinedRows:
    """The same rows in several encodings, by the suffix of their keys in a batch."""

    def __init__(self, by_suffix: Mapping[str, Rows]) -> None:
        self._by_suffix = by_suffix

    def __len__(self) -> int:
        return len(self._by_suffix[""])

    def batches(self, batch_size: int, **position: int) -> Iterator[dict[str, Tensor]]:
        streams = [rows.batches(batch_size, **position) for rows in self._by_suffix.values()]
        return (dict(joined(self._by_suffix, batches)) for batches in zip(*streams, strict=True))
