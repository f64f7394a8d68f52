"""`scaling.strategy: fsdp`: each worker keeps some rows of every weight and of its state."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from orchestrator.checkpoint.checkpoints import Checkpoint
from orchestrator.checkpoint.shards import Shard, rows_of_rank
from orchestrator.checkpoint.weights import weights_of
from orchestrator.errors import InputError, some
from orchestrator.task import Batch, Number, Task
from orchestrator.training.batches import rows_of
from orchestrator.training.build import own_module
from orchestrator.training.ddp import Loss, Reducer, total_norm
from orchestrator.training.devices import give_back_large_blocks
from orchestrator.training.distributed import ProcessGroup
from orchestrator.training.evaluation import CompiledStep, evaluate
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
    for obstacle, applies in obstacles.items():
        if applies:
            raise InputError(
                f"scaling.strategy: fsdp cannot train {type(own_module(task)).__name__}, which "
                f"{obstacle}. Use ddp."
            )


class FSDPStrategy(Strategy):
    sharded = True

    def __init__(self, task: Task, group: ProcessGroup, device: torch.device) -> None:
        self._task = task
        self._group = group
        self._names = list(weights_of(own_module(task)))  # Ties cannot be seen once it is cut up.
        give_back_large_blocks()  # or gathered layers would triple a CPU worker's size
        self._model = FSDPModel(task, group, device)
        self.reducer = self._model

    def trained(self, parameter: Tensor) -> Tensor:
        return self._model.shards[parameter]

    def evaluate(
        self, task: Task, batches: Iterable[Batch], compiled: CompiledStep | None = None
    ) -> dict[str, float]:
        def in_step() -> Iterator[Batch]:
            for batch in batches:
                passes = self._model.passes([batch] if rows_of(batch) else [])
                if passes and not rows_of(batch):
                    task.step(passes[0])
                yield batch
                self._model.agree("the end of a pass")

        with torch.no_grad():
            return self._model.inside(lambda: evaluate(task, in_step(), group=self._group))

    def local_weights(self, task: Task) -> dict[str, Tensor]:
        return {name: local(tensor) for name, tensor in self._weights().items()}

    def with_full_weights(
        self, task: Task, without: Iterable[str], use: Callable[[Any], T]
    ) -> T | None:
        weights = {name: self._gathered(value) for name, value in self._weights(without).items()}
        return use(weights) if self._group.rank == 0 else None

    def state(self, optimizer: Optimizer, without: Iterable[str]) -> dict[str, Any]:
        weights = {
            name: Shard(local(tensor), len(tensor)) if isinstance(tensor, DTensor) else tensor
            for name, tensor in self._weights(without).items()
        }
        rows = {shard: len(p) for p, shard in self._model.shards.items() if p.ndim}
        shards = [shard for group in optimizer.param_groups for shard in group["params"]]
        stored = optimizer.state_dict()
        sharded_state = {}
        for index, state in stored["state"].items():
            sharded_state[index] = {
                key: Shard(value, rows[shards[index]]) if _has_rows(value) else value
                for key, value in state.items()
            }
        stored["state"] = sharded_state
        return {"model": weights, "optimizer": stored}

    def read(self, checkpoint: Checkpoint) -> dict[str, Any]:
        state = checkpoint.state(self._group.rank, self._group.size)
        for parameter_state in state["optimizer"]["state"].values():
            for key, value in parameter_state.items():
                if isinstance(value, Shard) or _has_rows(value):
                    parameter_state[key] = self._local_rows(value).clone()
        return state

    @torch.no_grad()
    def load(self, weights: Mapping[str, Any]) -> None:
        targets = self._weights()
        stored = {
            name: self._local_rows(value) if isinstance(targets.get(name), DTensor) else value
            for name, value in weights.items()
        }
        shapes = {(name, local(value).shape) for name, value in targets.items()}
        misfits = shapes ^ {(name, value.shape) for name, value in stored.items()}
        if misfits:
            names = sorted({name for name, _ in misfits})
            raise InputError(f"The weights in the checkpoint do not fit the model: {some(names)}.")
        for name, target in targets.items():
            local(target).copy_(stored[name])

    def _weights(self, without: Iterable[str] = ()) -> dict[str, Tensor]:
        state, left_out = own_module(self._task).state_dict(), set(without)
        return {name: state[name] for name in self._names if name not in left_out}

    def _local_rows(self, value: Shard | Tensor) -> Tensor:
        if isinstance(value, Shard):
            return value.part
        rows = rows_of_rank(len(value), self._group.rank, self._group.size)
        return value[rows.start : rows.stop]

    def _gathered(self, tensor: Tensor) -> Tensor | None:
        """Gather one whole tensor. Only rank 0 keeps it, on the CPU."""
        if isinstance(tensor, DTensor):
            part, size = local(tensor), self._group.size
            rows_each = (len(tensor) + size - 1) // size
            parts = part.new_zeros(size, rows_each, *part.shape[1:])
            parts[self._group.rank, : len(part)] = part
            dist.all_gather(list(parts), parts[self._group.rank].clone())
            tensor = parts.flatten(0, 1)[: len(tensor)]
        return tensor.cpu() if self._group.rank == 0 else None


def _has_rows(value: Any) -> bool:
    """The optimizers that FSDP takes keep only counts, and tensors of their parameter's shape."""
    return isinstance(value, Tensor) and value.ndim > 0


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
        self._group = group
        self._device = device
        self._root: Any = _Root(task)
        for parameter in task.parameters():
            parameter.data = parameter.data.contiguous() if parameter.ndim else parameter.to(device)
        assert dist.group.WORLD is not None
        options: dict[str, Any] = {"mesh": DeviceMesh.from_group(dist.group.WORLD, device.type)}
        options["ignored_params"] = {p for p in task.parameters() if not p.ndim}
        names = {layer: name for name, layer in task.named_modules()}
        for layer in _units(task):
            fully_shard(layer, **options)
            layer.register_forward_pre_hook(self._agreement_hook(names[layer]), prepend=True)
        fully_shard(self._root, **options)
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
        """Make a pass and reduce its gradient at once, or each worker would hold all of it."""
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
        # Every worker has the gradients of no dimension, so only rank 0 counts those.
        once = [g for g in gradients if g.numel() and (g.ndim or self._group.rank == 0)]
        square = total_norm(once).double() ** 2 if once else gradients[0].new_zeros(()).double()
        dist.all_reduce(square)
        return square.sqrt().float()

    def agree(self, place: str) -> None:
        """Collectives of different layers would mix without an error, if their sizes are equal."""
        places = dict.fromkeys(self._group.gather(place))
        if len(places) > 1:
            raise InputError(
                "scaling.strategy: fsdp needs every worker to use the same layers, but they came "
                f"to {' and to '.join(places)}. Use ddp."
            )

    def _agreement_hook(self, name: str) -> Callable[..., None]:
        return lambda *_: self.agree(name.removeprefix("module."))


def _units(task: Task) -> list[nn.Module]:
    """Return the layers to shard one by one: those whose weights are theirs alone."""
    layers = [layer for layer in _stacked(task) if any(p.ndim for p in layer.parameters())]
    uses = Counter(p for _, p in task.named_parameters(remove_duplicate=False))

    def shares_no_weights(layer: nn.Module) -> bool:
        own = Counter(p for _, p in layer.named_parameters(remove_duplicate=False))
        return all(uses[parameter] == count for parameter, count in own.items())

    return list(filter(shares_no_weights, layers))


def _stacked(module: nn.Module) -> Iterator[nn.Module]:
    is_stack = isinstance(module, nn.Sequential | nn.ModuleList)
    for child in module.children():
        runs = type(child).forward is not nn.Module.forward
        if is_stack and runs:
            yield child
        else:
            yield from _stacked(child)
