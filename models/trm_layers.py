"""The network that the Tiny Recursive Model applies again and again."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ROPE_BASE = 10_000.0


def linear(inputs: int, outputs: int) -> nn.Linear:
    """A layer without a bias that keeps the variance of its input."""
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=inputs**-0.5)
    return layer


def rms_norm(h: Tensor) -> Tensor:
    """Scale the last axis to a mean square of one, without a gain."""
    return F.rms_norm(h, h.shape[-1:], eps=1e-5)


def stablemax_logits(v: Tensor) -> Tensor:
    """log s(v), for s(v) = v + 1 from zero up and 1 / (1 - v) below. Its softmax is stablemax."""
    # A sign in place of two branches, of which the unused one would have a NaN gradient at ±1.
    sign = torch.where(v >= 0, 1, -1)
    return sign * (sign * v).log1p()


class SwiGLU(nn.Module):
    """A gated MLP on the last axis, with as many weights as a plain one `expansion` times wider."""

    def __init__(self, size: int, expansion: float) -> None:
        super().__init__()
        inner = 8 * math.ceil(size * expansion * 2 / 3 / 8)
        self.gate = linear(size, inner)
        self.up = linear(size, inner)
        self.down = linear(inner, size)

    def forward(self, h: Tensor) -> Tensor:
        out: Tensor = self.down(F.silu(self.gate(h)) * self.up(h))
        return out


class ChannelMixer(SwiGLU):
    """h ← R(h + SwiGLU(h)) at each position."""

    def forward(self, h: Tensor) -> Tensor:  # [rows, length, width]
        return rms_norm(h + super().forward(h))


class SequenceMixer(ChannelMixer):
    """The same along the sequence: the residual and the norm are taken on that axis too."""

    def forward(self, h: Tensor) -> Tensor:  # [rows, length, width]
        return super().forward(h.mT.contiguous()).mT.contiguous()


class AttentionMixer(nn.Module):
    """h ← R(h + Attention(h)), in both directions, with rotary positions."""

    cos: Tensor
    sin: Tensor

    def __init__(self, width: int, heads: int, length: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = linear(width, 3 * width)
        self.out = linear(width, width)
        pairs = width // heads // 2
        angles = torch.outer(torch.arange(length), ROPE_BASE ** (-torch.arange(pairs) / pairs))
        self.register_buffer("cos", angles.cos(), persistent=False)  # [length, pairs]
        self.register_buffer("sin", angles.sin(), persistent=False)

    def forward(self, h: Tensor) -> Tensor:  # [rows, length, width]
        # Each is [rows, heads, length, width / heads].
        q, k, v = self.qkv(h).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(self._rotate(q), self._rotate(k), v)
        return rms_norm(h + self.out(mixed.transpose(1, 2).flatten(2)))

    def _rotate(self, x: Tensor) -> Tensor:
        a, b = x.chunk(2, dim=-1)
        turned = torch.cat([a * self.cos - b * self.sin, b * self.cos + a * self.sin], dim=-1)
        return turned.to(x.dtype)
