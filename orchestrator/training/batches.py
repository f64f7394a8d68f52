"""Moving batches to the device and cutting them into micro-batches."""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from orchestrator.config.train import TrainConfig
from orchestrator.datainfo import LABEL_MASK, DataInfo
from orchestrator.task import Batch
from orchestrator.training.contract import Rows, share
from orchestrator.training.distributed import ProcessGroup


def rows_of(batch: Any) -> int:
    """Return the length of a tensor, or of the first one in a mapping or tuple."""
    while not hasattr(batch, "shape"):
        batch = batch[0] if isinstance(batch, tuple | list) else next(iter(batch.values()))
    return int(batch.shape[0])


def row_weights(batch: Batch, info: DataInfo) -> Tensor | None:
    """Return the weights of `data.weight`. A user's dataset may have an input of that name."""
    return batch["weights"] if "weights" in batch and "weights" not in info.named_inputs else None


def label_mask(batch: Batch, info: DataInfo) -> Tensor | None:
    """Return which of a series' labels were measured, if some of the split's were not."""
    return batch[LABEL_MASK] if info.masks_gaps and LABEL_MASK in batch else None


class WatchedBatch(dict[str, Tensor]):
    """A batch that notes the names it is asked for."""

    def __init__(self, batch: Mapping[str, Tensor], asked: set[str]) -> None:
        super().__init__(batch)
        self._asked = asked

    def __getitem__(self, name: str) -> Tensor:
        self._asked.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._asked.add(name)
        return super().get(name, default)


class MicroBatcher:
    """Cuts a worker's part of a batch where it would cut a full one, however short it is."""

    def __init__(self, batch_size: int, parts: int, group: ProcessGroup) -> None:
        mine = share(batch_size, group.rank, group.size)
        self._first = mine.start
        self._parts = [share(len(mine), index, parts) for index in range(parts)]

    def __call__(self, batch: Batch) -> list[tuple[Batch, int]]:
        """Return the micro-batches that have rows, with their offsets, or else one empty one."""
        if len(self._parts) == 1:
            return [(batch, self._first)]
        rows = rows_of(batch)
        micro_batches: list[tuple[Batch, int]] = []
        for part in self._parts:
            if part and part.start < rows:
                micro_batch = {k: v[part.start : part.stop] for k, v in batch.items()}
                micro_batches.append((micro_batch, self._first + part.start))
        return micro_batches or [(batch, self._first)]


def placed(rows: Rows, train: TrainConfig, device: torch.device, together: bool) -> Rows:
    """Prepare a split for a device, if it has such a method. For CUDA graphs it may stay there.

    `together` promises that all workers take the same batches in step, so that they can share the
    reading.
    """
    home = device if train.compile == "cuda_graphs" else torch.device("cpu")
    return rows.placed(home, together) if hasattr(rows, "placed") else rows


def on_device(batches: Iterable[Batch], device: torch.device) -> Iterator[Batch]:
    if device.type == "cpu":
        return iter(batches)
    if device.type == "cuda":
        return _prefetched(batches, device)
    return ({name: value.to(device) for name, value in batch.items()} for batch in batches)


@cache
def _copying_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the process's one copying stream, since each keeps the memory that it has used."""
    return torch.cuda.Stream(device)


def _prefetched(batches: Iterable[Batch], device: torch.device) -> Iterator[Batch]:
    """Copies each batch from pinned memory on a side stream, while the one before is in use."""
    copying = _copying_stream(device)
    ready: dict[str, Tensor] | None = None
    for batch in batches:
        if ready is None and all(value.is_cuda for value in batch.values()):
            yield batch
            continue
        with torch.cuda.stream(copying):
            coming = {k: _pinned(v).to(device, non_blocking=True) for k, v in batch.items()}
        if ready is not None:
            yield ready
        computing = torch.cuda.current_stream(device)
        computing.wait_stream(copying)
        for tensor in coming.values():
            tensor.record_stream(computing)  # Or the side stream could reuse its memory too soon.
        ready = coming
    if ready is not None:
        yield ready


def _pinned(tensor: Tensor) -> Tensor:
    """A view that repeats its elements, as `expand` makes one, cannot be pinned."""
    if not tensor.is_cpu or tensor.layout != torch.strided:
        return tensor
    if 0 in tensor.stride():
        tensor = tensor.contiguous()
    return tensor.pin_memory()
