"""Encoded rows as Parquet files."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from orchestrator.data.io import blocks
from orchestrator.data.io.blocks import Block, Layout
from orchestrator.errors import StorageError
from orchestrator.storage import Folder

MEMORY_BYTES = 256 << 20
"""A larger split is streamed. The order of rows depends on this, so it is the same everywhere."""
SHARD_BYTES = 32 << 20
PIECE_BYTES = 256 << 10
"""The size of a piece: a row group of a streamed shard, which is read on its own."""


class Shard(NamedTuple):
    name: str
    rows: int
    size: int


@dataclass(frozen=True)
class StoredSplit:
    """The files of one split, in order."""

    folder: Folder
    shards: tuple[Shard, ...]
    layout: Layout
    piece_rows: int | None
    """The rows in a piece; None for a split that is not streamed."""
    segments: tuple[int, ...] = ()
    """A series has these lengths of stretches, which no window leaves."""
    places: "StoredSplit | None" = None
    """If a series is not stored in order, this holds each row's `place` in time."""

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)

    @property
    def fits(self) -> bool:
        """Whether a worker keeps the split in its memory."""
        return not self.piece_rows and sum(shard.size for shard in self.shards) <= 2 * MEMORY_BYTES

    def to_json(self) -> dict[str, Any]:
        return {
            "shards": self.shards,
            "layout": self.layout,
            "piece_rows": self.piece_rows,
            "segments": self.segments,
            "places": self.places.to_json() if self.places else None,
        }

    @classmethod
    def from_json(cls, folder: Folder, stored: Mapping[str, Any]) -> "StoredSplit":
        shards = tuple(Shard(*shard) for shard in stored["shards"])
        places = cls.from_json(folder, stored["places"]) if stored.get("places") else None
        segments = tuple(stored.get("segments", ()))
        return cls(folder, shards, stored["layout"], stored["piece_rows"], segments, places)

    def intact(self) -> bool:
        filesystem, path = self.folder.arrow()
        paths = [f"{path}/{shard.name}" for shard in self.shards]
        found = self.folder.patiently(lambda: filesystem.get_file_info(paths))
        whole = [entry.size for entry in found] == [shard.size for shard in self.shards]
        return whole and (self.places is None or self.places.intact())

    def read_all(self) -> Iterator[Block]:
        return (blocks.from_arrow(self.read(n), self.layout) for n in range(len(self.shards)))

    def read(self, shard: int, pieces: Sequence[int] | None = None) -> pa.Table:
        """Read one shard, or some of its pieces."""
        filesystem, path = self.folder.arrow(self.shards[shard].name)

        def read() -> pa.Table:
            with filesystem.open_input_file(path) as stream:
                file = pq.ParquetFile(stream, page_checksum_verification=True)
                wanted = range(file.num_row_groups) if pieces is None else pieces
                return file.read_row_groups(wanted, use_threads=False)

        try:
            return self.folder.patiently(read)
        except (OSError, pa.ArrowInvalid) as error:
            raise StorageError(
                f"Cannot read the prepared data in {path}: {error}. Every node must see that "
                "folder. If it is damaged, delete it, and it will be prepared again."
            ) from None

    def read_pieces(self, pieces: Sequence[tuple[int, int]]) -> Block:
        """Read pieces, each given as (shard, row group), into one block."""
        by_shard = itertools.groupby(pieces, key=lambda piece: piece[0])
        wanted = [(shard, [piece for _, piece in run]) for shard, run in by_shard]
        with ThreadPoolExecutor(1 if self.folder.local else 16) as pool:
            tables = list(pool.map(lambda request: self.read(*request), wanted))
        return blocks.from_arrow(pa.concat_tables(tables), self.layout)


@dataclass
class ShardWriter:
    """Writes one part's rows of one split. Writing them again gives the same files."""

    folder: Folder
    prefix: str
    piece_rows: int | None
    scatter: np.random.Generator | None
    """Spreads the rows of a shard over its pieces, so that each piece is a fair sample."""
    shards: list[Shard] = field(default_factory=list)
    layout: Layout = field(default_factory=dict)
    _waiting: list[Block] = field(default_factory=list)

    def add(self, block: Block) -> None:
        if blocks.length(block):
            self._waiting.append(block)
        waiting_bytes = sum(array.nbytes for each in self._waiting for array in each.values())
        if waiting_bytes >= SHARD_BYTES:
            self.flush()

    def flush(self) -> None:
        if not self._waiting:
            return
        rows = sum(map(blocks.length, self._waiting))
        if self.scatter:
            block = blocks.join_in_order(self._waiting, self.scatter.permutation(rows))
        else:
            block = blocks.join(self._waiting)
        self._waiting = []
        self.layout = blocks.layout_of(block)
        sink = pa.BufferOutputStream()
        pq.write_table(
            blocks.to_arrow(block),
            sink,
            row_group_size=self.piece_rows or rows,
            compression="none",
            use_dictionary=False,
            write_statistics=False,
            write_page_checksum=True,
        )
        content = sink.getvalue()
        name = f"{self.prefix}-{len(self.shards):04d}.parquet"
        self.folder.write(name, content)
        self.shards.append(Shard(name, rows, content.size))
