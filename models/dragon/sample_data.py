"""Images for the shipped experiments, as tables of PNG files."""

import io
from collections.abc import Iterable

import numpy as np
import pandas as pd
from PIL import Image

_SIDE = 24
_SHAPES = {
    "block": ("######", "######", "######", "######", "######", "######"),
    "ring": ("######", "######", "##..##", "##..##", "######", "######"),
    "cross": ("..##..", "..##..", "######", "######", "..##..", "..##.."),
    "bars": ("######", "######", "......", "......", "######", "######"),
}


def digits() -> pd.DataFrame:
    """scikit-learn's 1,797 handwritten digits, 8×8."""
    from sklearn.datasets import load_digits

    pixels, labels = load_digits(return_X_y=True)
    return _table(pixels.reshape(-1, 8, 8) / 16, labels)


def generated_shapes() -> pd.DataFrame:
    """2,000 generated images whose content lies in one small region, for saccades to find."""
    return _table(*scatter_shapes(2000, seed=0))


def scatter_shapes(rows: int, seed: int) -> tuple[np.ndarray, list[str]]:
    """Dark images [rows, 24, 24], each with a 6×6 shape somewhere, and the shapes' names."""
    random = np.random.default_rng(seed)
    names = random.choice(list(_SHAPES), rows).tolist()
    images = np.zeros((rows, _SIDE, _SIDE), np.float32)
    for image, name in zip(images, names, strict=True):
        shape = [[mark == "#" for mark in line] for line in _SHAPES[name]]
        top, left = random.integers(_SIDE - len(shape), size=2, endpoint=True)
        image[top : top + len(shape), left : left + len(shape)] = shape
    return images, names


def _table(images: np.ndarray, labels: Iterable[object]) -> pd.DataFrame:
    files = [io.BytesIO() for _ in images]
    for file, image in zip(files, images, strict=True):
        Image.fromarray((255 * image).round().astype(np.uint8)).save(file, "PNG")
    return pd.DataFrame({"image": [file.getvalue() for file in files], "label": list(labels)})
