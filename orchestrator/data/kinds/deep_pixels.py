"""Pixels of more than 8 bits: reading them whole, and resizing them as real numbers."""

import io
import sys
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from orchestrator.data.io.blocks import Array
from orchestrator.errors import InputError

WHITE = 255
"""As in 8 bits, so that a batch is scaled alike however its pixels are stored."""

_BITS_PER_SAMPLE = 258
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_OTHER_BYTE = {"16B": "16L", "16L": "16B", "16N": "16B" if sys.byteorder == "little" else "16L"}


def is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def is_deep_colour(image: Any) -> bool:
    """Of a file that is not loaded yet. Pillow has no mode for these, and drops the low bytes."""
    if is_deep_grey(image):
        return False
    if image.format == "TIFF":
        return bool(np.max(image.tag_v2.get(_BITS_PER_SAMPLE, 1)) > 8)
    if image.format == "PPM":
        arguments = image.tile[0][3]
        return isinstance(arguments, tuple) and arguments[-1] > 255
    return image.format == "PNG" and ";16" in _raw_mode(image.tile[0])


def read(image: Image.Image, content: bytes, where: str) -> tuple[Array, Array | None]:
    """A deep file's upright pixels, [channels, height, width], and its opacity in [0, 1]."""
    if is_deep_grey(image):
        return np.asarray(ImageOps.exif_transpose(image))[None], None
    raw_mode = _raw_mode(getattr(image, "tile")[0])  # noqa: B009
    layout, _, order = raw_mode.partition(";")
    if layout not in ("LA", "RGB", "RGBA", "RGBX") or order not in _OTHER_BYTE:
        raise InputError(
            f"{where} has colours of more than 8 bits, in a form that cannot be read whole. Save "
            "it as an RGB PNG of 16 bits, or in an .npz."
        )
    if layout == "LA":  # Its four bytes fill four bands.
        both = _decoded(content, "RGBA")
        high, low = both[0::2], both[1::2]
    else:
        high = _decoded(content, raw_mode)
        low = _decoded(content, f"{layout};{_OTHER_BYTE[order]}")
    pixels = high.astype(np.uint16) << 8 | low
    return (pixels[:-1], pixels[-1] / 65535) if "A" in layout else (pixels, None)


def fitted(pixels: Array, shape: tuple[int, ...], opacity: Array | None = None) -> Array:
    """float32 of that shape, from [channels, height, width] on the scale of `WHITE`."""
    channels, height, width = shape
    if len(pixels) != channels and len(pixels) in (2, 4):
        pixels, opacity = pixels[:-1], pixels[-1] / WHITE
    if opacity is not None:
        pixels = pixels * opacity + WHITE * (1 - opacity)
    if len(pixels) == 3 and channels == 1:
        pixels = np.tensordot(_LUMA, pixels, 1)[None]
    planes = [Image.fromarray(np.ascontiguousarray(plane, np.float32)) for plane in pixels]
    resized = [plane.resize((width, height), Image.Resampling.BILINEAR) for plane in planes]
    return np.broadcast_to(np.stack([np.asarray(plane) for plane in resized]), shape)


def _raw_mode(tile: Any) -> str:
    arguments = tile[3]
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _decoded(content: bytes, raw_mode: str) -> Array:
    """The file, with its decoder told that the bytes lie as in `raw_mode`."""
    image: Any = Image.open(io.BytesIO(content))
    image.tile = [
        tile._replace(args=(raw_mode, *tile[3][1:]) if isinstance(tile[3], tuple) else raw_mode)
        for tile in image.tile
    ]
    return np.asarray(ImageOps.exif_transpose(image)).transpose(2, 0, 1)
