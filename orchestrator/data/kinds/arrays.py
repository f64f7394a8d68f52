"""`arrays`: an .npz of `inputs` and `labels`, and `lengths` if the inputs are padded sequences."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from orchestrator.data.io.blocks import Array, Block
from orchestrator.data.kinds.base import Encoder, Fitted, Kind, Part, Source, merged
from orchestrator.data.kinds.labels import (
    IGNORED,
    LabelCoder,
    LabelSummary,
    label_array,
    label_keys,
    moments_of,
    steps_within,
)
from orchestrator.data.kinds.numpy_files import ArrayChunk, open_arrays
from orchestrator.datainfo import DataInfo
from orchestrator.errors import DataSettingError, InputError


@dataclass(frozen=True)
class ArraySummary:
    file: str
    shape: tuple[int, ...]
    """The shape of one row's inputs, or () where the rows need not agree on it."""
    names: frozenset[str]
    labels: LabelSummary | None
    inputs: Any
    """A summary of the inputs, whose type depends on the kind of data."""

    @classmethod
    def of(cls, chunk: ArrayChunk, inputs: Any = None, same_shape: bool = True) -> "ArraySummary":
        shape = chunk.arrays["inputs"].shape[1:] if same_shape else ()
        labels = LabelSummary.of(chunk) if "labels" in chunk.arrays else None
        return cls(chunk.file, shape, frozenset(chunk.arrays) - {"groups"}, labels, inputs)

    def merge(self, other: "ArraySummary") -> "ArraySummary":
        if (self.shape, self.names) != (other.shape, other.names):
            raise InputError(f"{other._described()}, but {self._described()}.")
        labels, inputs = merged(self.labels, other.labels), merged(self.inputs, other.inputs)
        return replace(self, labels=labels, inputs=inputs)

    def _described(self) -> str:
        shape = f", with inputs of shape {list(self.shape)}" if self.shape else ""
        return f"{self.file} has {' and '.join(sorted(self.names))}{shape}"


@dataclass(frozen=True)
class _WithGroups:
    """A part whose array `name` is given as `groups`, and if `keeps_name`, as `name` too."""

    part: Part
    name: str
    keeps_name: bool

    def read(self) -> Iterator[ArrayChunk]:
        for chunk in self.part.read():
            arrays = dict(chunk.arrays)
            groups = arrays[self.name] if self.keeps_name else arrays.pop(self.name)
            yield replace(chunk, arrays=arrays | {"groups": groups})


class LabelledArrays(Kind):
    """The base of the kinds whose chunks are named arrays."""

    def open_grouped(
        self, source: Any, required: Sequence[str], optional: Sequence[str], is_train: bool
    ) -> Source:
        """Open arrays, with the one that `data.group` names, or else `groups`, as `groups`."""
        if not is_train or self.format < 3:
            return open_arrays(source, required, optional)
        name = self.config.group
        if not name:
            if self.config.split == "auto":
                optional = [*optional, "groups"]
            return open_arrays(source, required, optional)
        opened = open_arrays(source, [*required, name], optional)
        keeps_name = name in (*required, *optional)
        return replace(opened, parts=[_WithGroups(part, name, keeps_name) for part in opened.parts])

    def usable(self, chunk: ArrayChunk) -> Array:
        if "labels" not in chunk.arrays:
            return super().usable(chunk)
        labels = label_array(chunk)
        if labels.dtype.kind == "U":
            return np.asarray((labels != "").reshape(len(chunk), -1).all(1))
        known = np.isfinite(labels)
        if labels.ndim == 1 and labels.dtype.kind == "i":
            known &= labels != IGNORED
        elif "lengths" in chunk.arrays and labels.ndim > 1:
            known[~steps_within(chunk, labels.shape[1])] = True
        return np.asarray(known.reshape(len(chunk), -1).all(1))

    def labels(self, chunk: ArrayChunk) -> pa.Array | None:
        return label_keys(chunk)

    def groups(self, chunk: ArrayChunk) -> pa.Array | None:
        groups = chunk.arrays.get("groups")
        if groups is None:
            return None
        if groups.size != len(chunk):
            raise InputError(f"{chunk.file}: the groups should be one value for each row.")
        return pa.array(groups.reshape(-1)).cast(pa.string())

    def stratifies(self, whole: ArraySummary) -> bool:
        return True


