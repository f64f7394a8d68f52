"""A split that is read again in each epoch, a window of pieces at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from orchestrator.data.io import blocks, engines
from orchestrator.data.io.blocks import Array, Block
from orchestrator.data.io.engines import Engine
from orchestrator.data.io.shards import StoredSplit
from orchestrator.data.loader.order import EpochSlice, Windows
from orchestrator.training.contract import share

_POSITION = "position in the epoch"


@dataclass
class StreamStore:
    split: StoredSplit
    engine: Engine

    def __len__(self) -> int:
        return self.split.rows

    def blocks(self, wanted: EpochSlice) -> Iterator[Block]:
        return self.shared_blocks(wanted, [wanted.places], 0)

    def shared_blocks(
        self, wanted: EpochSlice, places: Sequence[range], rank: int
    ) -> Iterator[Block]:
        """Yield this rank's rows of each batch. `places` has each rank's places in a batch.

        Each rank reads a share of every window, and they exchange it before its first batch. So
        all must ask for the same batches.
        """
        first = wanted.start * wanted.batch_size
        if first >= len(self):
            return
        assert self.split.piece_rows
        shard_rows = [shard.rows for shard in self.split.shards]
        windows = Windows.deal(shard_rows, self.split.piece_rows, wanted)
        numbers = windows.from_position(first)
        read = partial(_read_share, self.split, windows, wanted, rank, len(places))
        tables = zip(numbers, engines.stream(self.engine, read, numbers), strict=True)
        buffered = blocks.empty(self.split.layout)
        read_up_to = 0
        for number, span in enumerate(wanted.spans(len(self)), wanted.start + 1):
            arrived = [buffered]
            while read_up_to < min(number * wanted.batch_size, len(self)):
                window, table = next(tables)
                arrived.append(self._own_rows(table, wanted, places))
                read_up_to = windows.bounds[window + 1]
            if len(arrived) > 1:
                buffered = blocks.join(arrived)
            yield blocks.join([blocks.view(buffered, 0, len(span))])  # The caller gets a copy.
            buffered = blocks.view(buffered, len(span))

    def _own_rows(self, table: pa.Table, wanted: EpochSlice, places: Sequence[range]) -> Block:
        block = blocks.from_arrow(table.slice(1), {**self.split.layout, _POSITION: ("<i8", ())})
        if len(places) > 1:
            masks = [replace(wanted, places=own).wants(block[_POSITION]) for own in places]
            block = _exchange(block, masks)
            block = blocks.take(block, block[_POSITION].argsort(kind="stable"))
        del block[_POSITION]
        return block


def _read_share(
    split: StoredSplit, windows: Windows, wanted: EpochSlice, rank: int, workers: int, window: int
) -> pa.Table:
    """Read a rank's pieces of a window, in the epoch's order. A lone rank keeps what it wants."""
    piece_rows = split.piece_rows
    assert piece_rows
    pieces = windows.pieces_of(window)
    own = share(len(pieces), rank, workers)
    block = split.read_pieces(pieces[own.start : own.stop]) if own else blocks.empty(split.layout)
    rows_of_lower_ranks = sum(
        min(piece_rows, split.shards[shard].rows - piece * piece_rows)
        for shard, piece in pieces[: own.start]
    )
    positions = np.arange(windows.bounds[window], windows.bounds[window + 1])
    rows = wanted.order(len(positions), window) - rows_of_lower_ranks
    kept = wanted.wants(positions) if workers == 1 else (rows >= 0) & (rows < blocks.length(block))
    block = blocks.take(block, rows[kept]) | {_POSITION: positions[kept]}
    # Ray Data would drop a table without rows, so each begins with a blank one.
    blank = {name: np.zeros((1, *values.shape[1:]), values.dtype) for name, values in block.items()}
    return pa.concat_tables([blocks.to_arrow(blank), blocks.to_arrow(block)]).combine_chunks()


def _exchange(block: Block, masks: Sequence[Array]) -> Block:
    """Send each rank the rows that its mask marks, and return those received. A collective."""
    import torch  # The tasks that only read a stream do without it.
    import torch.distributed as dist

    # All arrays travel together, as one row of bytes for each row.
    layout = blocks.layout_of(block)
    widths = [array.itemsize * math.prod(array.shape[1:]) for array in block.values()]
    rows = np.concatenate([np.flatnonzero(mask) for mask in masks])
    byte_columns = [
        array.reshape(-1).view(np.uint8).reshape(len(rows), width)
        for array, width in zip(blocks.take(block, rows).values(), widths, strict=True)
    ]
    outgoing = np.hstack(byte_columns)

    sent = torch.tensor([int(mask.sum()) for mask in masks], device="cpu")
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent)
    incoming = np.empty((int(received.sum()), sum(widths)), np.uint8)
    dist.all_to_all_single(
        torch.from_numpy(incoming), torch.from_numpy(outgoing), received.tolist(), sent.tolist()
    )

    parts = np.split(incoming, np.cumsum(widths)[:-1], axis=1)
    return {
        name: part.copy().reshape(-1).view(dtype).reshape(len(part), *shape)
        for (name, (dtype, shape)), part in zip(layout.items(), parts, strict=True)
    }
