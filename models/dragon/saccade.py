"""Seeing through glimpses, with a policy that learns by REINFORCE where to look."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from orchestrator import Step

from .block import DragonBlock, mlp
from .draws import Draws
from .encoder import cut, untracked_steps
from .glimpse import Canvas, Glimpse
from .pixels import Pixels, row_mean
from .settings import SaccadeSettings, Settings

_START_NOISE = 0.05
_BACKDROP_WEIGHT = 0.1
"""Of the learned backdrop, against a glimpse that spans the whole image."""


@dataclass(frozen=True)
class Look:
    """One step of a rollout. Each field starts with the dimension [batch]."""

    action: Tensor
    """(x, y, reach), clamped."""
    clamped: Tensor
    log_prob: Tensor
    patch: Tensor
    canvas: Canvas
    state: Tensor
    """The CLS token, then a token for each glimpse so far."""


class Policy(nn.Module):
    """A normal distribution over the next glimpse's centre and reach."""

    low: Tensor
    high: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.head = mlp(size, size, 3)
        self.log_noise = nn.Parameter(torch.full((3,), math.log(_START_NOISE)))
        self.register_buffer("low", torch.tensor([0.0, 0.0, 0.03]), persistent=False)
        self.register_buffer("high", torch.tensor([1.0, 1.0, 0.5]), persistent=False)

    def forward(self, summary: Tensor) -> Normal:
        mean = torch.lerp(self.low, self.high, self.head(summary).float().sigmoid())
        return Normal(mean, self.log_noise.exp(), validate_args=False)

    def entropy(self) -> Tensor:
        return (self.log_noise + 0.5 * math.log(2 * math.pi * math.e)).sum()


class Saccade(nn.Module):
    def __init__(
        self, shape: tuple[int, ...], pixels: Pixels, network: Settings, settings: SaccadeSettings
    ) -> None:
        super().__init__()
        size, patch_values = network.hidden_size, shape[0] * network.patch_size**2
        self.settings = settings
        self.pixels = pixels
        self.patch_size = network.patch_size
        self.backprop_steps = network.backprop_steps
        self.patch_embedding = nn.Linear(patch_values, size)
        self.action_embedding = nn.Linear(3, size)
        self.cls = nn.Parameter(0.02 * torch.randn(size))
        self.block = DragonBlock(size, network.heads, network.latent_size, network.dropout)
        self.policy = Policy(size)
        self.decoder = mlp(size, 2 * size, patch_values)
        self.backdrop = nn.Parameter(torch.zeros(shape))

    def forward(self, images: Tensor, draws: Draws) -> tuple[Step, Tensor]:
        """The loss, and an embedding of each image. Only training adds noise and rollouts."""
        if not self.training:
            last = self.rollout(images, draws.depth)[-1]
            return self.pixels.score(last.canvas.image(), images), last.state[:, 0]
        group = self.settings.rollouts
        images = images.repeat_interleave(group, dim=0)
        looks = self.rollout(images, draws.depth, draws.actions.flatten(0, 1))
        recon = self.pixels.score(looks[-1].canvas.image(), images)
        policy = self._reinforce(looks, images)
        loss = recon.loss + self.settings.policy_weight * policy.loss
        return Step(loss, {**recon.metrics, **policy.metrics}), looks[-1].state[::group, 0]

    def embed(self, images: Tensor, depth: int) -> Tensor:
        """The embeddings [batch, size]: the CLS token's state after the last glimpse."""
        return self.rollout(images, depth)[-1].state[:, 0]

    def rollout(self, images: Tensor, depth: int, noise: Tensor | None = None) -> list[Look]:
        """`noise` is standard normal, [batch, depth, 3]. Without it the policy takes its mean."""
        noise = images.new_zeros(images.shape[0], depth, 3) if noise is None else noise
        untracked = untracked_steps(depth, self.backprop_steps)
        start = self.cls.expand(images.shape[0], 1, -1)
        state, canvas, looks = start, self._blank(), []
        for index in range(depth):
            if untracked and index == untracked:
                state = torch.cat([cut(state[:, :1], start), state[:, 1:]], dim=1)
                canvas = Canvas(cut(canvas.total, self._blank().total), canvas.weight)
            with torch.set_grad_enabled(torch.is_grad_enabled() and index >= untracked):
                looks.append(self._look(images, state, canvas, noise[:, index]))
            state, canvas = looks[-1].state, looks[-1].canvas
        return looks

    def _blank(self) -> Canvas:
        weight = _BACKDROP_WEIGHT * self.patch_size**2 / self.backdrop[0].numel()
        return Canvas(weight * self.backdrop, torch.full_like(self.backdrop[:1], weight))

    def _look(self, images: Tensor, state: Tensor, canvas: Canvas, noise: Tensor) -> Look:
        choice = self.policy(state[:, -1])
        # Scored before clamping, and detached: through the sample the gradient would cancel.
        drawn = (choice.mean + choice.stddev * noise).detach()
        action = drawn.clamp(self.policy.low, self.policy.high)
        glimpse = Glimpse(action, self.patch_size, *images.shape[2:])
        patch = glimpse.read(images)
        token = self.patch_embedding(patch.flatten(1)) + self.action_embedding(4 * action - 2)
        state = self.block(torch.cat([state, token.unsqueeze(1)], dim=1))
        canvas = canvas.write(glimpse, self.decoder(state[:, -1]).view_as(patch))
        return Look(action, action != drawn, choice.log_prob(drawn).sum(-1), patch, canvas, state)

    def _reinforce(self, looks: list[Look], images: Tensor) -> Step:
        with torch.no_grad():
            canvases = [self._blank(), *(look.canvas for look in looks)]
            errors = torch.stack([(c.image() - images).square().mean((1, 2, 3)) for c in canvases])
            advantages = group_advantages(errors[:-1] - errors[1:], self.settings.rollouts)
        log_probs = torch.stack([look.log_prob for look in looks])  # [depth, batch·rollouts]
        loss = -row_mean(advantages * log_probs)
        return Step(
            loss,
            {
                "policy_loss": loss.detach(),
                "advantage_abs_mean": row_mean(advantages.abs()),
                "advantage_std": row_mean(advantages.square()).sqrt(),
                "log_prob_mean": row_mean(log_probs.detach()),
                "entropy": self.policy.entropy().detach(),
                "action_clamp_rate": row_mean(torch.stack([look.clamped for look in looks])),
            },
        )


def group_advantages(rewards: Tensor, group: int) -> Tensor:
    """Rewards [depth, batch·group], standardised among the rollouts of each image and step."""
    grouped = torch.unflatten(rewards, 1, (-1, group))
    centred = grouped - grouped.mean(-1, keepdim=True)
    return (centred / (centred.square().mean(-1, keepdim=True).sqrt() + 1e-8)).flatten(1)
