"""Masked reconstruction: the pixels of hidden patches, from the patches that are left."""

import torch
from torch import Tensor, nn

from orchestrator import Step

from .block import mlp
from .draws import Draws
from .encoder import Encoder
from .pixels import Pixels, from_patches, to_patches
from .settings import ReconSettings


class Recon(nn.Module):
    def __init__(self, encoder: Encoder, pixels: Pixels, settings: ReconSettings) -> None:
        super().__init__()
        self.patches, size = encoder.positions.shape
        self.patch_size = encoder.patch_size
        self.hidden = min(max(round(settings.mask_ratio * self.patches), 1), self.patches - 1)
        self.pixels = pixels
        self.mask_token = nn.Parameter(0.02 * torch.randn(size))
        self.decoder = mlp(size, 2 * size, encoder.patch_embedding.in_features)

    def forward(self, encoder: Encoder, images: Tensor, draws: Draws) -> Step:
        mask = self.mask(draws)
        state = encoder.rollout(self.tokens(encoder, images, mask), draws.depth)
        return self.pixels.score(self.fill(images, mask, state), images, self.hidden / self.patches)

    def mask(self, draws: Draws) -> Tensor:
        """[batch, patches, 1], true for the same number of patches in every image."""
        return (draws.masks.argsort(dim=1) < self.hidden).unsqueeze(-1)

    def tokens(self, encoder: Encoder, images: Tensor, mask: Tensor) -> Tensor:
        return encoder.tokens(torch.where(mask, self.mask_token, encoder.patches(images)))

    def fill(self, images: Tensor, mask: Tensor, state: Tensor) -> Tensor:
        """`images`, with the hidden patches as the tokens of `state` have them."""
        return self.cover(images, mask, self.decoder(state[:, 1:]))

    def cover(self, images: Tensor, mask: Tensor, patches: Tensor | float) -> Tensor:
        covered = torch.where(mask, patches, to_patches(images, self.patch_size))
        return from_patches(covered, self.patch_size, images.shape[-1])
