"""LeJEPA (Balestriero and LeCun 2025): views agree, and embeddings are spread like a normal."""

import torch
from torch import Tensor, nn
from torch import distributed as dist
from torch.nn import functional as F

from orchestrator import Step

from .block import mlp
from .pixels import row_mean
from .settings import LejepaSettings


def sigreg(z: Tensor, directions: Tensor, across_workers: bool = False) -> Tensor:
    """How far z [batch, views, size] is from a standard normal along `directions` [size, count].

    The Epps-Pulley statistic, averaged over views and directions.
    """
    with torch.autocast(z.device.type, enabled=False):
        # The knot at 0 is left out: every distribution has the value 1 there.
        knots = torch.linspace(3 / 16, 3, 16, device=z.device)
        normal = torch.exp(-knots.square() / 2)
        weights = torch.cat([normal[:-1], normal[-1:] / 2]) * 3 / 8
        angles = (z.float() @ F.normalize(directions, dim=0)).unsqueeze(-1) * knots
        sums = torch.stack([angles.cos().sum(0), angles.sin().sum(0)])  # [2, views, count, knots]
        (real, imaginary), rows = _batch_mean(sums, len(z), across_workers)
        return rows * torch.mean(((real - normal).square() + imaginary.square()) @ weights)


def _batch_mean(sums: Tensor, rows: int, across_workers: bool) -> tuple[Tensor, Tensor | int]:
    """The mean over the whole batch, and that batch's rows.

    The mean has the value of all workers' rows and the gradient of this worker's own mean.
    The trainer weights each worker by its rows, which makes the sum of those gradients exact.
    So the backward pass needs no collective, and none can cross those of DDP.
    """
    own = sums / max(rows, 1)
    if not (across_workers and dist.is_available() and dist.is_initialized()):
        return own, rows
    totals = torch.cat([sums.detach().flatten(), sums.new_full((1,), rows)])
    dist.all_reduce(totals)
    return own + (totals[:-1].view_as(own) / totals[-1] - own).detach(), totals[-1]


class Lejepa(nn.Module):
    def __init__(self, size: int, settings: LejepaSettings) -> None:
        super().__init__()
        self.settings = settings
        self.projector = mlp(size, 4 * size, settings.projection_size)

    def forward(self, embeddings: Tensor, directions: Tensor) -> Step:
        """`embeddings` is [batch, views, size]."""
        z = self.projector(embeddings).float()
        invariance = row_mean((z - z.mean(1, keepdim=True)).square())
        spread = sigreg(z, directions, across_workers=self.training)
        loss = torch.lerp(invariance, spread, self.settings.sigreg_weight)
        return Step(loss, {"inv_loss": invariance.detach(), "sigreg_loss": spread.detach()})
