"""What the artifacts show: columns of pictures, with a row for each image."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from .draws import Draws
from .encoder import Encoder
from .pixels import Pixels
from .recon import Recon
from .saccade import Saccade

# From cold to hot, rising steadily in lightness.
_HEAT = ((0.0, 0.0, 0.1), (0.35, 0.05, 0.45), (0.75, 0.2, 0.3), (1.0, 0.55, 0.05), (1.0, 1.0, 0.7))


@dataclass(frozen=True)
class Column:
    title: str
    pictures: Tensor
    """[images, channels, height, width] in [0, 1], at any resolution."""
    boxes: Tensor | None = None
    """Glimpses to outline, [images, count, (x, y, reach)]."""


@dataclass(frozen=True)
class Scene:
    still: list[Column]
    animation: str
    """The animation's name."""
    frames: list[list[Column]]


def rollout(
    encoder: Encoder,
    recon: Recon | None,
    pixels: Pixels,
    images: Tensor,
    views: Tensor | None,
    draws: Draws,
) -> Scene:
    """A frame for each Dragon step. `views` is [images, views, channels, height, width]."""
    given = Column("input", pixels.restore(images))
    frames = [[given] for _ in range(draws.depth)]
    if recon:
        mask = recon.mask(draws)
        masked = Column("masked", recon.cover(given.pictures, mask, 0.5))
        states = encoder.states(recon.tokens(encoder, images, mask), draws.depth)
        for frame, state in zip(frames, states, strict=True):
            guess = pixels.restore(recon.fill(images, mask, state))
            frame += [masked, Column("reconstruction", guess)]
    states = encoder.states(encoder.tokens(encoder.patches(images)), draws.depth)
    for frame, state in zip(frames, states, strict=True):
        # Measured from the image's mean token, since LayerNorm gives all tokens one norm.
        tokens = state[:, 1:].float()
        norms = (tokens - tokens.mean(1, keepdim=True)).norm(dim=-1)
        grid = norms.unflatten(1, (images.shape[2] // encoder.patch_size, -1))
        frame.append(Column("patch norm", _heat_map(grid)))
    seen = [] if views is None else pixels.restore(views).unbind(1)
    shown = [Column(f"view {number}", view) for number, view in enumerate(seen, 1)]
    return Scene([given, *shown, *frames[-1][1:]], "rollout", frames)


def glimpses(saccade: Saccade, images: Tensor, depth: int) -> Scene:
    """A frame for each glimpse."""
    restore = saccade.pixels.restore
    looks = saccade.rollout(images, depth)
    actions = torch.stack([look.action for look in looks], dim=1)
    frames = [
        [
            Column("input", restore(images), actions[:, :number]),
            Column(f"glimpse {number}", restore(look.patch)),
            Column("reconstruction", restore(look.canvas.image())),
            Column("canvas weight", _heat_map(look.canvas.weight[:, 0].log())),
        ]
        for number, look in enumerate(looks, 1)
    ]
    given, _, *results = frames[-1]
    return Scene([given, *(frame[1] for frame in frames), *results], "glimpses", frames)


def _heat_map(values: Tensor) -> Tensor:
    """[images, height, width] in colour, from each image's least value to its greatest."""
    low, high = values.amin((1, 2), keepdim=True), values.amax((1, 2), keepdim=True)
    levels = (255 * (values - low) / (high - low)).nan_to_num().long().clamp(0, 255)
    stops = values.new_tensor(_HEAT).T.unsqueeze(0)
    palette = F.interpolate(stops, size=256, mode="linear", align_corners=True)[0]
    return palette[:, levels].transpose(0, 1)
