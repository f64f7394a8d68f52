"""A sample of the best model's outputs on validation data, small enough for the report."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from orchestrator.config.experiment import Experiment
from orchestrator.data.io.blocks import Array
from orchestrator.data.prepare.preprocessor import Preprocessor
from orchestrator.datainfo import DataInfo
from orchestrator.inference.ensemble import as_prediction, target_values
from orchestrator.runs import layout
from orchestrator.storage import Folder
from orchestrator.task import Task
from orchestrator.training.batches import label_mask, on_device, rows_of
from orchestrator.training.contract import Rows, TrialData
from orchestrator.training.devices import device_of
from orchestrator.training.distributed import SINGLE_PROCESS
from orchestrator.training.saved_model import running_best

Content = dict[str, Any]

MOST_ROWS = 4000
MOST_CLASSES = 20
MOST_POINTS = 600
MOST_TARGETS = 3
WINDOWS = 3


class _Sample(NamedTuple):
    inputs: Tensor | None
    outputs: Array
    labels: Array


class _NothingToShow(Exception):
    """A task with a loss of its own may predict something other than its labels, or nothing."""


def save_sample_outputs(experiment: Experiment, data: TrialData, folder: Folder) -> None:
    """Write a sample of the outputs of `folder/best`, if there are labelled validation rows."""
    info, rows, train = data.info, data.validation, experiment.train
    if not rows or info.problem is None or info.next_token:
        return
    size = math.ceil(train.batch_size / train.grad_accum_steps)
    with running_best(experiment, info, folder, SINGLE_PROCESS) as task, suppress(_NothingToShow):
        content = _content(task, rows, size, data, experiment.data.targets)
        content |= {"format": layout.SAMPLE_OUTPUTS_FORMAT, "step": task.position.update}
        # Escaped, since a class named after a folder need not be valid Unicode.
        folder.write(layout.SAMPLE_OUTPUTS, json.dumps(content | {"of_rows": len(rows)}).encode())


def _content(task: Task, rows: Rows, size: int, data: TrialData, targets: list[str]) -> Content:
    if data.info.problem == "classification":
        return _confusion(_samples(task, data.info, rows, size, MOST_ROWS), data.info)
    decode = _TargetDecoder(data, targets)
    if data.info.kind == "series":
        return _forecast(_samples(task, data.info, rows, 1, WINDOWS), data.info, decode)
    return _regression(_samples(task, data.info, rows, size, MOST_POINTS), decode)


def _samples(task: Task, info: DataInfo, rows: Rows, size: int, most: int) -> Iterator[_Sample]:
    """Predict about `most` rows from all over the split, which may be sorted by label or time."""
    stride = math.ceil(len(rows) / most)
    if stride > 1:
        size = min(size, math.ceil(most / 100))
    # The first worker's part of each batch, as if there were `stride` workers.
    for batch in on_device(rows.batches(size * stride, workers=stride), device_of(task)):
        try:
            result = task.predict({key: value for key, value in batch.items() if key != "labels"})
        except NotImplementedError:
            raise _NothingToShow from None
        outputs = as_prediction(result).outputs
        if "labels" not in batch or outputs.shape[:1] != (rows_of(batch),):
            raise _NothingToShow
        labels = batch["labels"]
        if (is_measured := label_mask(batch, info)) is not None:
            labels = labels.where(is_measured, math.nan)
        yield _Sample(batch.get("inputs"), _array(outputs), _array(labels))


def _confusion(samples: Iterator[_Sample], info: DataInfo) -> Content:
    """Count `[true][predicted]` for the commonest classes, with all others as one more class."""
    true_parts, predicted_parts = [], []
    for sample in samples:
        true_parts.append(sample.labels.astype(np.int64))
        predicted_parts.append(_predicted_classes(sample, info))
    true = np.concatenate(true_parts, axis=None)
    predicted = np.concatenate(predicted_parts, axis=None)
    is_counted = true != info.ignore_label
    true, predicted = true[is_counted], predicted[is_counted]

    support = np.bincount(true, minlength=info.num_classes)[: info.num_classes]
    shown = np.sort(np.argsort(-support, kind="stable")[:MOST_CLASSES])
    rest = len(shown)
    highest_class = max(true.max(initial=0), predicted.max(), info.num_classes)
    position = np.full(highest_class + 1, rest)
    position[shown] = np.arange(len(shown))
    counts = np.zeros((rest + 1, rest + 1), np.int64)
    np.add.at(counts, (position[true], position[predicted]), 1)
    if not (counts[rest].any() or counts[:, rest].any()):
        counts = counts[:rest, :rest]
    return {
        "kind": "confusion",
        "rows": sum(len(labels) for labels in true_parts),
        "classes": [str(info.classes[index]) for index in shown],
        "counts": counts.tolist(),
    }


def _predicted_classes(sample: _Sample, info: DataInfo) -> Array:
    outputs, shape = sample.outputs, sample.labels.shape
    if info.num_classes == 2 and outputs.shape in (shape, (*shape, 1)):
        return (outputs > 0).astype(np.int64)
    if outputs.shape[:-1] != shape:
        raise _NothingToShow
    return np.asarray(outputs.argmax(-1))


class _TargetDecoder:
    """Turns scaled targets into the user's units, as `predict` does."""

    def __init__(self, data: TrialData, targets: list[str]) -> None:
        self._preprocessor = Preprocessor.from_json(data.preprocessing)
        self._count, self._targets = data.info.output_size, targets

    def __call__(self, values: Array) -> dict[str, list[float | None]]:
        """Return the first few targets by name, each as one flat list."""
        table = self._preprocessor.decode(values)
        columns = target_values(table).reshape(-1, self._count).T[:MOST_TARGETS]
        names = table.column_names
        if self._count <= 1:
            names = self._targets or ["target"]
        elif len(names) != self._count:
            names = [f"target {index}" for index in range(self._count)]
        return {
            name: [float(f"{value:.7g}") if math.isfinite(value) else None for value in column]
            for name, column in zip(names, columns, strict=False)
        }


def _regression(samples: Iterator[_Sample], decode: _TargetDecoder) -> Content:
    targets: dict[str, list[Any]] = {}
    rows = 0
    for sample in samples:
        rows += len(sample.labels)
        predicted = decode(_outputs_shaped_like_labels(sample))
        for name, true in decode(sample.labels).items():
            targets.setdefault(name, []).extend(zip(true, predicted[name], strict=True))
    # A row has many values where it is a sequence.
    thinned = {}
    for name, points in targets.items():
        stride = math.ceil(len(points) / (2 * MOST_POINTS))
        thinned[name] = points[::stride]
    return {"kind": "regression", "rows": rows, "targets": thinned}


def _forecast(samples: Iterator[_Sample], info: DataInfo, decode: _TargetDecoder) -> Content:
    windows = []
    for sample in samples:
        window = {
            "true": decode(sample.labels),
            "predicted": decode(_outputs_shaped_like_labels(sample)),
        }
        if info.target_channels and sample.inputs is not None:
            recent = sample.inputs[:, -max(2 * info.label_shape[0], 24) :]  # [1, steps, channels]
            window["past"] = decode(_array(recent)[..., list(info.target_channels)])
        windows.append(window)
    return {"kind": "forecast", "rows": len(windows), "windows": windows}


def _outputs_shaped_like_labels(sample: _Sample) -> Array:
    if sample.outputs.size != sample.labels.size:
        raise _NothingToShow
    return sample.outputs.reshape(sample.labels.shape)


def _array(values: Tensor) -> Array:
    return values.cpu().double().numpy()
