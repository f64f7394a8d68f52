"""Where a worker gets a split's encoded rows from: its own memory, or a stream."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from orchestrator.data.io import blocks
from orchestrator.data.io.blocks import Array, Block
from orchestrator.data.io.shards import StoredSplit
from orchestrator.data.loader.examples import Examples
from orchestrator.data.loader.order import EpochSlice
from orchestrator.data.loader.stream import StreamStore

if TYPE_CHECKING:
    import torch

    from orchestrator.data.loader.resident import Resident

_RAY_TIMEOUT_SECONDS = 20.0
"""How long to wait for blocks in Ray's object store, before reading the shards."""


@dataclass
class MemoryStore:
    """A split that is loaded when first used, and then kept."""

    split: StoredSplit
    examples: Examples
    starts: Array
    held: Sequence[Any] = ()
    """References to the shards in Ray's object store."""
    _on_devices: dict[Any, "Resident | None"] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.starts)

    def blocks(self, wanted: EpochSlice) -> Iterator[Block]:
        order: Array = self.starts[wanted.order(len(self))]
        for span in wanted.spans(len(self)):
            yield self.examples.cut(self._rows, order[span.start : span.stop])

    def on(self, device: "torch.device") -> "Resident | None":
        from orchestrator.data.loader.resident import Resident

        if device not in self._on_devices:
            self._on_devices[device] = Resident.of(self._rows, self.starts, self.examples, device)
        return self._on_devices[device]

    @cached_property
    def _rows(self) -> Block:
        held = [blocks.from_arrow(table, self.split.layout) for table in self._from_ray()]
        stored = held or self.split.read_all()
        rows = {name: self._allocate(name) for name in self.split.layout}
        first = 0
        order = self.split.places
        places = blocks.join(list(order.read_all()))["place"] if order else None
        for block in stored:
            span = slice(first, first + blocks.length(block))
            for name, values in block.items():
                rows[name][span if places is None else places[span]] = values
            first = span.stop
        self.examples.fill_gaps(rows, self.split.segments or [self.split.rows])
        return rows

    def _allocate(self, name: str) -> Array:
        """Make room for an array. A long series is mapped from disk, as windows begin anywhere."""
        dtype, shape = self.split.layout[name]
        if self.split.fits:
            return np.empty((self.split.rows, *shape), dtype)
        with tempfile.TemporaryFile() as file:
            return np.asarray(np.memmap(file, dtype, "w+", shape=(self.split.rows, *shape)))

    def _from_ray(self) -> list[pa.Table]:
        if not self.held:
            return []
        import ray

        try:
            return ray.get(list(self.held), timeout=_RAY_TIMEOUT_SECONDS)
        except ray.exceptions.RayError:
            return []  # The node that held them is gone.


Store = MemoryStore | StreamStore
"""`blocks` gives the wanted rows of each batch, in arrays that the caller may change."""