class ArraysKind(LabelledArrays):
    def open(self, source: Any, train: Source | None) -> Source:
        return self.open_grouped(source, ["inputs", "labels"], ["lengths"], is_train=train is None)

    def open_unseen(self, source: Any, encoder: Any, labelled: bool) -> Source:
        required = ["inputs", "labels"] if labelled else ["inputs"]
        return open_arrays(source, required, ["lengths"])

    def survey(self, chunk: ArrayChunk) -> ArraySummary:
        if chunk.arrays["inputs"].dtype.kind in "US":
            raise InputError(f"{chunk.file}: the inputs are strings, not numbers.")
        check_lengths(chunk)
        return ArraySummary.of(chunk)

    def stratifies(self, whole: ArraySummary) -> bool:
        assert whole.labels
        return whole.labels.problem(self.config.problem) == "classification"

    def measure(self, chunk: ArrayChunk, whole: ArraySummary) -> ArraySummary:
        inputs = chunk.arrays["inputs"].reshape(len(chunk), *self._shape(whole))
        if "lengths" in chunk.arrays:
            inputs = inputs[steps_within(chunk, inputs.shape[1])]
        return ArraySummary.of(chunk, moments_of(inputs.reshape(-1, self._shape(whole)[-1])))

    def fit(self, whole: ArraySummary, train: ArraySummary) -> Fitted:
        assert whole.labels and train.labels
        shape, moments = self._shape(whole), train.inputs
        labels = LabelCoder.fit(train.labels, whole.labels.problem(self.config.problem))
        one_hot = whole.labels.one_hot and not self.config.problem
        if one_hot or (labels.classes and labels.shape not in ((), shape[:1])):
            raise InputError(
                f"{whole.file} has labels of shape {list(labels.shape)} for inputs of shape "
                f"{list(shape)}. Give one class for each row or for each step, not one-hot rows; "
                "or set data.problem: regression (or classification, if they are for each step)."
            )
        std = tuple(moments.scale.tolist()) if self.config.normalize else ()
        padded = "lengths" in whole.names
        mean = tuple(moments.mean.tolist())
        encoder = ArrayEncoder(shape, padded, mean, std, labels, stored=whole.shape)
        notes = []
        if gaps := int(np.sum(moments.gaps)):
            notes.append(f"{gaps:,} training inputs are not finite; the mean stands in for them.")
        if not self.config.problem and not labels.classes and whole.labels.type == "whole":
            notes.append("The labels are read as values. For classes, set data.problem.")
        scaled = ", z-scores along the last axis" if std else ""
        columns = [("inputs", f"numbers, shape {list(shape)}{scaled}"), ("labels", str(labels))]
        if padded:
            columns.append(("lengths", "steps of each row"))
        return Fitted(encoder, notes, columns)

    def _shape(self, whole: ArraySummary) -> tuple[int, ...]:
        stored = whole.shape or (1,)
        padded = "lengths" in whole.names
        if padded and len(stored) == 1:
            stored = (*stored, 1)
        shape = tuple(self.config.shape or stored)
        steps_kept = not padded or (len(shape) > 1 and shape[0] == stored[0])
        if math.prod(shape) != math.prod(stored) or not steps_kept:
            raise DataSettingError(
                f"data.shape {list(shape)} does not fit the rows of {whole.file}, whose shape is "
                f"{list(stored)}."
            )
        return shape


@dataclass(frozen=True)
class ArrayEncoder(Encoder):
    shape: tuple[int, ...]
    padded: bool
    mean: tuple[float, ...]
    std: tuple[float, ...]
    """It is empty if the inputs are not normalised."""
    labels: LabelCoder
    stored: tuple[int, ...] = ()
    """The shape of a training row before `data.shape`."""

    @property
    def info(self) -> DataInfo:
        named: dict[str, tuple[int, ...]] = {"lengths": ()} if self.padded else {}
        info = DataInfo(kind="arrays", input_shape=self.shape, named_inputs=named)
        return self.labels.describe(info)

    def encode(self, chunk: ArrayChunk, labelled: bool) -> Block:
        mean = np.array(self.mean)
        inputs = self._shaped(chunk)
        inputs = np.where(np.isfinite(inputs), inputs, mean)
        if self.std:
            inputs = (inputs - mean) / np.array(self.std)
        block = {"inputs": inputs.astype(np.float32)}
        if self.padded:
            is_data = steps_within(chunk, inputs.shape[1])
            block["inputs"][~is_data] = 0
            block["lengths"] = is_data.sum(1, dtype=np.int64)
        if labelled:
            block["labels"] = self.labels.encode(chunk, self._labels_each_step)
        return block

    def decode(self, values: Array) -> dict[str, pa.Array] | None:
        return self.labels.decode(values, self._labels_each_step)

    @property
    def _labels_each_step(self) -> bool:
        return self.padded and self.labels.shape[:1] == self.shape[:1]

    def _shaped(self, chunk: ArrayChunk) -> Array:
        check_lengths(chunk)
        inputs = chunk.arrays["inputs"]
        given = inputs.shape[1:]
        if self.padded and given and _can_reshape(given[1:], self.shape[1:], self.stored[1:]):
            return inputs.reshape(len(chunk), given[0], *self.shape[1:])  # Any number of steps.
        if not _can_reshape(given, self.shape, self.stored) or inputs.dtype.kind in "US":
            raise InputError(
                f"{chunk.file} has inputs of shape {list(given)} ({inputs.dtype}), but the model "
                f"takes numbers of shape {list(self.shape)}."
            )
        return inputs.reshape(len(chunk), *self.shape)


def _can_reshape(given: tuple[int, ...], shape: tuple[int, ...], stored: tuple[int, ...]) -> bool:
    """Tell whether rows can take `shape`. Flat rows can, but swapped axes would be scrambled."""
    if math.prod(given) != math.prod(shape):
        return False
    axes = _squeezed(given)
    accepted = [_squeezed(shape), _squeezed(stored)]
    is_flat = len(axes) < 2 or all(len(known) < 2 for known in accepted)
    return is_flat or axes in accepted


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def check_lengths(chunk: ArrayChunk) -> None:
    lengths, inputs = chunk.arrays.get("lengths"), chunk.arrays["inputs"]
    if lengths is None:
        return
    if lengths.ndim != 1 or lengths.dtype.kind not in "iu" or inputs.ndim < 2:
        raise InputError(f"{chunk.file}: `lengths` needs one whole number for each sequence.")
    steps = inputs.shape[1]
    chunk.refuse((lengths < 1) | (lengths > steps), f"the length is not between 1 and {steps}.")
