"""Images to tokens, and the rollout of Dragon steps over them."""

import torch
from torch import Tensor, nn

from .block import DragonBlock
from .pixels import to_patches
from .settings import Settings

# As large as the patch embeddings: at the usual 0.02, early training barely sees positions.
_POSITION_STD = 0.5


def cut(state: Tensor, start: Tensor) -> Tensor:
    """`state`, with its gradient sent straight to `start`, which would otherwise never train."""
    return state.detach() + (start - start.detach())


def untracked_steps(depth: int, backprop_steps: int) -> int:
    """How many of a rollout's first steps lie before the cut."""
    return max(depth - backprop_steps, 0) if backprop_steps else 0


class Encoder(nn.Module):
    def __init__(self, shape: tuple[int, ...], settings: Settings) -> None:
        super().__init__()
        channels, height, width = shape
        size, patch = settings.hidden_size, settings.patch_size
        self.patch_size = patch
        self.backprop_steps = settings.backprop_steps
        self.patch_embedding = nn.Linear(channels * patch**2, size)
        self.positions = nn.Parameter(_POSITION_STD * torch.randn(height * width // patch**2, size))
        self.cls = nn.Parameter(0.02 * torch.randn(size))
        self.block = DragonBlock(size, settings.heads, settings.latent_size, settings.dropout)
        # The block 0, 1, 2… times over, for gradient checkpointing to cut into segments.
        # A plain list, so that the weights are saved under one name.
        self.stacks = [nn.Sequential(*[self.block] * n) for n in range(settings.max_steps)]

    def embed(self, images: Tensor, depth: int) -> Tensor:
        """The embeddings [batch, size]: the CLS token's last state."""
        return self.rollout(self.tokens(self.patches(images)), depth, cls_only=True)[:, 0]

    def patches(self, images: Tensor) -> Tensor:
        """[batch, patches, size], without positions."""
        embedded: Tensor = self.patch_embedding(to_patches(images, self.patch_size))
        return embedded

    def tokens(self, patches: Tensor) -> Tensor:
        """The first state, [batch, 1 + patches, size]."""
        return torch.cat([self.cls.expand(len(patches), 1, -1), patches + self.positions], dim=1)

    def rollout(self, start: Tensor, depth: int, cls_only: bool = False) -> Tensor:
        """The state after `depth` steps, of which the last `backprop_steps` have gradients."""
        state = start
        if untracked := untracked_steps(depth, self.backprop_steps):
            with torch.no_grad():
                for _ in range(untracked):
                    state = self.block(state)
            state = cut(state, start)
        last: Tensor = self.block(self.stacks[depth - untracked - 1](state), cls_only)
        return last

    def states(self, start: Tensor, depth: int) -> list[Tensor]:
        """The state after each step."""
        states = [start]
        for _ in range(depth):
            states.append(self.block(states[-1]))
        return states[1:]
