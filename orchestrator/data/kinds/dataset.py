"""The user's own map-style dataset. Only the indices of its items are split and stored."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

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


class DatasetKind(Kind):
    def open(self, source: Any, train: Source | None) -> Source:
        """Reads every item, unless the dataset lists its labels in `targets`."""
        if not is_items(source):
            raise InputError("it should be a torch Dataset, as data.train is.")
        if not len(source):
            raise InputError("the dataset has no items.")
        rows = _spread(len(source), self.sample_rows or len(source))
        spots = _spread(len(source), _SPOT_CHECKS)
        summary: LabelRange | None
        if (listed := _listed_targets(source)) is not None:
            digest, labels, _ = self._scan(source, spots)
        if listed is not None and np.array_equal(labels, listed[spots]):
            digest, labels, summary = digest + listed.tobytes(), listed[rows], LabelRange.of(listed)
        else:
            digest, labels, summary = self._scan(source, rows)
        # Equal only for the same item of the same dataset.
        identity = rows + int.from_bytes(digest[:6])
        arrays = {"index": rows, "identity": identity} | (
            {} if labels is None else {"labels": labels}
        )
        names = getattr(source, "classes", None)
        if summary and isinstance(names, Sequence) and all(isinstance(n, str) for n in names):
            summary = replace(summary, names=tuple(names))
        content = [digest, f"{len(source)} {summary}".encode()]
        return Source([Loaded(ArrayChunk(arrays, "the dataset", rows))], content.copy, (), summary)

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
        if whole is None or not self.stratifies(whole):
            return Fitted(IndexEncoder(whole and "regression", ()))
        if not 0 <= whole.lowest <= whole.highest < MAX_CLASSES * 20:
            raise InputError(
                f"The dataset's labels go from {whole.lowest} to {whole.highest}. Classes should "
                "count from 0; for values, set data.problem: regression."
            )
        named = len(set(whole.names)) == len(whole.names) > whole.highest
        classes = whole.names if named else tuple(range(max(2, int(whole.highest) + 1)))
        return Fitted(IndexEncoder("classification", classes))

    def _scan(self, dataset: Any, rows: Array) -> tuple[bytes, Any, LabelRange | None]:
        """A digest of the items, the label of each if it has just one, and the labels' range."""
        import torch

        from orchestrator.data.loader.hooks import Hooks
        from orchestrator.data.loader.processes import in_processes

        hooks, digest, single, summary = Hooks(self.config, self.format), hashlib.sha256(), [], None

        def read(first: int) -> Any:
            return hooks.batch(dataset, rows[first : first + _BATCH].tolist(), first=first)

        for batch in in_processes(read, range(0, len(rows), _BATCH), hooks.processes):
            for name, values in sorted(batch.items()):
                digest.update(f"{name} {values.dtype} {values.shape}".encode())
                content = values.detach().cpu().reshape(-1).clone().view(torch.uint8)
                digest.update(content.numpy().data)
            if (found := batch.get("labels")) is not None:
                widened = found.double() if found.is_floating_point() else found.long()
                labels = widened.numpy(force=True)
                summary = merged(summary, LabelRange.of(labels))
                single += [labels.reshape(-1)] if labels.size == len(labels) else []
        each = np.concatenate(single) if sum(map(len, single)) == len(rows) else None
        return digest.digest(), each, summary


@dataclass(frozen=True)
class IndexEncoder(Encoder):
    problem: Any
    classes: tuple[Label, ...]

    @property
    def info(self) -> DataInfo:
        """Without the shapes, which a batch of items tells."""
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
