"""Generated images whose content lies in one small region, for trying out saccades."""

import torch
from torch import Tensor
from torch.utils.data import TensorDataset

SIDE = 24
_SHAPES = (
    ("######", "######", "######", "######", "######", "######"),
    ("######", "######", "##..##", "##..##", "######", "######"),
    ("..##..", "..##..", "######", "######", "..##..", "..##.."),
    ("######", "######", "......", "......", "######", "######"),
)


def spots(rows: int = 2000, seed: int = 0) -> TensorDataset:
    """Dark images [1, 24, 24] in [0, 1], each with one of four 6×6 shapes, which is its label."""
    generator = torch.Generator().manual_seed(seed)
    shapes = torch.tensor([[[c == "#" for c in line] for line in shape] for shape in _SHAPES])
    size = shapes.shape[-1]
    labels = torch.randint(len(shapes), (rows,), generator=generator)
    corners: Tensor = torch.randint(SIDE - size + 1, (rows, 2), generator=generator)
    images = torch.zeros(rows, 1, SIDE, SIDE)
    for image, label, (top, left) in zip(images, labels, corners.tolist(), strict=True):
        image[0, top : top + size, left : left + size] = shapes[label]
    return TensorDataset(images, labels)
