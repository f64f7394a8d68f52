"""A module that the model's file imports, so that a run must keep a copy of both."""

import torch
from torch import nn


class Jitter(nn.Module):
    """Uniform noise, which unlike dropout is drawn alike on every kind of processor."""

    def forward(self, inputs):
        return inputs + 0.2 * (torch.rand_like(inputs) - 0.5) if self.training else inputs
