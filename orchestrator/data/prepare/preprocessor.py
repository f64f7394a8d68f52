"""A trained model's view of new data: raw rows to batches, and outputs to the user's terms."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from orchestrator.config.data import DataConfig
from orchestrator.config.paths import masked_keys
from orchestrator.data.io import FORMAT, blocks
from orchestrator.data.io.blocks import Array, Block
from orchestrator.data.kinds import classes_of, sources
from orchestrator.data.kinds.base import Encoder, Kind, Source
from orchestrator.data.loader.examples import Examples
from orchestrator.data.timeline import Timeline
from orchestrator.datainfo import DataInfo
from orchestrator.errors import InputError, check_format

if TYPE_CHECKING:
    from orchestrator.data.loader.hooks import Batch, Hooks


@dataclass(frozen=True)
class Preprocessor:
    """Encodes new data as a model's training data was encoded.

    It can be pickled, so a task can run `chunk_batches` over one of `open(…).parts`.
    """

    kind: Kind
    encoder: Encoder
    others: Mapping[str, "Preprocessor"] = field(default_factory=dict)
    """A mean of fold models has further encodings, each with a suffix for its keys in a batch."""

    @classmethod
    def from_json(cls, preprocessing: Mapping[str, Any]) -> "Preprocessor":
        if not preprocessing:
            raise InputError("This model was saved without its preprocessing.")
        check_format(preprocessing, "The model's preprocessing", FORMAT)
        key = next(iter(masked_keys("data", preprocessing["settings"])), None)
        if key:
            raise InputError(f"{key} held a secret, which is not stored. Put it in model.json.")
        config = DataConfig(train="train", **preprocessing["settings"])
        kind_class, encoder_class = classes_of(preprocessing["info"]["kind"], config)
        others = {
            suffix: cls.from_json(stored)
            for suffix, stored in preprocessing.get("others", {}).items()
        }
        kind = kind_class(config, None, preprocessing["format"])
        return cls(kind, encoder_class.from_json(preprocessing["encoder"]), others)

    @cached_property
    def info(self) -> DataInfo:
        """Describes the rows as they are encoded, before any transform."""
        return self.encoder.info

    @property
    def input_columns(self) -> list[str]:
        """The columns that a model of a table reads, in any of its folds."""
        names = getattr(self.encoder, "feature_columns", None) or self.kind.config.features or []
        others = [name for other in self.others.values() for name in other.input_columns]
        return list(dict.fromkeys([*names, *others]))

    def open(self, source: Any, *, labelled: bool, verbatim: Sequence[str] = ()) -> Source:
        """Open new data, unless the model was trained on a torch Dataset.

        The cells of the columns `verbatim` stay as they are written.
        """
        encoder: Any = self.encoder
        if hasattr(encoder, "options"):
            required = [*self.input_columns, *(self.kind.config.targets if labelled else ())]
            options = replace(
                encoder.options, required=required, verbatim=verbatim, keep_empty=not labelled
            )
            encoder = replace(encoder, options=options)
        return self.kind.open_unseen(self.load(source), encoder, labelled)

    def batches(self, source: Any, batch_size: int, *, labelled: bool) -> Iterator["Batch"]:
        """Yield batches in the source's order. Labelled ones leave out the rows without a target.

        Each series gives its last window, or if labelled all its windows.
        """
        if self.info.kind == "dataset":
            return self._item_batches(self.load(source), batch_size, labelled)
        opened = self.open(source, labelled=labelled)
        chunks, timeline = opened.chunks(), opened.timeline
        return self.chunk_batches(chunks, batch_size, labelled=labelled, timeline=timeline)

    def chunk_batches(
        self,
        chunks: Iterable[Any],
        batch_size: int,
        *,
        labelled: bool,
        first: int = 0,
        timeline: Timeline | None = None,
    ) -> Iterator["Batch"]:
        """Cut chunks into batches. `first` is their first row's index, which seeds a transform."""
        by_suffix = {"": self, **self.others}
        copies = itertools.tee(chunks, len(by_suffix))
        streams = [
            preprocessor._own_batches(copy, batch_size, labelled, first, timeline)
            for preprocessor, copy in zip(by_suffix.values(), copies, strict=True)
        ]
        return (joined(by_suffix, batches) for batches in zip(*streams, strict=True))

    def _own_batches(
        self,
        chunks: Iterable[Any],
        batch_size: int,
        labelled: bool,
        first: int,
        timeline: Timeline | None,
    ) -> Iterator["Batch"]:
        from orchestrator.data.loader.hooks import BlockItems, set_apart, tensors

        if labelled:
            chunks = (chunk.filter(self.kind.usable(chunk)) for chunk in chunks)
        encoded = (self._encode(chunk, labelled) for chunk in chunks if len(chunk))
        if timeline:
            cut = self._windows(list(encoded), timeline, batch_size, labelled)
        else:
            cut = blocks.recut(encoded, itertools.repeat(batch_size))
        for number, block in enumerate(map(Examples(self.info).widen, cut)):
            if not labelled:
                block = _without_labels(block)
            if not self._hooks:
                yield tensors(block)
                continue
            if self._hooks.collates and not labelled and self.info.problem:
                block = block | {"labels": self._placeholders(block)}
            rows = range(blocks.length(block))
            apart = set_apart(block)
            batch = self._hooks.batch(BlockItems(block), rows, first=first + number * batch_size)
            yield batch | apart if labelled else _without_labels(batch)

    def _encode(self, chunk: Any, labelled: bool) -> Block:
        block = self.encoder.encode(chunk, labelled)
        weights = self.kind.weights(chunk) if labelled else None
        return block if weights is None else block | {"weights": weights}

    def decode(self, outputs: Array, lengths: Array | None = None) -> pa.Table:
        """Make a row of predictions for each row of outputs, or for each step of a horizon.

        With `lengths`, a prediction for each step ends where its row's padding begins.
        """
        if self.info.next_token:
            return self._next_tokens(outputs, lengths)
        table = self._decoded(outputs)
        if lengths is None or not self._labels_each_step or outputs.ndim < 2:
            return table
        column = table["prediction"]
        if not (pa.types.is_list(column.type) or self.info.kind == "tokens"):
            return table
        cut = [row[:steps] for row, steps in zip(column.to_pylist(), lengths, strict=True)]
        return table.set_column(0, "prediction", pa.array(cut, column.type))

    @property
    def _labels_each_step(self) -> bool:
        info = self.info
        return "lengths" in info.named_inputs and info.label_shape[:1] == info.input_shape[:1]

    def _placeholders(self, block: Block) -> Array:
        """Make dummy labels, so that `collate` gets items of the form that it got in training."""
        shape = self.info.label_shape
        if self._labels_each_step:
            shape = (block["inputs"].shape[1], *shape[1:])
        dtype = np.int64 if self.info.problem == "classification" else np.float32
        return np.zeros((blocks.length(block), *shape), dtype)

    def _next_tokens(self, outputs: Array, lengths: Array | None) -> pa.Table:
        last_step = -1 if lengths is None else lengths - 1
        logits = np.asarray(outputs[np.arange(len(outputs)), last_step])
        logits = logits[:, : self.info.num_classes].astype(np.float64)
        probability = 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1)
        columns = self.encoder.decode(logits.argmax(1)) or {}
        return pa.table({**columns, "probability": probability})

    def _decoded(self, outputs: Array) -> pa.Table:
        outputs = np.asarray(outputs, np.float64)
        if self.info.problem != "classification":
            values = outputs[:, 0] if outputs.shape[1:] == (1,) else outputs
            return pa.table(self.encoder.decode(outputs) or {"prediction": _column(values)})
        classes = self.info.classes
        if len(classes) == 2 and (outputs.ndim == 1 or outputs.shape[-1] == 1):
            logit = outputs.reshape(outputs.shape[: max(1, outputs.ndim - 1)])
            outputs = np.stack([np.zeros_like(logit), logit], -1)
        outputs = outputs[..., : len(classes)]  # A model may have spare logits.
        best = outputs.argmax(-1)
        columns = self.encoder.decode(best) or {"prediction": _labels(classes, best)}
        if best.ndim == 1:
            odds = np.exp(outputs - outputs.max(-1, keepdims=True))
            probabilities = odds / odds.sum(-1, keepdims=True)
            for label, column in zip(classes, probabilities.T, strict=False):
                columns[f"probability_{label}"] = column
        return pa.table(columns)

    @cached_property
    def _hooks(self) -> "Hooks":
        from orchestrator.data.loader.hooks import Hooks

        return Hooks(self.kind.config, self.kind.format)

    def load(self, source: Any) -> Any:
        """Return a source as a location or as data in memory, calling it if it is a function."""
        return sources.load(source, "The data", self.kind.config.seed or 0)

    def _item_batches(self, items: Any, batch_size: int, labelled: bool) -> Iterator["Batch"]:
        if not sources.is_items(items):
            raise InputError(
                "This model was trained on a torch Dataset. Give it another, or a list of such "
                "items, or name a function that makes one: file.py:function."
            )
        for first in range(0, len(items), batch_size):
            rows = range(first, min(first + batch_size, len(items)))
            batch = self._hooks.batch(items, rows, first=first)
            if labelled and self.info.problem and "labels" not in batch:
                raise InputError("The items of the data have no labels to score the model on.")
            yield batch if labelled else _without_labels(batch)

    def _windows(
        self, encoded: list[Block], timeline: Timeline, batch_size: int, labelled: bool
    ) -> Iterator[Block]:
        examples, window = Examples(self.info), self.info.input_shape[0]
        rows = blocks.take(blocks.join(encoded), timeline.rows)
        segments = np.bincount(timeline.segment_of).tolist()
        examples.fill_gaps(rows, segments)
        if labelled:
            starts = examples.starts(segments)
        else:  # Each series gives its last window, if no hole lies within that.
            ends = timeline.lengths.cumsum()
            starts = ends[timeline.last_segments() >= window] - window
        for first in range(0, len(starts), batch_size):
            batch_starts = starts[first : first + batch_size]
            if labelled:
                yield examples.cut(rows, batch_starts)
            else:
                yield {"inputs": rows["inputs"][batch_starts[:, None] + np.arange(window)]}


def _without_labels(batch: Mapping[str, Any]) -> dict[str, Any]:
    return {name: values for name, values in batch.items() if name != "labels"}


def joined(suffixes: Iterable[str], batches: Iterable["Batch"]) -> "Batch":
    """Merge batches into one, adding each one's suffix to its keys."""
    pairs = zip(suffixes, batches, strict=True)
    return {name + suffix: rows for suffix, batch in pairs for name, rows in batch.items()}


def _column(values: Array) -> pa.Array:
    return pa.array(values if values.ndim == 1 else values.tolist())


def _labels(classes: tuple[Any, ...], indices: Array) -> pa.Array:
    if indices.ndim == 1:
        return pa.array(classes).take(indices)
    return pa.array(np.array(classes, object)[indices].tolist())
