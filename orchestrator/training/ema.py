"""An exponential moving average of a model's weights."""

import copy
from typing import Any

import torch
from torch import nn

from orchestrator.checkpoint.weights import persistent_buffers
from orchestrator.errors import InputError
from orchestrator.task import Number
from orchestrator.training.devices import device_of
from orchestrator.training.scalars import Flag, at_most, variable


class ModelEMA:
    """Trained parameters are averaged. The others, and buffers such as masks, are copied.

    The decay after n updates is at most (1 + n) / (10 + n). Without that warm-up a decay of
    0.999 would still score the random start at the first validations.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        copies = {id(tensor): tensor.detach().clone() for tensor in _computed_tensors(model)}
        try:
            self.model = copy.deepcopy(model, copies).requires_grad_(False).eval()
        except (RuntimeError, TypeError) as error:
            raise InputError(f"ema_decay: the model cannot be copied. {error}") from None
        self.updates = variable(0, device_of(model))
        self._decay = decay
        self._source = model
        self._buffers = persistent_buffers(model)
        pairs = list(zip(self.model.parameters(), model.parameters(), strict=True))
        self._untrained = [(average, live) for average, live in pairs if not live.requires_grad]
        trained = [(average, live) for average, live in pairs if live.requires_grad]
        self._averages: list[torch.Tensor] = [average for average, _ in trained]
        self._live: list[torch.Tensor] = [live for _, live in trained]

    def update(self, skipped: Flag = False) -> None:
        if skipped is True:
            return
        taken = ~skipped if isinstance(skipped, torch.Tensor) else True
        self.move(self.next_weight(), taken)
        self.updates += taken

    def next_weight(self) -> Any:
        """Return the share of the way to the live weights that the next update goes."""
        return 1 - at_most((1 + self.updates) / (10 + self.updates), self._decay)

    @torch.no_grad()
    def move(self, weight: Number, taken: Flag = True) -> None:
        if isinstance(weight, torch.Tensor):  # A fused lerp takes no tensor for its weight.
            moves = torch._foreach_sub(self._live, self._averages)
            torch._foreach_mul_(moves, weight * taken)
            torch._foreach_add_(self._averages, moves)
        else:
            torch._foreach_lerp_(self._averages, self._live, weight)
        for average, live in self._untrained:  # The model may update them itself.
            average.copy_(live)
        for name in self._buffers:  # Looked up each time, as a model may replace a buffer.
            copied, buffer = self.model.get_buffer(name), self._source.get_buffer(name)
            if isinstance(taken, torch.Tensor) and not buffer.is_sparse:
                buffer = buffer.where(taken, copied)
            copied.copy_(buffer)


def _computed_tensors(model: nn.Module) -> list[torch.Tensor]:
    """Weight norm and spectral norm keep a computed weight, which `deepcopy` refuses."""
    computed = []
    for layer in model.modules():
        for attribute in vars(layer).values():
            values = attribute if type(attribute) is list else [attribute]
            computed += [v for v in values if isinstance(v, torch.Tensor) and not v.is_leaf]
    return computed
