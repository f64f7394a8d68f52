"""Reading a foveated patch from an image, and writing one to a canvas."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .pixels import cell_centres


class Glimpse:
    """A square of samples around a centre, dense in the middle and sparse at the rim.

    Each sample is a Gaussian average as wide as the gap to its neighbours, so nothing aliases.
    """

    def __init__(self, actions: Tensor, samples: int, height: int, width: int) -> None:
        """`actions` is [batch, (x, y, reach)] in shares of the image; reach 0.5 spans all of it."""
        x, y, reach = actions.float().unsqueeze(-1).unbind(1)
        self.rows = _filters(y, reach, samples, height)  # [batch, 1, samples, height]
        self.columns = _filters(x, reach, samples, width)  # [batch, 1, samples, width]

    def read(self, images: Tensor) -> Tensor:
        """[batch, channels, samples, samples]."""
        return self.rows @ images @ self.columns.mT

    def spread(self, patches: Tensor) -> Tensor:
        """The sum of each sample times its Gaussian, [batch, channels, height, width]."""
        return self.rows.mT @ patches @ self.columns

    def density(self) -> Tensor:
        """Samples per pixel, [batch, 1, height, width]."""
        return self.rows.sum(2).unsqueeze(-1) * self.columns.sum(2).unsqueeze(-2)


def _filters(centre: Tensor, reach: Tensor, samples: int, pixels: int) -> Tensor:
    t = cell_centres(samples, centre.device)
    means = centre + reach * (2 * t + t**3) / 3
    gaps = reach * (2 + 3 * t**2) / 3 * 2 / samples
    deviations = (0.4 * gaps).clamp(min=0.4 / pixels)
    distances = (cell_centres(pixels, centre.device) + 1) / 2 - means.unsqueeze(-1)
    return (-0.5 * (distances / deviations.unsqueeze(-1)).square()).softmax(-1).unsqueeze(1)


@dataclass(frozen=True)
class Canvas:
    """A weighted mean of what was written, in which a close look outweighs a wide one."""

    total: Tensor
    weight: Tensor

    def write(self, glimpse: Glimpse, patches: Tensor) -> "Canvas":
        # In fp32: a wide glimpse of a large image has weights too small for fp16.
        with torch.autocast(patches.device.type, enabled=False):
            total = self.total + glimpse.spread(patches.float())
            return Canvas(total, self.weight + glimpse.density())

    def image(self) -> Tensor:
        return self.total / self.weight
