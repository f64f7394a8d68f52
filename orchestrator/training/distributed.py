"""The workers of a run, and the few ways in which they agree outside the gradient."""

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from orchestrator.errors import OrchestratorError

T = TypeVar("T")
_SHORT_MESSAGE_BYTES = 2048


@dataclass(frozen=True)
class ProcessGroup:
    """By default one worker alone. With more, every worker must make the same calls."""

    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls) -> "ProcessGroup":
        """Return torch.distributed's default group, or one of this process alone."""
        if dist.is_available() and dist.is_initialized():
            return cls(dist.get_rank(), dist.get_world_size())
        return cls()

    def gather(self, value: T) -> list[T]:
        """Return every worker's value, in the order of their ranks. Tensors must be on the CPU."""
        if self.size == 1:
            return [value]
        # One collective carries a short value. all_gather_object needs two: sizes, then contents.
        content = pickle.dumps(value)
        fits = len(content) <= _SHORT_MESSAGE_BYTES
        padded = bytearray((content if fits else b"").ljust(_SHORT_MESSAGE_BYTES, b"\0"))
        device = "cpu" if "cpu" in dist.get_backend_config() else "cuda"
        mine = torch.frombuffer(padded, dtype=torch.uint8).to(device)
        rows = mine.new_empty(self.size, _SHORT_MESSAGE_BYTES)
        dist.all_gather(list(rows), mine)
        received = [row.tobytes() for row in rows.cpu().numpy()]
        if all(each[0] for each in received):  # No pickle starts with a zero.
            return [pickle.loads(each) for each in received]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def lead(self, action: Callable[[], T]) -> T:
        """Act on rank 0 alone. All get its result, or raise its error if that is one of ours."""
        if self.size == 1:
            return action()
        message: list[Any] = [None]
        if self.rank == 0:
            try:
                message[0] = action()
            except OrchestratorError as error:
                message[0] = error
        dist.broadcast_object_list(message, src=0)
        if isinstance(message[0], OrchestratorError):
            raise message[0]
        return cast(T, message[0])


SINGLE_PROCESS = ProcessGroup()
