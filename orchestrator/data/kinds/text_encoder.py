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
from orchestrator.data.loader.examples import padded_rows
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
    """The encoder of the targets, if there are any."""
    tokenizer: Tokenizer
    max_length: int
    """The number of tokens at which a text is cut."""
    options: ReadOptions
    whole_files: bool = False
    """Whether each training text was a file."""
    width: int | None = None
    """The width of the stored rows, if the data needs less than `max_length`."""
    padding_token: int | None = None
    """The tokenizer's padding token, if the model is told of it."""
    reads_new_texts: bool = False
    """Whether it serves a trained model, whose texts are not stored and may exceed `width`."""

    @property
    def feature_columns(self) -> list[str]:
        return self.features

    @property
    def info(self) -> DataInfo:
        targets = self.columns
        row = (self._width,)
        label_shape: tuple[int, ...] = row  # Each token's label is the next token.
        if targets.scales:
            label_shape = (len(targets.scales),)
        elif targets.classes:
            label_shape = ()
        named_inputs: dict[str, tuple[int, ...]] = {"lengths": ()}
        if self._is_pair:
            named_inputs["segments"] = row
        return DataInfo(
            kind="text",
            input_shape=row,
            problem=targets.problem or "classification",
            label_shape=label_shape,
            classes=targets.classes,
            named_inputs=named_inputs,
            vocab_size=self.tokenizer.vocab_size,
            padding_token=self.padding_token,
            target_scale=targets.target_scale,
            target_mean=targets.target_mean,
        )

    def encode(self, chunk: Chunk, labelled: bool) -> Block:
        """Tokenise the texts. The array `cut` marks those that were too long; no batch has it."""
        texts = self._texts(chunk)
        if labelled and not self.columns.targets:
            return self._packed(texts)
        side = "right" if self.columns.targets else "left"  # What comes next follows the end.
        encodings = self.tokenizer.backend(self._cut_at, side).encode_batch_fast(texts)
        ids = [self._token_ids(encoding) for encoding in encodings]
        as_rows = _ragged if self.reads_new_texts else self._padded
        block = {
            "inputs": as_rows(ids, np.int32),
            "lengths": np.array([len(row) for row in ids], np.int64),
            "cut": np.array([bool(encoding.overflowing) for encoding in encodings]),
        }
        if self._is_pair:
            block["segments"] = as_rows([encoding.type_ids for encoding in encodings], np.int8)
        if labelled:
            block["labels"] = encode_targets(self.columns, chunk)
        return block

    def _token_ids(self, encoding: Any) -> list[int]:
        ids: list[int] = encoding.ids
        # A text that is to be continued has not ended, whatever the tokenizer adds.
        if not self.columns.targets and len(ids) > 1 and encoding.special_tokens_mask[-1]:
            return ids[:-1]
        return ids or [self.tokenizer.end or 0]

    def finding(self, chunk: Chunk, block: Block) -> Overlong | None:
        cut = np.flatnonzero(block.get("cut", ()))
        return Overlong(len(cut), chunk.where(cut[0]), self._cut_at) if len(cut) else None

    def decode(self, values: Array) -> dict[str, pa.Array] | None:
        names = self.columns.targets
        if not names:
            tokens = self.tokenizer.backend().decode_batch(values[:, None].tolist(), False)
            return {"prediction": pa.array(tokens, pa.string())}
        if not self.columns.scales:
            return None
        return named_values(self.columns.decode_targets(values.reshape(-1, len(names))), names)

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
        """Join the texts, each with its end token, and cut rows. Only the last may be short."""
        end = self.tokenizer.end
        stream: list[int] = []
        for encoding in self.tokenizer.backend().encode_batch_fast(list(filter(None, texts))):
            ids = encoding.ids
            stream += ids
            if end is not None and ids[-1:] != [end]:
                stream.append(end)
        # A last token by itself has nothing to predict.
        starts = range(0, len(stream) - 1, self._width)
        rows = [stream[start : start + self._width] for start in starts]
        lengths = np.array([len(row) for row in rows], np.int64)
        return {"inputs": self._padded(rows, np.int32), "lengths": lengths}

    def _padded(self, rows: Sequence[Sequence[int]], dtype: type[np.integer[Any]]) -> Array:
        return padded_rows(rows, self._width, dtype)


def _ragged(rows: Sequence[Sequence[int]], dtype: type[np.integer[Any]]) -> Array:
    return np.fromiter((np.array(row, dtype) for row in rows), object, len(rows))


def texts_of(chunk: Chunk, name: str) -> pa.Array:
    return as_text(chunk, match_column(name, chunk.table.column_names, chunk.file)).fill_null("")
