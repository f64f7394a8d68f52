"""The user's own map-style dataset. Only the indices of its items are split and stored."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from orchestrator.data.io.blocks import Array, Block
from orchestrator.data.kinds.base import Encoder, Fitted, Kind, Loaded, Part, Source, merged
from orchestrator.data.kinds.labels import IGNORED, MAX_CLASSES, label_keys
from orchestrator.data.kinds.numpy_files import ArrayChunk
from orchestrator.data.kinds.sources import is_items
from orchestrator.datainfo import DataInfo, Label
from orchestrator.errors import InputError

_BATCH = 64
_SPOT_CHECKS = 256


@dataclass(frozen=True)
class LabelRange:
    real: bool
    binary: bool
    lowest: float
    highest: float
    names: tuple[Label, ...] = ()

    @classmethod
    def of(cls, labels: Array) -> "LabelRange":
        counted = labels[labels != IGNORED]
        binary = labels.size == len(labels) and bool(np.isin(counted, (0, 1)).all())
        return cls(labels.dtype.kind == "f", binary, counted.min(initial=0), counted.max(initial=0))

    def merge(self, other: "LabelRange") -> "LabelRange":
        lowest, highest = min(self.lowest, other.lowest), max(self.highest, other.highest)
        real, binary = self.real or other.real, self.binary and other.binary
        return LabelRange(real, binary, lowest, highest, self.names or other.names)


class _Scan(NamedTuple):
    digest: bytes
    labels: Array | None
    """Each item's label, if each has just one."""
    label_range: LabelRange | None


class DatasetKind(Kind):
    def open(self, source: Any, train: Source | None) -> Source:
        if not is_items(source):
            raise InputError("it should be a torch Dataset, as data.train is.")
        if not len(source):
            raise InputError("the dataset has no items.")
        rows = _spread(len(source), self.sample_rows or len(source))
        digest, labels, summary = self._from_targets(source, rows) or self._scan(source, rows)
        # An identity is equal only for the same item of the same dataset.
        arrays = {"index": rows, "identity": rows + int.from_bytes(digest[:6])}
        if labels is not None:
            arrays["labels"] = labels
        names = getattr(source, "classes", None)
        if summary and isinstance(names, Sequence) and all(isinstance(n, str) for n in names):
            summary = replace(summary, names=tuple(names))
        content = [digest, f"{len(source)} {summary}".encode()]
        part = Loaded(ArrayChunk(arrays, "the dataset", rows))
        return Source([part], content.copy, summary=summary)

    def _from_targets(self, dataset: Any, rows: Array) -> _Scan | None:
        """Spare reading every item, if the dataset's `targets` agree with some of its items."""
        targets = _listed_targets(dataset)
        if targets is None:
            return None
        spots = _spread(len(dataset), _SPOT_CHECKS)
        checked = self._scan(dataset, spots)
        if checked.labels is None or not np.array_equal(checked.labels, targets[spots]):
            return None
        return _Scan(checked.digest + targets.tobytes(), targets[rows], LabelRange.of(targets))

    def sample(self, source: Source, rows: int) -> tuple[Sequence[Part], bool]:
        return source.parts, len(next(source.chunks())) < rows  # Opening has picked the rows.

    def labels(self, chunk: ArrayChunk) -> pa.Array | None:
        return label_keys(chunk)

    def stratifies(self, whole: LabelRange | None) -> bool:
        if whole is None:
            return False
        inferred = "regression" if whole.real and not whole.binary else "classification"
        return (self.config.problem or inferred) == "classification"

    def fit(self, whole: LabelRange | None, train: None) -> Fitted:
        if whole is None:
            return Fitted(IndexEncoder(None, ()))
        if not self.stratifies(whole):
            return Fitted(IndexEncoder("regression", ()))
        if not 0 <= whole.lowest <= whole.highest < MAX_CLASSES * 20:
            raise InputError(
                f"The dataset's labels go from {whole.lowest} to {whole.highest}. Classes should "
                "count from 0; for values, set data.problem: regression."
            )
        names_are_distinct = len(set(whole.names)) == len(whole.names)
        has_names = names_are_distinct and len(whole.names) > whole.highest
        classes = whole.names if has_names else tuple(range(max(2, int(whole.highest) + 1)))
        return Fitted(IndexEncoder("classification", classes))

    def _scan(self, dataset: Any, rows: Array) -> _Scan:
        """Read the given items, for their digest and their labels."""
        import torch

        from orchestrator.data.loader.hooks import Hooks
        from orchestrator.data.loader.processes import in_processes

        hooks = Hooks(self.config, self.format)

        def read(first: int) -> Any:
            return hooks.batch(dataset, rows[first : first + _BATCH].tolist(), first=first)

        digest = hashlib.sha256()
        label_range = None
        single_labels = []
        for batch in in_processes(read, range(0, len(rows), _BATCH), hooks.processes):
            for name, values in sorted(batch.items()):
                digest.update(f"{name} {values.dtype} {values.shape}".encode())
                content = values.detach().cpu().reshape(-1).clone().view(torch.uint8)
                digest.update(content.numpy().data)
            if "labels" not in batch:
                continue
            given = batch["labels"]
            widened = given.double() if given.is_floating_point() else given.long()
            labels = widened.numpy(force=True)
            label_range = merged(label_range, LabelRange.of(labels))
            if labels.size == len(labels):
                single_labels.append(labels.reshape(-1))
        one_for_each = sum(map(len, single_labels)) == len(rows)
        all_labels = np.concatenate(single_labels) if one_for_each else None
        return _Scan(digest.digest(), all_labels, label_range)


@dataclass(frozen=True)
class IndexEncoder(Encoder):
    problem: Any
    classes: tuple[Label, ...]

    @property
    def info(self) -> DataInfo:
        """The description without the shapes, which only a batch of items shows."""
        return DataInfo(kind="dataset", input_shape=(), problem=self.problem, classes=self.classes)

    def encode(self, chunk: ArrayChunk, labelled: bool) -> Block:
        return {"index": chunk.arrays["index"]}


def _spread(length: int, count: int) -> Array:
    return np.linspace(0, length - 1, min(length, count)).round().astype(np.int64)


def _listed_targets(dataset: Any) -> Array | None:
    try:
        listed = np.asarray(getattr(dataset, "targets", ()))
    except (TypeError, ValueError, RuntimeError):
        return None
    fits = listed.shape == (len(dataset),) and listed.dtype.kind in "iu"
    return listed.astype(np.int64) if fits else None
