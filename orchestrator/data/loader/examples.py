"""From rows as they are stored to examples as a model takes them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from orchestrator.data.io import blocks
from orchestrator.data.io.blocks import Array, Block
from orchestrator.datainfo import LABEL_MASK, DataInfo

_FILLED_AT_ONCE = 65_536


@dataclass(frozen=True)
class Examples:
    """Cuts a series, which is stored once, into windows, and widens pixels and tokens."""

    info: DataInfo

    @property
    def span(self) -> int:
        """The number of stored rows that one example takes."""
        if self.info.kind != "series":
            return 1
        return self.info.input_shape[0] + self.info.label_shape[0]

    def starts(self, segments: Sequence[int], stride: int = 1) -> Array:
        """Return the row at which each example begins. No example leaves its segment."""
        bounds = itertools.pairwise([0, *np.cumsum(segments).tolist()])
        starts = [np.arange(first, end - self.span + 1, stride) for first, end in bounds]
        return np.concatenate(starts)

    def fill_gaps(self, rows: Block, segments: Sequence[int]) -> None:
        """Fill each gap of a series with the value before it, or 0 at the start of a segment.

        If targets had gaps, `rows` gains the mask of those that were measured.
        """
        if self.info.kind != "series":
            return
        gaps = np.isnan(rows["labels"]) if self.info.masks_gaps and "labels" in rows else None
        begins = np.cumsum([0, *segments[:-1]])
        for values in rows.values():
            values[begins] = np.nan_to_num(values[begins])
            for first in range(0, len(values), _FILLED_AT_ONCE):
                _fill_forward(values[max(0, first - 1) : first + _FILLED_AT_ONCE])
        if gaps is not None and gaps.any():
            rows[LABEL_MASK] = ~gaps

    def cut(self, rows: Block, starts: Array) -> Block:
        """Take the examples that begin at the given rows."""
        if self.info.kind != "series":
            return blocks.take(rows, starts)
        window = self.info.input_shape[0]
        steps = starts[:, None] + np.arange(self.span)  # [examples, window + horizon]
        past, future = steps[:, :window], steps[:, window:]
        return {
            name: values.take(past if name == "inputs" else future, axis=0)
            for name, values in rows.items()
            if name in ("inputs", "labels", LABEL_MASK)
        }

    def widen(self, block: Block) -> Block:
        """Convert stored values to the types and the scale that a model takes."""
        if self.info.kind == "text":
            return self._cut_to_longest(block)
        if self.info.kind == "images":
            mean = np.array(self.info.pixel_mean, np.float32)[:, None, None]
            std = np.array(self.info.pixel_std, np.float32)[:, None, None]
            pixels = block["inputs"].astype(np.float32)  # [rows, channels, height, width]
            pixels *= 1 / (255 * std)
            pixels -= mean / std
            return block | {"inputs": pixels}
        if self.info.kind == "tokens":
            tokens = {"inputs", "labels"} & block.keys()
            return block | {name: block[name].astype(np.int64) for name in tokens}
        return block

    def _cut_to_longest(self, stored: Block) -> Block:
        block = {name: values for name, values in stored.items() if name != "cut"}
        lengths = block["lengths"]
        width = lengths.max(initial=1)
        for name in block.keys() & {"inputs", "segments"}:
            block[name] = _tokens(block[name], width)
        if self.info.next_token:
            has_next = np.arange(1, width + 1) < lengths[:, None]
            next_tokens = np.roll(block["inputs"], -1, 1)
            block["labels"] = np.where(has_next, next_tokens, self.info.ignore_label)
        return block


def _tokens(rows: Array, width: int) -> Array:
    """Bring rows to one width. Stored ones are wider; those of new texts are ragged."""
    if rows.dtype == object:
        return padded_rows(rows, width, np.int64)
    return rows[:, :width].astype(np.int64)


def padded_rows(rows: Sequence[Sequence[int]] | Array, width: int, dtype: Any) -> Array:
    """Stack rows of tokens, each filled up to `width` with zeros."""
    padded = np.zeros((len(rows), width), dtype)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return padded


def _fill_forward(values: Array) -> None:
    """Fill the gaps of [time, channels] in place. The first row must have none."""
    gaps = np.isnan(values)
    if gaps.any():
        measured_rows = np.where(gaps, 0, np.arange(len(values))[:, None])
        last_measured = np.maximum.accumulate(measured_rows, axis=0)
        values[:] = np.take_along_axis(values, last_measured, axis=0)
