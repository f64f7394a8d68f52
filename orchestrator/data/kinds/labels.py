"""The `labels` array of arrays, tokens and images: classes, or values to regress."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pyarrow as pa

from orchestrator.data.columns.statistics import Moments
from orchestrator.data.io.blocks import Array
from orchestrator.data.kinds.numpy_files import ArrayChunk
from orchestrator.datainfo import DataInfo, Label
from orchestrator.errors import DataSettingError, InputError, suggest

IGNORED = -100
MAX_CLASSES = 50_000
_FEW_VALUES = 20

Problem = Literal["classification", "regression"]


def label_array(chunk: ArrayChunk) -> Array:
    """Return the labels, with bytes as text, and without a last axis of size 1."""
    labels = chunk.arrays["labels"]
    labels = np.char.decode(labels, errors="replace") if labels.dtype.kind == "S" else labels
    return labels[:, 0] if labels.shape[1:] == (1,) else labels


def label_keys(chunk: ArrayChunk) -> pa.Array | None:
    """Return each row's label as text, or None unless each row has just one."""
    if "labels" not in chunk.arrays:
        return None
    labels = label_array(chunk)
    if labels.ndim > 1:
        return None
    if labels.dtype == np.float16:
        labels = labels.astype(np.float32)
    return pa.array(labels).cast(pa.string())


def moments_of(values: Array) -> Moments:
    """Measure all finite values, however large: arrays are scaled before they become float32."""
    return Moments.of(values.astype(np.float64), largest=np.finfo(np.float64).max)


def steps_within(chunk: ArrayChunk, steps: int) -> Array:
    """Mark the steps that are not padding, as [rows, steps]."""
    lengths = chunk.arrays.get("lengths", np.full(len(chunk), steps))
    return np.arange(steps) < lengths[:, None]


@dataclass(frozen=True)
class LabelSummary:
    file: str
    shape: tuple[int, ...]
    type: Literal["text", "whole", "real"]
    values: frozenset[Label] | None
    """The distinct labels, or None if there are too many for classes."""
    moments: Moments | None
    one_hot: bool = False

    @classmethod
    def of(cls, chunk: ArrayChunk) -> "LabelSummary":
        padded = label_array(chunk)
        shape = padded.shape[1:]
        labels = padded
        if _has_label_per_step(chunk, padded):
            labels = padded[steps_within(chunk, shape[0])]
        distinct = np.unique(labels)
        if labels.dtype.kind == "U":
            return cls(chunk.file, shape, "text", frozenset(distinct.tolist()), None)

        distinct = distinct[np.isfinite(distinct)]
        found = {_int_if_whole(value) for value in distinct[: MAX_CLASSES + 1].tolist()}
        found.discard(IGNORED)
        values = frozenset(found) if len(distinct) <= MAX_CLASSES else None
        targets = labels.shape[-1] if labels.ndim > 1 else 1
        moments = moments_of(labels.reshape(-1, targets))
        vectors = labels if len(shape) > 1 else padded
        one_hot = bool(shape) and found <= {0, 1} and bool((vectors.sum(-1) == 1).all())
        is_real = labels.dtype.kind == "f"
        return cls(chunk.file, shape, "real" if is_real else "whole", values, moments, one_hot)

    def merge(self, other: "LabelSummary") -> "LabelSummary":
        if self.shape != other.shape or (self.type == "text") != (other.type == "text"):
            raise InputError(
                f"The labels in {other.file} ({other.type}, shape {list(other.shape)}) are unlike "
                f"those in {self.file} ({self.type}, shape {list(self.shape)})."
            )
        values = None if self.values is None or other.values is None else self.values | other.values
        return replace(
            self,
            type="real" if other.type == "real" else self.type,
            values=values if values is not None and len(values) <= MAX_CLASSES else None,
            moments=self.moments and other.moments and self.moments.merge(other.moments),
            one_hot=self.one_hot and other.one_hot,
        )

    def problem(self, given: Problem | None) -> Problem:
        """Infer the problem. Whole numbers are classes if they are few, or count up from 0 or 1."""
        if given:
            return given
        if self.type == "text":
            return "classification"
        integers = [value for value in self.values or () if isinstance(value, int)]
        if not integers or len(integers) < len(self.values or ()):
            return "regression"
        are_few = len(integers) <= _FEW_VALUES
        if self.type == "real":
            are_classes = are_few and not self.shape
        else:
            count_up = min(integers) in (0, 1) and max(integers) < 2 * len(integers)
            are_classes = are_few or count_up
        return "classification" if are_classes else "regression"


