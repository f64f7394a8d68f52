"""From rows as they are stored to examples as a model takes them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from orchestrator.data.io import blocks
from orchestrator.data.io.blocks import Array, Block
from orchestrator.datainfo import DataInfo


@dataclass(frozen=True)
class Examples:
    """A series is stored once and cut into windows here; pixels and tokens are stored small."""

    info: DataInfo

    @property
    def span(self) -> int:
        """The stored rows that one example takes."""
        series = self.info.kind == "series"
        return self.info.input_shape[0] + self.info.label_shape[0] if series else 1

    def starts(self, rows: int, stride: int = 1) -> range:
        """The stored row at which each example begins."""
        return range(0, rows - self.span + 1, stride)

    def without_gaps(self, stored: Iterable[Block]) -> Iterator[Block]:
        """A gap in a series takes the value before it, which may lie in an earlier block."""
        last: Block = {}
        for block in stored:
            if self.info.kind == "series":
                block = {name: _filled(rows, last.get(name, 0)) for name, rows in block.items()}
                last = {name: rows[-1] for name, rows in block.items()}
            yield block

    def cut(self, rows: Block, starts: Array) -> Block:
        if self.info.kind != "series":
            return blocks.take(rows, starts)
        window = self.info.input_shape[0]
        steps = starts[:, None] + np.arange(self.span)  # [examples, window + horizon]
        return {
            "inputs": rows["inputs"].take(steps[:, :window], axis=0),
            "labels": rows["labels"].take(steps[:, window:], axis=0),
        }

    def widen(self, block: Block) -> Block:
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


def _filled(values: Array, before: Array | float) -> Array:
    """`values` is [time, channels]."""
    gaps = np.isnan(values)
    if not gaps.any():
        return values
    latest = np.maximum.accumulate(np.where(gaps, 0, np.arange(len(values))[:, None]), axis=0)
    filled = np.take_along_axis(values, latest, axis=0)
    return np.where(np.isnan(filled), before, filled)
