"""Optimizers that suit only some parameters, with another for the rest."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from orchestrator.training.sparse import sparse_layers


class CombinedOptimizer(Optimizer):
    """Several optimizers as one. They work on its groups and its state."""

    def __init__(self, parts: Sequence[Optimizer], lr: float) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {"lr": lr})
        self.parts = parts
        self._share()

    def step(self, closure: Any = None) -> Any:
        for part in self.parts:
            part.step()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._share()

    def _share(self) -> None:
        groups = iter(self.param_groups)
        for part in self.parts:
            part.state, part.param_groups = self.state, [next(groups) for _ in part.param_groups]


def with_fallback(
    factory: Callable[..., Any],
    groups: list[dict[str, Any]],
    arguments: Mapping[str, Any],
    model: nn.Module,
    notice: Callable[[str], None],
) -> Any:
    """Muon takes real matrices alone, and SparseAdam sparse embeddings."""
    kind = factory
    if not isinstance(kind, type):
        try:
            return factory([dict(group) for group in groups], **arguments)
        except ValueError as error:
            if "Muon only supports" not in str(error):
                raise
            kind = torch.optim.Muon
    parameters = [p for group in groups for p in group["params"]]
    fallback: Callable[..., Optimizer]
    if issubclass(kind, torch.optim.Muon):
        suited = {p for p in parameters if p.ndim == 2 and not p.is_complex()}
        fallback, shared = torch.optim.AdamW, ("lr", "weight_decay")
    elif issubclass(kind, torch.optim.SparseAdam) and (layers := sparse_layers(model)):
        suited = {layer.weight for layer in layers}.intersection(parameters)
        fallback, shared = torch.optim.Adam, ("lr", "betas", "eps", "maximize")  # type: ignore[assignment]
    else:
        suited = set(parameters)
    if len(suited) == len(parameters):
        return factory(groups, **arguments)

    def some(wanted: bool) -> list[dict[str, Any]]:
        cut = ({**g, "params": [p for p in g["params"] if (p in suited) == wanted]} for g in groups)
        return [group for group in cut if group["params"]]

    notice(
        f"{kind.__name__} trains {len(suited)} of the model's {len(parameters)} tensors. It cannot "
        f"take the others, which {fallback.__name__} trains at the same rate."
    )
    parts = [factory(some(True), **arguments)] if suited else []
    parts.append(fallback(some(False), **{k: v for k, v in arguments.items() if k in shared}))
    return CombinedOptimizer(parts, arguments["lr"])
