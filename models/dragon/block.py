"""One Dragon step: attention among sparse positive features, with no softmax."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

_EPSILON = 1e-6


def attend(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """rownorm(queries·keysᵀ)·values, multiplied in whichever order takes less work.

    [batch, heads, asking, latent], [batch, heads, tokens, latent] and [batch, tokens, size] give
    [batch, heads, asking, size]. In fp32, since the sums over tokens would overflow fp16.
    """
    asking, latent = queries.shape[2:]
    tokens, size = values.shape[1:]
    with torch.autocast(values.device.type, enabled=False):
        queries, keys, values = queries.float(), keys.float(), values.float()
        if asking * tokens * (latent + size) <= (asking + tokens) * latent * size:
            scores = queries @ keys.mT
            weights = scores / (scores.sum(-1, keepdim=True) + _EPSILON)
            return torch.unflatten(weights.flatten(1, 2) @ values, 1, queries.shape[1:3])
        totals = queries @ keys.sum(2).unsqueeze(-1)
        return queries @ (keys.mT @ values.unsqueeze(1)) / (totals + _EPSILON)


class DragonBlock(nn.Module):
    """Maps tokens [batch, tokens, size] to their next state. Every step uses this one block."""

    def __init__(self, size: int, heads: int, latent: int, dropout: float) -> None:
        super().__init__()
        self.encoder = nn.Parameter(0.02 * torch.randn(heads, size, latent))  # E
        self.value_encoder = nn.Parameter(0.02 * torch.randn(heads, size, latent))  # V
        self.decoder = nn.Parameter(0.02 * torch.randn(heads * latent, size))  # G
        self.norm = nn.LayerNorm(size, elementwise_affine=False)
        self.dropout = nn.Dropout(dropout)

    def forward(self, state: Tensor, first_only: bool = False) -> Tensor:
        """With `first_only`, just the first token's next state, which is much less work."""
        keys = F.relu(torch.einsum("btd,hdn->bhtn", state, self.encoder))
        queries, old = (keys[:, :, :1], state[:, :1]) if first_only else (keys, state)
        mixed = self.norm(attend(queries, keys, state))  # [batch, heads, tokens, size]
        gated = queries * F.relu(torch.einsum("bhtd,hdn->bhtn", mixed, self.value_encoder))
        update = self.dropout(gated).transpose(1, 2).flatten(2) @ self.decoder
        new: Tensor = self.norm(old + self.norm(update))
        return new


def mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    """The shape of every head that is not linear."""
    return nn.Sequential(nn.Linear(inputs, hidden), nn.ReLU(), nn.Linear(hidden, outputs))
