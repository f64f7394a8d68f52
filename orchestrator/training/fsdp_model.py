"""A task under torch's FSDP2, on one worker."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from orchestrator.errors import InputError
from orchestrator.task import Number, Task
from orchestrator.training.ddp import Loss, Reducer, total_norm
from orchestrator.training.distributed import ProcessGroup

T = TypeVar("T")


def local(tensor: Tensor) -> Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


class _Root(nn.Module):
    def __init__(self, task: Task) -> None:
        super().__init__()
        self.task = task

    def forward(self, work: Callable[[], T]) -> T:
        return work()


class FSDPModel(Reducer):
    """Each layer of the model's outermost stacks is whole only while it runs.

    The optimizer gets plain tensors that share the memory of this worker's rows, in `shards`.
    A parameter of no dimension cannot be cut, so every worker has it.
    """

    in_step = True

    def __init__(self, task: Task, group: ProcessGroup, device: torch.device) -> None:
        self._group, self._device = group, device
        self._root: Any = _Root(task)
        for parameter in task.parameters():
            parameter.data = parameter.data.contiguous() if parameter.ndim else parameter.to(device)
        assert dist.group.WORLD is not None
        how: dict[str, Any] = {"mesh": DeviceMesh.from_group(dist.group.WORLD, device.type)}
        how["ignored_params"] = {p for p in task.parameters() if not p.ndim}
        names = {layer: name for name, layer in task.named_modules()}
        for layer in _units(task):
            fully_shard(layer, **how)
            layer.register_forward_pre_hook(self._announcing(names[layer]), prepend=True)
        fully_shard(self._root, **how)
        with torch.no_grad():
            self.inside(lambda: None)  # FSDP settles its memory in the first pass.
        trained = [parameter for parameter in task.parameters() if parameter.requires_grad]
        self.shards: dict[Tensor, Tensor] = {p: nn.Parameter(local(p)) for p in trained}

    def inside(self, work: Callable[[], T]) -> T:
        """Do something that runs the model, without a backward pass."""
        result: T = self._root(work)
        self._root.reshard()
        return result

    def passes(self, micro_batches: list[Any]) -> list[Any]:
        counts = self._group.gather(len(micro_batches))
        if min(counts) == max(counts):
            return micro_batches
        first = {k: v.cpu() for k, v in micro_batches[0].items()} if micro_batches else None
        spare = next(filter(None, self._group.gather(first)))
        spare = {name: value.to(self._device) for name, value in spare.items()}
        return micro_batches + [spare] * (max(counts) - len(micro_batches))

    def add(self, loss: Loss) -> None:
        """Reduced at once, or each worker would hold the whole gradient."""
        value = self._root(loss)
        self.agree("the end of a pass")
        value.backward()
        cut = [p.grad is not None for p in self.shards if p.ndim]
        self.agree(f"the gradients of {sum(cut)} weights (no. {hash(tuple(cut)) % 10**9})")
        for parameter, shard in self.shards.items():
            if parameter.grad is not None:
                new, parameter.grad = local(parameter.grad), None
                shard.grad = new if shard.grad is None else shard.grad.add_(new)

    def add_and_average(self, loss: Loss, message: Callable[[], Sequence[Number]]) -> Tensor:
        self.add(loss)
        whole = [shard for shard in self.shards.values() if not shard.ndim]
        used = [float(shard.grad is not None) for shard in whole]
        values = [*(0.0 if s.grad is None else s.grad for s in whole), *used, *message()]
        mean = torch.stack([torch.as_tensor(v, device=self._device).float() for v in values])
        dist.all_reduce(mean.div_(self._group.size))
        for shard, gradient, users in zip(whole, mean, mean[len(whole) :], strict=False):
            shard.grad = gradient.to(shard.dtype, copy=True) if users else None
        return mean[2 * len(whole) :]

    def norm(self, gradients: list[Tensor]) -> Tensor:
        once = [g for g in gradients if g.numel() and (g.ndim or not self._group.rank)]
        square = total_norm(once).double() ** 2 if once else gradients[0].new_zeros(()).double()
        dist.all_reduce(square)
        return square.sqrt().float()

    def agree(self, place: str) -> None:
        """Collectives of different layers would mix without an error, if their sizes are equal."""
        if len(places := dict.fromkeys(self._group.gather(place))) > 1:
            raise InputError(
                "scaling.strategy: fsdp needs every worker to use the same layers, but they came "
                f"to {' and to '.join(places)}. Use ddp."
            )

    def _announcing(self, name: str) -> Callable[..., None]:
        return lambda *_: self.agree(name.removeprefix("module."))


def _units(task: Task) -> list[nn.Module]:
    """Layers with weights that are theirs alone."""
    layers = [layer for layer in _stacked(task) if any(p.ndim for p in layer.parameters())]
    uses = Counter(p for _, p in task.named_parameters(remove_duplicate=False))

    def is_apart(layer: nn.Module) -> bool:
        own = Counter(p for _, p in layer.named_parameters(remove_duplicate=False))
        return all(uses[parameter] == count for parameter, count in own.items())

    return list(filter(is_apart, layers))


def _stacked(module: nn.Module) -> Iterator[nn.Module]:
    is_stack = isinstance(module, nn.Sequential | nn.ModuleList)
    for child in module.children():
        runs = type(child).forward is not nn.Module.forward
        yield from [child] if is_stack and runs else _stacked(child)
