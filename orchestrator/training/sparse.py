"""Sparse parameters and gradients, which few optimizers take and NCCL cannot reduce."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.optim import Optimizer


class _FromValues(nn.Module):
    """Builds a sparse tensor from its values. Where those lie is not trained."""

    indices: Tensor

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.size = like.shape
        self.layout = like.layout
        self.register_buffer("indices", like.to_sparse_coo().coalesce().indices())

    def forward(self, values: Tensor) -> Tensor:
        options = {"is_coalesced": True, "check_invariants": False}
        tensor = torch.sparse_coo_tensor(self.indices, values, self.size, **options)  # type: ignore[arg-type]
        return tensor if self.layout == tensor.layout else tensor.to_sparse(layout=self.layout)

    def right_inverse(self, tensor: Tensor) -> tuple[Tensor]:
        return (tensor.detach().to_sparse_coo().coalesce().values().clone(),)


def train_values_of_sparse_parameters(model: nn.Module) -> None:
    """The values become a dense parameter, which any optimizer, the EMA and DDP can take."""
    for layer in list(model.modules()):
        for name, tensor in list(layer.named_parameters(recurse=False)):
            if tensor.layout != torch.strided:
                from_values = _FromValues(tensor.detach())
                parametrize.register_parametrization(layer, name, from_values, unsafe=True)
                parts = layer.get_submodule(f"parametrizations.{name}")
                parts.register_load_state_dict_pre_hook(_make_room)


def _make_room(parts: Any, state: Mapping[str, Tensor], prefix: str, *_: Any) -> None:
    """A pattern that is drawn at random may have had another number of values."""
    for name, tensor in {"original0": parts.original0, "0.indices": parts[0].indices}.items():
        stored = state.get(prefix + name)
        if stored is not None and stored.shape != tensor.shape:
            tensor.data = tensor.new_empty(stored.shape)


def sparse_layers(model: nn.Module) -> list[Any]:
    return [layer for layer in model.modules() if getattr(layer, "sparse", None) is True]


def reduces_sparse(device: torch.device) -> bool:
    return device.type == "cpu"


def densify_gradients(optimizer: Optimizer) -> None:
    """Make gradients dense where the optimizer needs that. It trains as with `sparse=False`."""
    for part in getattr(optimizer, "parts", [optimizer]):
        for group in part.param_groups:
            if not _takes_sparse(part, group):
                for parameter in group["params"]:
                    if parameter.grad is not None and parameter.grad.is_sparse:
                        parameter.grad = parameter.grad.to_dense()


def _takes_sparse(optimizer: Optimizer, group: Mapping[str, Any]) -> bool:
    """An optimizer that is not torch's gets the gradients as they are."""
    if isinstance(optimizer, torch.optim.SGD | torch.optim.Adagrad):
        return not any(group.get(key) for key in ("weight_decay", "momentum", "fused"))
    is_torchs = type(optimizer).step.__module__.startswith("torch.optim")
    return not is_torchs or isinstance(optimizer, torch.optim.SparseAdam)
