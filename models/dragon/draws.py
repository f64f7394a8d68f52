"""A batch's random numbers, which do not depend on how it is cut over workers."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .settings import Settings


@dataclass(frozen=True)
class Draws:
    """The random numbers of one batch. Those of an objective that is off are empty."""

    depth: int
    """Steps in the rollout."""
    views: Tensor
    """Uniform, [rows, views, 7]: a flip, four numbers of a crop and two of the light."""
    masks: Tensor
    """Uniform, [rows, patches]."""
    actions: Tensor
    """Standard normal, [rows, rollouts, depth, 3]."""
    directions: Tensor
    """Standard normal, [projection size, directions], for the whole batch."""


def draw(settings: Settings, images: Tensor, seed: int | None, offset: int = 0) -> Draws:
    """Draw for `images`, which start at row `offset` of the batch. Evaluation has no seed."""
    lejepa = settings.lejepa
    # A stream for each purpose, read from row 0 on, so that a row always gets the same.
    shared, views, masks, actions = np.random.default_rng(seed or 0).spawn(4)
    end = offset + len(images)
    least = settings.max_steps if seed is None else settings.min_steps
    depth = int(shared.integers(least, settings.max_steps, endpoint=True))
    view_count = lejepa.views if lejepa else int(settings.augment is not None)
    patches = images.shape[2] * images.shape[3] // settings.patch_size**2 if settings.recon else 0
    rollouts = settings.saccade.rollouts if settings.saccade else 0
    drawn = (
        views.random((end, view_count, 7))[offset:],
        masks.random((end, patches))[offset:],
        actions.standard_normal((end, rollouts, depth, 3))[offset:],
        shared.standard_normal((lejepa.projection_size, lejepa.directions) if lejepa else (0, 0)),
    )
    return Draws(
        depth, *(torch.from_numpy(d).float().to(images.device, non_blocking=True) for d in drawn)
    )
