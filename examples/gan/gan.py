"""A GAN, with its two optimizers, that reports each epoch and goes on from its own checkpoint."""

import torch
import torch.nn.functional as F
from torch import nn

from orchestrator import trial


def real(count: int) -> torch.Tensor:
    return 2 + 0.5 * torch.randn(count, 1)


def train(generator_lr: float = 3e-3, critic_lr: float = 3e-3, epochs: int = 6) -> None:
    generator = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 1))
    critic = nn.Sequential(nn.Linear(1, 32), nn.ReLU(), nn.Linear(32, 1))
    forging = torch.optim.Adam(generator.parameters(), generator_lr, betas=(0.5, 0.99))
    judging = torch.optim.Adam(critic.parameters(), critic_lr, betas=(0.5, 0.99))
    parts, checkpoint, done = (generator, critic, forging, judging), trial.folder / "gan.pt", 0
    if checkpoint.exists():
        done, states = torch.load(checkpoint)
        for part, state in zip(parts, states, strict=True):
            part.load_state_dict(state)

    for epoch in range(done + 1, epochs + 1):
        torch.manual_seed(1000 * trial.seed + epoch)
        for _ in range(60):
            fake = generator(torch.randn(64, 4))
            judging.zero_grad()
            (F.softplus(-critic(real(64))) + F.softplus(critic(fake.detach()))).mean().backward()
            judging.step()
            forging.zero_grad()
            F.softplus(-critic(fake)).mean().backward()
            forging.step()
        # The Wasserstein distance of two samples on a line.
        samples = generator(torch.randn(2000, 4)).detach(), real(2000)
        distance = F.l1_loss(*(sample.sort(0).values for sample in samples))
        trial.report({"val/distance": distance}, step=epoch)
        # After the report, so that a kill in between repeats an epoch and loses no score.
        torch.save((epoch, [part.state_dict() for part in parts]), checkpoint.with_suffix(".new"))
        checkpoint.with_suffix(".new").replace(checkpoint)
