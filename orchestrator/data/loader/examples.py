"""From rows as they are stored to examples as a model takes them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from orchestrator.data.io import blocks
from orchestrator.data.io.blocks import Array, Block
from orchestrator.datainfo import LABEL_MASK, DataInfo

_FILLED_AT_ONCE = 65_536


@dataclass(frozen=True)
class Examples:
    """A series is stored once and cut into windows here; pixels and tokens are stored small."""

    info: DataInfo

    @property
    def span(self) -> int:
        """The stored rows that one example takes."""
        series = self.info.kind == "series"
        return self.info.input_shape[0] + self.info.label_shape[0] if series else 1

    def starts(self, segments: Sequence[int], stride: int = 1) -> Array:
        """The row at which each example begins. None leaves its segment."""
        ends = np.cumsum(segments).tolist()
        bounds = zip([0, *ends], ends, strict=False)
        return np.concatenate([np.arange(a, b - self.span + 1, stride) for a, b in bounds])

    def fill_gaps(self, rows: Block, segments: Sequence[int]) -> None:
        """A gap in a series takes the value before it, or 0 at the start of a segment.

        If targets had gaps, `rows` gains the mask of those that were measured.
        """
        if self.info.kind != "series":
            return
        gaps = np.isnan(rows["labels"]) if self.info.masks_gaps and "labels" in rows else None
        begins = np.cumsum([0, *segments[:-1]])
        for values in rows.values():
            values[begins] = np.nan_to_num(values[begins])
            for first in range(0, len(values), _FILLED_AT_ONCE):
                _fill(values[max(0, first - 1) : first + _FILLED_AT_ONCE])
        if gaps is not None and gaps.any():
            rows[LABEL_MASK] = ~gaps

    def cut(self, rows: Block, starts: Array) -> Block:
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

    def _cut_to_longest(self, block: Block) -> Block:
        block, lengths = {k: v for k, v in block.items() if k != "cut"}, block["lengths"]
        width = lengths.max(initial=1)
        steps = {name for name in block if name in ("inputs", "segments")}
        block = block | {name: _tokens(block[name], width) for name in steps}
        if self.info.next_token:
            follows = np.arange(1, width + 1) < lengths[:, None]
            block["labels"] = np.where(
                follows, np.roll(block["inputs"], -1, 1), self.info.ignore_label
            )
        return block


def _tokens(rows: Array, width: int) -> Array:
    """Stored rows all have one width. New texts come as lists, since they may be longer."""
    if rows.dtype != object:
        return rows[:, :width].astype(np.int64)
    padded = np.zeros((len(rows), width), np.int64)
    for place, row in zip(padded, rows, strict=True):
        place[: len(row)] = row
    return padded


def _fill(values: Array) -> None:
    """`values` is [time, channels], and its first row has no gap."""
    if (gaps := np.isnan(values)).any():
        latest = np.maximum.accumulate(np.where(gaps, 0, np.arange(len(values))[:, None]), axis=0)
        values[:] = np.take_along_axis(values, latest, axis=0)
