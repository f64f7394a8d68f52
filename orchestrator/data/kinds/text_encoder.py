"""From texts to tokens. Rows are stored at one width, and cut down with their batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa

from orchestrator.data.columns import TableEncoder, match_column
from orchestrator.data.columns.keys import as_text
from orchestrator.data.io import Chunk, ReadOptions
from orchestrator.data.io.blocks import Array, Block
from orchestrator.data.kinds.base import Encoder
from orchestrator.data.kinds.table import encode_targets, named_values
from orchestrator.data.kinds.tokenizer import Tokenizer
from orchestrator.datainfo import DataInfo


@dataclass(frozen=True)
class Overlong:
    count: int
    first: str
    limit: int

    def merge(self, other: "Overlong") -> "Overlong":
        return Overlong(self.count + other.count, self.first, self.limit)

    def __str__(self) -> str:
        return (
            f"{self.count:,} text(s) are over data.max_length and are cut to {self.limit} tokens. "
            f"The first is at {self.first}."
        )


@dataclass(frozen=True)
class TextEncoder(Encoder):
    features: list[str]
    columns: TableEncoder
    """Of the targets, if there are any."""
    tokenizer: Tokenizer
    max_length: int
    """Where a text is cut."""
    options: ReadOptions
    whole_files: bool = False
    """Each training text was a file."""
    width: int | None = None
    """Of the stored rows, where the data needs less than `max_length`."""
    padding_token: int | None = None
    """What the model is told of the tokenizer's."""
    reads_new_texts: bool = False
    """Those are not stored, and may be longer than `width`."""

    @property
    def feature_columns(self) -> list[str]:
        return self.features

    @property
    def info(self) -> DataInfo:
        targets, row = self.columns, (self._width,)
        return DataInfo(
            kind="text",
            input_shape=row,
            problem=targets.problem or "classification",
            label_shape=(len(targets.scales),)
            if targets.scales
            else ()
            if targets.classes
            else row,
            classes=targets.classes,
            named_inputs={"lengths": (), **({"segments": row} if self._is_pair else {})},
            vocab_size=self.tokenizer.vocab_size,
            padding_token=self.padding_token,
            target_scale=targets.target_scale,
            target_mean=targets.target_mean,
        )

    def encode(self, chunk: Chunk, labelled: bool) -> Block:
        """`cut` marks the texts that were too long. No batch has it."""
        texts = self._texts(chunk)
        if labelled and not self.columns.targets:
            return self._packed(texts)
        side = "right" if self.columns.targets else "left"  # What comes next follows the end.
        encoded = self.tokenizer.backend(self._cut_at, side).encode_batch_fast(texts)
        # A text that is to be continued has not ended, whatever the tokenizer adds.
        ended = [not self.columns.targets and e.special_tokens_mask[-1:] == [1] for e in encoded]
        ids = [
            (each.ids[:-1] if has_end and len(each.ids) > 1 else each.ids)
            or [self.tokenizer.end or 0]
            for each, has_end in zip(encoded, ended, strict=True)
        ]
        cut = np.array([bool(each.overflowing) for each in encoded])
        rows = _ragged if self.reads_new_texts else self._padded
        block = {"inputs": rows(ids, np.int32), "lengths": np.array(list(map(len, ids)), np.int64)}
        block["cut"] = cut
        if self._is_pair:
            block["segments"] = rows([each.type_ids for each in encoded], np.int8)
        return block | ({"labels": encode_targets(self.columns, chunk)} if labelled else {})

    def finding(self, chunk: Chunk, block: Block) -> Overlong | None:
        cut = np.flatnonzero(block.get("cut", ()))
        return Overlong(len(cut), chunk.where(cut[0]), self._cut_at) if len(cut) else None

    def decode(self, values: Array) -> dict[str, pa.Array] | None:
        if names := self.columns.targets:
            scaled = values.reshape(-1, len(names))
            numbers = self.columns.decode_targets(scaled) if self.columns.scales else None
            return None if numbers is None else named_values(numbers, names)
        tokens = self.tokenizer.backend().decode_batch(values[:, None].tolist(), False)
        return {"prediction": pa.array(tokens, pa.string())}

    def to_json(self) -> dict[str, Any]:
        return super().to_json() | {"columns": self.columns.to_json()}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        read = super().from_json({**stored, "columns": TableEncoder.from_json(stored["columns"])})
        return replace(read, reads_new_texts=True)

    @property
    def _width(self) -> int:
        return self.width or self.max_length

    @property
    def _cut_at(self) -> int:
        return self.max_length if self.reads_new_texts else self._width

    @property
    def _is_pair(self) -> bool:
        return len(self.features) == 2 and bool(self.columns.targets) and self.tokenizer.marks_pairs

    def _texts(self, chunk: Chunk) -> list[Any]:
        rows = zip(*(texts_of(chunk, name).to_pylist() for name in self.features), strict=True)
        return list(rows) if self._is_pair else ["\n".join(filter(None, row)) for row in rows]

    def _packed(self, texts: list[str]) -> Block:
        """One text after the other, each with its end token. Only the last row may be short."""
        end = [] if self.tokenizer.end is None else [self.tokenizer.end]
        encoded = self.tokenizer.backend().encode_batch_fast([text for text in texts if text])
        each = (own.ids for own in encoded)
        stream = [token for ids in each for token in (ids if ids[-1:] == end else ids + end)]
        # A last token by itself has nothing to predict.
        rows = [stream[n : n + self._width] for n in range(0, len(stream) - 1, self._width)]
        lengths = np.array(list(map(len, rows)), np.int64)
        return {"inputs": self._padded(rows, np.int32), "lengths": lengths}

    def _padded(self, rows: Sequence[Sequence[int]], dtype: type[np.integer[Any]]) -> Array:
        padded = np.zeros((len(rows), self._width), dtype)
        for place, row in zip(padded, rows, strict=True):
            place[: len(row)] = row
        return padded


def _ragged(rows: Sequence[Sequence[int]], dtype: type[np.integer[Any]]) -> Array:
    return np.fromiter((np.array(row, dtype) for row in rows), object, len(rows))


def texts_of(chunk: Chunk, name: str) -> pa.Array:
    return as_text(chunk, match_column(name, chunk.table.column_names, chunk.file)).fill_null("")