@dataclass(frozen=True)
class LabelCoder:
    """Encodes labels as the indices of its classes, or if it has none, as scaled values."""

    shape: tuple[int, ...]
    classes: tuple[Label, ...] = ()
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()

    @classmethod
    def fit(cls, train: LabelSummary, problem: Problem) -> "LabelCoder":
        if problem == "regression":
            if train.moments is None:
                raise DataSettingError(
                    f"data.problem is regression, but {train.file} has text labels."
                )
            mean, std = train.moments.mean.tolist(), train.moments.scale.tolist()
            return cls(train.shape or (1,), mean=tuple(mean), std=tuple(std))
        if train.values is None or len(train.values) > MAX_CLASSES:
            raise InputError(f"{train.file} has more classes than the limit of {MAX_CLASSES:,}.")
        if len(train.values) < 2:
            raise InputError(
                f"The training rows of {train.file} have only the class {sorted(train.values)}. "
                "A classifier needs two or more."
            )
        return cls(train.shape, tuple(sorted(train.values)))

    def describe(self, info: DataInfo) -> DataInfo:
        return replace(
            info,
            problem="classification" if self.classes else "regression",
            label_shape=self.shape,
            classes=self.classes,
            target_scale=self.std,
            target_mean=self.mean,
        )

    def __str__(self) -> str:
        each = f", shape {list(self.shape)}" if self.shape not in ((), (1,)) else ""
        what = f"{len(self.classes)} classes" if self.classes else "values"
        return f"target: {what}{each}"

    def encode(self, chunk: ArrayChunk, each_step: bool = False) -> Array:
        """Encode the labels. Those for `each_step` may have as many steps as the chunk's inputs."""
        labels = label_array(chunk)
        shape = self.shape
        if each_step and labels.shape[1:2] == chunk.arrays["inputs"].shape[1:2]:
            shape = (*labels.shape[1:2], *shape[1:])
        if (labels.shape[1:] or (1,)) != (shape or (1,)):
            raise InputError(
                f"{chunk.file} has labels of shape {list(labels.shape[1:])}, "
                f"not {list(self.shape)}."
            )
        if self.classes:
            return self._class_indices(chunk, labels)
        scaled = (labels.reshape(-1, *shape) - np.array(self.mean)) / np.array(self.std)
        return np.asarray(np.nan_to_num(scaled, posinf=0, neginf=0), np.float32)

    def _class_indices(self, chunk: ArrayChunk, labels: Array) -> Array:
        is_counted = np.ones(labels.shape, bool)
        if _has_label_per_step(chunk, labels):
            is_counted[~steps_within(chunk, labels.shape[1])] = False
        index_of: dict[Label, int] = {IGNORED: IGNORED}
        index_of |= {label: index for index, label in enumerate(self.classes)}
        distinct, inverse = np.unique(labels[is_counted], return_inverse=True)
        for label in map(_int_if_whole, distinct.tolist()):
            if label not in index_of:
                hint = suggest(str(label), map(str, self.classes))
                is_nan = labels != labels
                is_unknown = is_counted & ((labels == label) | is_nan)
                chunk.refuse(is_unknown, f"the training rows have no label {label!r}. {hint}")
        indices = np.full(labels.shape, IGNORED, np.int64)
        indices[is_counted] = np.array([index_of[label] for label in distinct.tolist()])[inverse]
        return indices

    def decode(self, values: Array, each_step: bool = False) -> dict[str, pa.Array] | None:
        if self.classes:
            return None
        shape = (len(values), -1, *self.shape[1:]) if each_step else (-1, *self.shape)
        values = values.reshape(shape) * np.array(self.std) + np.array(self.mean)
        if self.shape == (1,):
            values = values[:, 0]
        return {"prediction": pa.array(values.tolist())}


def _has_label_per_step(chunk: ArrayChunk, labels: Array) -> bool:
    return "lengths" in chunk.arrays and labels.shape[1:2] == chunk.arrays["inputs"].shape[1:2]


def _int_if_whole(value: Label) -> Label:
    return int(value) if isinstance(value, float) and value.is_integer() else value
