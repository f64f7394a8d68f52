"""The order of an epoch's rows. It depends on the seed and the epoch, and on nothing else."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from orchestrator.data.io.blocks import Array

WINDOW_PIECES = 128
"""The pieces whose rows are shuffled together when a split is streamed."""


def generator(*entropy: int) -> np.random.Generator:
    return np.random.default_rng([number % 2**64 for number in entropy])


@dataclass(frozen=True)
class EpochSlice:
    """The rows that one worker wants of one epoch."""

    batch_size: int
    places: range
    """Of each batch."""
    start: int = 0
    """The first batch."""
    shuffle: tuple[int, int] | None = None
    """The seed and the epoch; None for the stored order."""

    def spans(self, rows: int) -> Iterator[range]:
        """For each batch, the positions in the epoch that are wanted. The last may have none."""
        for first in range(self.start * self.batch_size, rows, self.batch_size):
            yield range(min(first + self.places.start, rows), min(first + self.places.stop, rows))

    def wants(self, positions: Array) -> Array:
        batch, place = np.divmod(positions, self.batch_size)
        return (batch >= self.start) & (place >= self.places.start) & (place < self.places.stop)

    def order(self, rows: int, window: int = 0) -> Array:
        if self.shuffle is None:
            return np.arange(rows)
        return generator(*self.shuffle, 1, window).permutation(rows)


@dataclass(frozen=True)
class Windows:
    """A streamed split's pieces, dealt into the windows of one epoch."""

    pieces: Array
    """[windows, pieces in a window, 2]: shard and row group, or -1 to fill up."""
    bounds: Array
    """[windows + 1]: the position in the epoch at which each window begins."""

    @classmethod
    def deal(cls, shard_rows: Sequence[int], piece_rows: int, wanted: EpochSlice) -> "Windows":
        """When shuffling, each window takes one random piece from every stretch of the split.

        So every window has the mix of the whole, however the input was sorted.
        """
        rows = np.asarray(shard_rows)
        counts = -(-rows // piece_rows)
        shard = np.repeat(np.arange(len(rows)), counts)
        group = np.arange(len(shard)) - np.repeat(np.cumsum(counts) - counts, counts)
        sizes = np.minimum(piece_rows, rows[shard] - group * piece_rows)
        windows = -(-len(shard) // WINDOW_PIECES)
        grid = np.full(windows * WINDOW_PIECES, -1)
        grid[: len(shard)] = np.arange(len(shard))
        if wanted.shuffle is None:
            dealt = grid.reshape(windows, -1)
        else:
            dealt = generator(*wanted.shuffle, 0).permuted(grid.reshape(-1, windows), axis=1).T
        real = dealt >= 0
        pieces = np.where(real[..., None], np.stack([shard[dealt], group[dealt]], -1), -1)
        return cls(pieces, np.concatenate([[0], np.cumsum((sizes[dealt] * real).sum(1))]))

    def from_position(self, position: int) -> range:
        """The windows that hold this position and those after it."""
        return range(int(np.searchsorted(self.bounds, position, "right")) - 1, len(self.pieces))

    def pieces_of(self, window: int) -> list[tuple[int, int]]:
        return [(shard, group) for shard, group in self.pieces[window].tolist() if shard >= 0]
