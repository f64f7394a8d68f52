"""Random crops, flips and changes of light, for a whole batch at once on its own device."""

import torch
from torch import Tensor
from torch.nn import functional as F

from .pixels import cell_centres
from .settings import AugmentSettings

_MAX_ASPECT = 4 / 3


def augment(pixels: Tensor, settings: AugmentSettings, draws: Tensor) -> Tensor:
    """[batch, channels, h, w] in [0, 1] to [batch, views, channels, h, w], by `Draws.views`."""
    batch, views = draws.shape[:2]
    pixels, draws = pixels.repeat_interleave(views, dim=0), draws.flatten(0, 1)
    if settings.flip:
        pixels = torch.where(draws[:, 0, None, None, None] < 0.5, pixels.flip(-1), pixels)
    if settings.crop < 1:
        pixels = _crop(pixels, settings.crop, draws[:, 1:5])
    if settings.jitter:
        pixels = _relight(pixels, 1 + settings.jitter * (2 * draws[:, 5:] - 1))
    return torch.unflatten(pixels, 0, (batch, views))


def _crop(pixels: Tensor, least_area: float, draws: Tensor) -> Tensor:
    """Stretch a random box, which lies wholly inside the image, over the full size."""
    area = least_area + (1 - least_area) * draws[:, 0]
    aspect = (_MAX_ASPECT ** (2 * draws[:, 1] - 1)).clamp(area, 1 / area)
    extent = torch.stack([area * aspect, area / aspect], dim=1).sqrt()  # [batch, (x, y)]
    centre = (1 - extent) * (2 * draws[:, 2:] - 1)
    x = _coordinates(centre[:, :1], extent[:, :1], pixels.shape[3])
    y = _coordinates(centre[:, 1:], extent[:, 1:], pixels.shape[2])
    # The grid by hand: affine_grid is slower, and autocast would round its coordinates.
    grid = torch.stack(torch.broadcast_tensors(x[:, None, :], y[:, :, None]), dim=-1)
    return F.grid_sample(pixels, grid, align_corners=False)


def _coordinates(centre: Tensor, extent: Tensor, count: int) -> Tensor:
    """[batch, count] points along one axis, none beyond the centres of its outer pixels."""
    edge = 1 - 1 / count
    return (centre + extent * cell_centres(count, centre.device)).clamp(-edge, edge)


def _relight(pixels: Tensor, factors: Tensor) -> Tensor:
    brightness, contrast = factors.T[..., None, None, None]
    grey = pixels.mean((1, 2, 3), keepdim=True)
    return torch.clamp(brightness * torch.lerp(grey, pixels, contrast), 0, 1)
