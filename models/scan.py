"""The selective scan (Dao and Gu 2024), by chunks of matrix products.

For each head, from S = 0:  S_t = exp(Δ_t·A)·S_{t−1} + Δ_t·u_t·B_tᵀ  and  y_t = S_t·C_t.
"""

import math

import torch
from torch import Tensor
from torch.nn import functional


def selective_scan(
    u: Tensor,  # [rows, time, heads, width]
    delta: Tensor,  # [rows, time, heads], positive
    a: Tensor,  # [heads], negative
    b: Tensor,  # [rows, time, state]
    c: Tensor,  # [rows, time, state]
    chunk_size: int = 32,
) -> Tensor:
    """Return y, shaped like u. It is computed in fp32 or better, also under autocast."""
    time = u.shape[1]
    size = math.ceil(time / math.ceil(time / chunk_size))  # even chunks need the least padding
    dtype = torch.promote_types(u.dtype, torch.float32)
    with torch.autocast(u.device.type, enabled=False):
        u, delta, b, c = (_cut(tensor.to(dtype), size) for tensor in (u, delta, b, c))
        v = u * delta[..., None]  # [rows, chunks, size, heads, width]
        g = (delta * a).cumsum(2)  # [rows, chunks, size, heads]: the log of the decay so far
        y = _within_chunks(v, g, b, c)
        if time > size:
            y = y + _from_earlier_chunks(v, g, b, c)
    return y.flatten(1, 2)[:, :time]


def _cut(tensor: Tensor, size: int) -> Tensor:
    """Cut the time axis into [chunks, size]. Padding has Δ = 0, so it changes no state."""
    missing = -tensor.shape[1] % size
    if missing:
        tensor = functional.pad(tensor, (0, 0) * (tensor.ndim - 2) + (0, missing))
    return torch.unflatten(tensor, 1, (tensor.shape[1] // size, size))


def _within_chunks(v: Tensor, g: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Σ_{j≤i} exp(g_i − g_j)·(C_i·B_j)·v_j"""
    g = g.transpose(2, 3).contiguous()  # [rows, chunks, heads, size]
    # Masked before exp: for j > i the difference is positive, and would overflow.
    future = g.new_full((g.shape[-1], g.shape[-1]), -math.inf).triu(1)
    decay = (g[..., :, None] - g[..., None, :]).add_(future).exp_()
    weights = decay * (c @ b.mT)[:, :, None]  # [rows, chunks, heads, size, size]
    return (weights @ v.transpose(2, 3)).transpose(2, 3)


def _from_earlier_chunks(v: Tensor, g: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """exp(g_i)·S·C_i, where S is the state that enters the chunk."""
    whole = g[:, :, -1]  # [rows, chunks, heads]
    left_at_end = v * (whole[:, :, None] - g).exp()[..., None]
    # [rows, chunks, state, heads, width]
    added = (b.mT @ left_at_end.flatten(3)).unflatten(3, v.shape[3:])
    decays = whole.exp()[:, :, None, :, None]
    states = [torch.zeros_like(added[:, 0])]
    for addition, decay in zip(added.unbind(1)[:-1], decays.unbind(1)[:-1], strict=True):
        states.append(torch.addcmul(addition, decay, states[-1]))
    entering = torch.stack(states, 1).flatten(3)
    return (c @ entering).view_as(v) * g.exp()[..., None]
