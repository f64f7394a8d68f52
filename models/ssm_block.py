"""One residual block of the selective state-space model (Gu and Dao 2023)."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from .scan import selective_scan

CONVOLUTION_WIDTH = 4


class Block(nn.Module):
    """x + mix(LayerNorm(x)) on [rows, time, size]. Each output depends on the past alone."""

    def __init__(self, size: int, inner: int, heads: int, state_dim: int, dropout: float) -> None:
        super().__init__()
        self.splits = [state_dim, state_dim, heads]
        self.norm = nn.LayerNorm(size)
        self.widen = nn.Linear(size, 2 * inner, bias=False)
        self.convolution = CausalConvolution(inner)
        self.select = nn.Linear(inner, sum(self.splits), bias=False)
        delta = torch.empty(heads).uniform_(math.log(0.001), math.log(0.1)).exp()
        self.delta_bias = nn.Parameter(delta.expm1().log())  # the inverse of softplus
        self.a_log = nn.Parameter(torch.empty(heads).uniform_(1, 16).log())
        self.d = nn.Parameter(torch.ones(inner))
        self.narrow = nn.Linear(inner, size, bias=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        u, z = self.widen(self.norm(x)).chunk(2, -1)  # [rows, time, inner]
        u = functional.silu(self.convolution(u))
        b, c, delta = self.select(u).split(self.splits, -1)
        delta = functional.softplus(delta + self.delta_bias)  # [rows, time, heads]
        by_head = u.unflatten(2, (len(self.a_log), -1))
        y = selective_scan(by_head, delta, -self.a_log.exp(), b, c).flatten(2)
        mixed: Tensor = self.dropout(self.narrow(y.addcmul(self.d, u) * functional.silu(z)))
        return x + mixed


class CausalConvolution(nn.Module):
    """A depthwise convolution along time, on [rows, time, channels].

    It is a sum of shifted copies: Conv1d needs two transposes, and is slower on a CPU.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        bound = CONVOLUTION_WIDTH**-0.5
        self.weight = nn.Parameter(torch.empty(CONVOLUTION_WIDTH, channels).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(channels).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        padded = functional.pad(x, (0, 0, CONVOLUTION_WIDTH - 1, 0))
        total: Tensor = self.bias
        for shift, tap in enumerate(self.weight.unbind()):
            total = torch.addcmul(total, padded.narrow(1, shift, x.shape[1]), tap)
        return total
