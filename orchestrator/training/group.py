"""The workers of a run, and the few ways in which they agree outside the gradient."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch.distributed as dist

from orchestrator.errors import OrchestratorError

T = TypeVar("T")


@dataclass(frozen=True)
class Group:
    """By default one worker alone. With more, every worker must make the same calls."""

    rank: int = 0
    size: int = 1

    @classmethod
    def current(cls) -> "Group":
        """torch.distributed's default group, if there is one."""
        if dist.is_available() and dist.is_initialized():
            return cls(dist.get_rank(), dist.get_world_size())
        return cls()

    def gather(self, value: T) -> list[T]:
        """Every worker's value, in the order of their ranks. Tensors must be on the CPU."""
        if self.size == 1:
            return [value]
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


ALONE = Group()
