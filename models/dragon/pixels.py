"""Between normalised images, pixels in [0, 1], and patches."""

import torch
from torch import Tensor, nn

from orchestrator import DataInfo, Step


class Pixels(nn.Module):
    """The data's normalisation. Images that have none are taken to lie in [0, 1]."""

    mean: Tensor
    std: Tensor

    def __init__(self, data: DataInfo) -> None:
        super().__init__()
        for name, values in (("mean", data.pixel_mean or [0]), ("std", data.pixel_std or [1])):
            column = torch.tensor(values, dtype=torch.float32).view(-1, 1, 1)
            self.register_buffer(name, column, persistent=False)

    def restore(self, images: Tensor) -> Tensor:
        return torch.addcmul(self.mean, images.float(), self.std)

    def normalize(self, pixels: Tensor) -> Tensor:
        return (pixels - self.mean) / self.std

    def score(self, guess: Tensor, images: Tensor, coverage: float = 1.0) -> Step:
        """The squared error and the PSNR in decibels, over the share `coverage` that is guessed."""
        loss = row_mean((guess - images).square()) / coverage
        with torch.no_grad():
            errors = self.restore(guess).clamp(0, 1) - self.restore(images).clamp(0, 1)
            psnr = -10 * (errors.square().mean((1, 2, 3)) / coverage).clamp(min=1e-10).log10()
        return Step(loss, {"recon_loss": loss.detach(), "recon_psnr": row_mean(psnr)})


def to_patches(images: Tensor, size: int) -> Tensor:
    """[batch, channels, height, width] to [batch, patches, channels·size²], row by row."""
    cells: Tensor = images.unflatten(3, (-1, size)).unflatten(2, (-1, size))
    return cells.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)


def from_patches(patches: Tensor, size: int, width: int) -> Tensor:
    """The inverse of `to_patches`, for images `width` pixels wide."""
    cells: Tensor = patches.unflatten(2, (-1, size, size)).unflatten(1, (-1, width // size))
    return cells.permute(0, 3, 1, 4, 2, 5).flatten(4).flatten(2, 3)


def row_mean(values: Tensor) -> Tensor:
    """The mean, which for a worker that has no rows is 0 rather than NaN."""
    return values.float().sum() / max(values.numel(), 1)


def cell_centres(count: int, device: torch.device) -> Tensor:
    """The centres of `count` equal cells of [-1, 1]."""
    return (2 * torch.arange(count, device=device) + 1) / count - 1
