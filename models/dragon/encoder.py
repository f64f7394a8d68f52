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


class _ClsOnly(nn.Module):
    """A last step, after which nothing reads the patches."""

    def __init__(self, block: DragonBlock) -> None:
        super().__init__()
        self.block = block

    def forward(self, state: Tensor) -> Tensor:
        cls: Tensor = self.block(state, first_only=True)
        return cls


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
        # Each length of rollout as a stack, for gradient checkpointing to cut into segments.
        # A plain dict, so that the block's weights are saved under one name.
        self.stacks = {
            (steps, cls_only): nn.Sequential(*[self.block] * (steps - 1), last)
            for steps in range(1, (settings.backprop_steps or settings.max_steps) + 1)
            for cls_only, last in ((False, self.block), (True, _ClsOnly(self.block)))
        }

    def embed(self, images: Tensor, depth: int) -> Tensor:
        """The embeddings [batch, size]: the CLS token's last state."""
        return self.rollout(self.tokens(self.patches(images)), depth, cls_only=True)[:, 0]

    def patches(self, images: Tensor) -> Tensor:
        """[batch, patches, size], without positions."""
        embedded: Tensor = self.patch_embedding(to_patches(images, self.patch_size))
        return embedded

    def tokens(self, patches: Tensor) -> Tensor:
        """The first state, [batch, 1 + patches, size]."""
        cls = self.cls.expand(patches.shape[0], 1, -1)
        return torch.cat([cls, patches + self.positions], dim=1)

    def rollout(self, start: Tensor, depth: int, cls_only: bool = False) -> Tensor:
        """The state after `depth` steps, of which the last `backprop_steps` have gradients."""
        state = start
        if untracked := untracked_steps(depth, self.backprop_steps):
            with torch.no_grad():
                for _ in range(untracked):
                    state = self.block(state)
            state = cut(state, start)
        last: Tensor = self.stacks[depth - untracked, cls_only](state)
        return last

    def states(self, start: Tensor, depth: int) -> list[Tensor]:
        """The state after each step."""
        states = [start]
        for _ in range(depth):
            states.append(self.block(states[-1]))
        return states[1:]
