"""An exponential moving average of a model's weights."""

import copy

import torch
from torch import nn

from orchestrator.checkpoint.weights import persistent_buffers


class ModelEMA:
    """Parameters are averaged; buffers, such as masks and batch statistics, are copied.

    The decay after n updates is at most (1 + n) / (10 + n). Without that warm-up a decay of
    0.999 would still score the random start at the first validations.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        self.model = copy.deepcopy(model).requires_grad_(False).eval()
        self.updates = 0
        self._decay = decay
        self._source = model
        self._buffers = persistent_buffers(model)
        pairs = zip(self.model.parameters(), model.parameters(), strict=True)
        trained = [(average, live) for average, live in pairs if live.requires_grad]
        self._averages: list[torch.Tensor] = [average for average, _ in trained]
        self._live: list[torch.Tensor] = [live for _, live in trained]

    @torch.no_grad()
    def update(self) -> None:
        decay = min(self._decay, (1 + self.updates) / (10 + self.updates))
        torch._foreach_lerp_(self._averages, self._live, 1 - decay)
        for name in self._buffers:  # Looked up each time, as a model may replace a buffer.
            self.model.get_buffer(name).copy_(self._source.get_buffer(name))
        self.updates += 1
