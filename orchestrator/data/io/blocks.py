"""Encoded rows as named arrays, and their form in Arrow."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from orchestrator.data.io.arrays import whole

Array = NDArray[Any]
Block = dict[str, Array]
"""Arrays that have the rows as their first axis."""
Layout = Mapping[str, tuple[str, Sequence[int]]]
"""The dtype and shape of one row of each array."""


def length(block: Block) -> int:
    return len(next(iter(block.values())))


def layout_of(block: Block) -> Layout:
    return {name: (array.dtype.str, array.shape[1:]) for name, array in block.items()}


def empty(layout: Layout) -> Block:
    return {name: np.empty((0, *shape), dtype) for name, (dtype, shape) in layout.items()}


def take(block: Block, rows: Array) -> Block:
    """Copy some rows."""
    return {name: array.take(rows, axis=0) for name, array in block.items()}


def view(block: Block, start: int, stop: int | None = None) -> Block:
    return {name: array[start:stop] for name, array in block.items()}


def join(blocks: Sequence[Block]) -> Block:
    """Concatenate the blocks into a copy."""
    return {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}


def join_in_order(blocks: Sequence[Block], order: Array) -> Block:
    """Return `take(join(blocks), order)` for a permutation, with one copy instead of two."""
    destinations = np.empty_like(order)
    destinations[order] = np.arange(len(order))
    joined = {}
    for name, first in blocks[0].items():
        dtype = np.result_type(*{block[name].dtype for block in blocks})
        joined[name] = np.empty((len(order), *first.shape[1:]), dtype)
    start = 0
    for block in blocks:
        stop = start + length(block)
        for name, array in joined.items():
            array[destinations[start:stop]] = block[name]
        start = stop
    return joined


def recut(blocks: Iterable[Block], sizes: Iterable[int]) -> Iterator[Block]:
    """Yield the same rows in new blocks of the given sizes. The last holds what is left."""
    source = iter(blocks)
    rest = next(source, None)
    for size in sizes:
        if rest is None:
            return
        pieces, missing = [], size
        while rest is not None and length(rest) < missing:
            pieces.append(rest)
            missing -= length(rest)
            rest = next(source, None)
        if rest is not None:
            pieces.append(view(rest, 0, missing))
            rest = view(rest, missing)
        elif missing == size:
            return
        yield join(pieces)


def to_arrow(block: Block) -> pa.Table:
    """Store each row of an array as one binary value, which Parquet reads faster than a list."""
    columns = {}
    for name, array in block.items():
        kind = pa.binary(array.itemsize * math.prod(array.shape[1:]))
        content = pa.py_buffer(np.ascontiguousarray(array).reshape(-1))
        columns[name] = pa.Array.from_buffers(kind, len(array), [None, content])
    return pa.table(columns)


def from_arrow(table: pa.Table, layout: Layout) -> Block:
    """The inverse of `to_arrow`. The arrays may be read-only views of the table."""
    if not table.num_rows:
        return empty(layout)
    block = {}
    for name, (dtype, shape) in layout.items():
        values = whole(table[name])
        start = values.offset * values.type.byte_width
        flat = np.frombuffer(values.buffers()[1], dtype, len(values) * math.prod(shape), start)
        block[name] = flat.reshape(len(values), *shape)
    return block
