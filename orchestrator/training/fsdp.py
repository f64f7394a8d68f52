"""`scaling.strategy: fsdp`: each worker keeps some rows of every weight and of its state."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from orchestrator.checkpoint.checkpoints import Checkpoint
from orchestrator.checkpoint.shards import Shard, rows_of_rank
from orchestrator.checkpoint.weights import weights_of
from orchestrator.errors import InputError, some
from orchestrator.task import Batch, Task
from orchestrator.training.batches import rows_of
from orchestrator.training.build import own_module
from orchestrator.training.devices import give_back_large_blocks
from orchestrator.training.distributed import ProcessGroup
from orchestrator.training.evaluation import CompiledStep, evaluate
from orchestrator.training.fsdp_model import FSDPModel, local
from orchestrator.training.sparse import sparse_layers
from orchestrator.training.strategy import Strategy

T = TypeVar("T")

_HOOKS = ("after_update", "training_state", "artifacts")


def refuse_unsuited(task: Task) -> None:
    kind = type(task)
    obstacles = {f"has {h}()": getattr(kind, h) is not getattr(Task, h) for h in _HOOKS}
    obstacles["compares rows across workers"] = task.couples_rows
    obstacles["has sparse gradients"] = bool(sparse_layers(task))
    obstacles["has complex weights"] = any(p.is_complex() for p in task.parameters())
    for obstacle in filter(obstacles.get, obstacles):
        raise InputError(
            f"scaling.strategy: fsdp cannot train {type(own_module(task)).__name__}, which "
            f"{obstacle}. Use ddp."
        )


class FSDPStrategy(Strategy):
    sharded = True

    def __init__(self, task: Task, group: ProcessGroup, device: torch.device) -> None:
        self._task, self._group = task, group
        self._names = list(weights_of(own_module(task)))  # Ties cannot be seen once it is cut up.
        give_back_large_blocks()  # or gathered layers would triple a CPU worker's size
        self.reducer = self._model = FSDPModel(task, group, device)

    def trained(self, parameter: Tensor) -> Tensor:
        return self._model.shards[parameter]

    def evaluate(
        self, task: Task, batches: Iterable[Batch], compiled: CompiledStep | None = None
    ) -> dict[str, float]:
        def in_step() -> Iterator[Batch]:
            for batch in batches:
                passes = self._model.passes([batch] * bool(rows_of(batch)))
                if passes and not rows_of(batch):
                    task.step(passes[0])
                yield batch
                self._model.agree("the end of a pass")

        with torch.no_grad():
            return self._model.inside(lambda: evaluate(task, in_step(), group=self._group))

    def held(self, task: Task) -> dict[str, Tensor]:
        return {name: local(tensor) for name, tensor in self._weights().items()}

    def whole(self, task: Task, without: Iterable[str], use: Callable[[Any], T]) -> T | None:
        weights = {name: self._gathered(value) for name, value in self._weights(without).items()}
        return None if self._group.rank else use(weights)

    def state(self, optimizer: Optimizer, without: Iterable[str]) -> dict[str, Any]:
        weights = {
            name: Shard(local(tensor), len(tensor)) if isinstance(tensor, DTensor) else tensor
            for name, tensor in self._weights(without).items()
        }
        rows = {shard: len(p) for p, shard in self._model.shards.items() if p.ndim}
        shards = [shard for group in optimizer.param_groups for shard in group["params"]]
        stored = optimizer.state_dict()
        stored["state"] = {
            index: {k: Shard(v, rows[shards[index]]) if _has_rows(v) else v for k, v in own.items()}
            for index, own in stored["state"].items()
        }
        return {"model": weights, "optimizer": stored}

    def read(self, checkpoint: Checkpoint) -> dict[str, Any]:
        state = checkpoint.state(self._group.rank, self._group.size)
        for own in state["optimizer"]["state"].values():
            cut = [
                key for key, value in own.items() if isinstance(value, Shard) or _has_rows(value)
            ]
            own.update({key: self._own_rows(own[key]).clone() for key in cut})
        return state

    @torch.no_grad()
    def load(self, weights: Mapping[str, Any]) -> None:
        targets = self._weights()
        stored = {
            name: self._own_rows(value) if isinstance(targets.get(name), DTensor) else value
            for name, value in weights.items()
        }
        shapes = {(name, local(value).shape) for name, value in targets.items()}
        if misfits := shapes ^ {(name, value.shape) for name, value in stored.items()}:
            names = sorted({name for name, _ in misfits})
            raise InputError(f"The weights in the checkpoint do not fit the model: {some(names)}.")
        for name, target in targets.items():
            local(target).copy_(stored[name])

    def _weights(self, without: Iterable[str] = ()) -> dict[str, Tensor]:
        state, left_out = own_module(self._task).state_dict(), set(without)
        return {name: state[name] for name in self._names if name not in left_out}

    def _own_rows(self, value: Shard | Tensor) -> Tensor:
        if isinstance(value, Shard):
            return value.part
        rows = rows_of_rank(len(value), self._group.rank, self._group.size)
        return value[rows.start : rows.stop]

    def _gathered(self, tensor: Tensor) -> Tensor | None:
        """One at a time, and only rank 0 keeps it, off its device."""
        if isinstance(tensor, DTensor):
            part, size = local(tensor), self._group.size
            parts = part.new_zeros(size, -(-len(tensor) // size), *part.shape[1:])
            parts[self._group.rank, : len(part)] = part
            dist.all_gather(list(parts), parts[self._group.rank].clone())
            tensor = parts.flatten(0, 1)[: len(tensor)]
        return None if self._group.rank else tensor.cpu()


def _has_rows(value: Any) -> bool:
    """The optimizers that FSDP takes keep only counts, and tensors of their parameter's shape."""
    return isinstance(value, Tensor) and value.ndim > 0
