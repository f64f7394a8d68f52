"""Averaging gradients over workers that each have the whole model, with one all-reduce."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from orchestrator.checkpoint.weights import persistent_buffers
from orchestrator.task import Number
from orchestrator.training import sparse
from orchestrator.training.devices import device_of

Loss = Callable[[], Tensor | None]
"""Runs a forward pass. None is for a pass that has nothing to backpropagate."""

_ONE_BUCKET_MB = 2**20


def total_norm(gradients: list[Tensor]) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
    return norm


class Reducer(ABC):
    """Averages the gradients of all workers. FSDP has one too."""

    in_step = False
    """Every worker must make every forward and backward pass."""

    def passes(self, micro_batches: list[Any]) -> list[Any]:
        """Return this worker's micro-batches, and then any that it runs only to stay in step."""
        return micro_batches

    @abstractmethod
    def add(self, loss: Loss) -> None:
        """Make a pass that is not the last of its update."""

    @abstractmethod
    def add_and_average(self, loss: Loss, message: Callable[[], Sequence[Number]]) -> Tensor:
        """Make the last pass. Leave the workers' mean gradient, and return their mean message."""

    def norm(self, gradients: list[Tensor]) -> Tensor:
        """Return the norm of the whole gradient, given this worker's part of it."""
        return total_norm(gradients)


class _Tallied(nn.Module):
    def __init__(self, model: nn.Module, size: int) -> None:
        super().__init__()
        self.tally = nn.Parameter(torch.zeros(size, device=device_of(model)))
        self.model = model

    def forward(self, loss: Loss) -> Tensor | None:
        return loss()


class DDPModel(Reducer):
    """A model under DDP, on one worker.

    DDP wraps the model with one more parameter, `tally`. What a worker backpropagates into that
    is averaged along with the gradients: a message of the caller's, and which parameters the
    worker used. That stands in for `find_unused_parameters`, which costs a second all-reduce.
    """

    def __init__(self, model: nn.Module, message_size: int) -> None:
        self._parameters = [p for p in model.parameters() if p.requires_grad]
        self._message_size = message_size
        self._sparse = {layer.weight for layer in sparse.sparse_layers(model)}
        self._reduced_dense: set[Tensor] = set()
        if not sparse.reduces_sparse(device_of(model)):
            self._reduced_dense = self._sparse
            self._sparse = set()
            for layer in sparse.sparse_layers(model):
                layer.sparse = False
        tallied = _Tallied(model, message_size + len(self._parameters))
        self._tally = tallied.tally
        # A buffer that is not saved is a cache or a worker's own state, and is not to be shared.
        private = {name for name, _ in tallied.named_buffers()} - set(shared_buffers(tallied))
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(tallied, private)
        # Collectives of the model's own could cross with those of early buckets, so it gets one.
        coupled = getattr(model, "couples_rows", False)
        self.wrapped = DistributedDataParallel(
            tallied, bucket_cap_mb=_ONE_BUCKET_MB if coupled else None
        )
        self._edges = [get_gradient_edge(p) for p in self._parameters]
        self._reached: set[int] = set()
        for index, edge in enumerate(self._edges):
            edge.node.register_hook(partial(_mark_reached, self._reached, index))
        self._settle_buckets()

    def add(self, loss: Loss) -> None:
        with self.wrapped.no_sync():
            value = self.wrapped(loss)
            if value is not None:
                value.backward()

    def add_and_average(self, loss: Loss, message: Callable[[], Sequence[Number]]) -> Tensor:
        self._reached.clear()
        value = self.wrapped(loss)
        if value is not None:
            value.backward()
        used = [p.grad is not None for p in self._parameters]
        # DDP finishes once it has seen every parameter, so those left out get zeros.
        absent = [index for index in range(len(used)) if index not in self._reached]
        roots: list[Any] = [self._tally, *(self._edges[index] for index in absent)]
        torch.autograd.backward(roots, [self._pack(message(), used), *map(self._zeros, absent)])
        averages = self._tally.grad
        self._tally.grad = None
        assert averages is not None
        if not all(used):
            users = averages[self._message_size :].tolist()
            for parameter, share in zip(self._parameters, users, strict=True):
                if not share:  # As on one worker, the optimizer then passes over it.
                    parameter.grad = None
        for weight in self._reduced_dense:
            if weight.grad is not None:
                weight.grad = weight.grad.to_sparse(1)
        return averages[: self._message_size]

    def _settle_buckets(self) -> None:
        """DDP regroups its buckets after its first pass, which changes the order of its sums.

        With that pass made here, a resumed run adds in the same order as an unbroken one.
        """
        self.wrapped(lambda: None)
        for index in reversed(range(len(self._parameters))):
            torch.autograd.backward([self._edges[index]], [self._zeros(index)])
        self._tally.backward(torch.zeros_like(self._tally))
        self.wrapped.zero_grad()

    def _zeros(self, index: int) -> Tensor:
        parameter = self._parameters[index]
        zeros = torch.zeros_like(parameter)
        return zeros.to_sparse(1) if parameter in self._sparse else zeros

    def _pack(self, message: Sequence[Number], used: list[bool]) -> Tensor:
        if self._tally.is_cpu:
            return torch.tensor([*message, *used], dtype=self._tally.dtype)
        # Filled on the device: a copy from the host's memory would wait for it.
        packed = torch.ones_like(self._tally)
        for index, value in enumerate([*message, *used]):
            if value is not True:
                packed[index].fill_(value)
        return packed


class FlatAverage(Reducer):
    """One all-reduce after the backward pass, of the gradients and the message in one tensor.

    A compiled backward pass gives all gradients at once, so DDP's buckets would overlap with
    nothing, and their bookkeeping costs more than a small model's update.
    """

    def __init__(self, model: nn.Module) -> None:
        self._parameters = [p for p in model.parameters() if p.requires_grad]
        self._sizes = [parameter.numel() for parameter in self._parameters]

    @staticmethod
    def suits(model: nn.Module) -> bool:
        """Whether DDP would do nothing for it but average dense fp32 gradients."""
        if shared_buffers(model) or sparse.sparse_layers(model):
            return False
        return all(p.dtype == torch.float32 and p.is_contiguous() for p in model.parameters())

    def add(self, loss: Loss) -> None:
        value = loss()
        if value is not None:
            value.backward()

    def add_and_average(self, loss: Loss, message: Callable[[], Sequence[Number]]) -> Tensor:
        self.add(loss)
        parameters = self._parameters
        used = [p.grad is not None for p in parameters]
        pieces = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
        pieces.append(torch.tensor([*message(), *used], dtype=torch.float32))
        flat = torch.cat([piece.reshape(-1) for piece in pieces])
        dist.all_reduce(flat)
        flat /= dist.get_world_size()
        *gradients, averages = flat.split_with_sizes([*self._sizes, len(pieces[-1])])
        users = averages.tolist()[-len(used) :]
        for parameter, gradient, share in zip(parameters, gradients, users, strict=True):
            parameter.grad = gradient.view_as(parameter) if share else None
        return averages[: -len(used)]


def shared_buffers(model: nn.Module) -> list[str]:
    """Name the buffers that workers take from rank 0. A sparse one cannot be broadcast."""
    return [n for n in persistent_buffers(model) if model.get_buffer(n).layout == torch.strided]


def _mark_reached(reached: set[int], index: int, *gradients: Any) -> None:
    reached.add(index)
