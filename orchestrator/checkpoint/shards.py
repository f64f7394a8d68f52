"""Tensors that are cut along their first axis, with a file for each worker's rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from orchestrator.checkpoint.weights import from_bytes
from orchestrator.storage import Folder


@dataclass(frozen=True)
class Shard:
    """One worker's part of a tensor."""

    part: Tensor
    rows: int
    """The number of rows of the whole tensor."""


def rows_of_rank(rows: int, rank: int, workers: int) -> range:
    """Return a worker's rows, as `torch.chunk` and FSDP cut. The last workers may get none."""
    each = (rows + workers - 1) // workers
    return range(min(rank * each, rows), min((rank + 1) * each, rows))


def shard_file(rank: int, workers: int) -> str:
    return f"state-{rank + 1:05d}-of-{workers:05d}.safetensors"


def read_rows(
    folder: Folder, files: Sequence[str], rows: Mapping[str, int], rank: int, workers: int
) -> dict[str, Tensor]:
    """Read one worker's part of each tensor, one file at a time, however many wrote them."""
    pieces: dict[str, list[Tensor]] = {name: [] for name in rows}
    for writer, file in enumerate(files):
        wanted = {}
        for name, count in rows.items():
            has = rows_of_rank(count, writer, len(files))
            needs = rows_of_rank(count, rank, workers)
            start, stop = max(has.start, needs.start), min(has.stop, needs.stop)
            if start < stop:
                wanted[name] = slice(start - has.start, stop - has.start)
            elif not needs and writer == len(files) - 1:
                wanted[name] = slice(0)  # for its shape and type
        stored = from_bytes(folder.read(file), file) if wanted else {}
        for name, span in wanted.items():
            pieces[name].append(stored.pop(name)[span].clone())
    return {name: torch.cat(pieces.pop(name)) for name in rows}
