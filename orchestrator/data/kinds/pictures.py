"""Single images as uint8 pixels, from files, encoded bytes or arrays."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from orchestrator.data.io.blocks import Array
from orchestrator.data.io.files import File
from orchestrator.errors import InputError

MAX_PIXELS = 150_000_000
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_GREY_MODES = ("1", "L", "LA", "La", "I", "I;16", "I;16B", "I;16L", "F")
_ORIENTATION = 0x0112

Levels = tuple[float, ...]
"""Black and white."""


@contextlib.contextmanager
def _opened(picture: File | bytes | None, where: str) -> Iterator[Image.Image]:
    if isinstance(picture, File):
        where = str(picture)
        with picture.open() as handle:
            picture = handle.read()
    too_large = InputError(f"{where} has more than {MAX_PIXELS:,} pixels, which is the limit.")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(picture or b""), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise too_large
        yield image
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise InputError(f"{where} is not an image in one of {', '.join(_FORMATS)}.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise InputError(f"Cannot read the image {where}: {error}") from None


class ImageInfo(NamedTuple):
    shape: tuple[int, int, int]
    """Channels, height and width, once upright."""
    reals: Levels
    integers: Levels
    """The lowest and the highest pixel, in an image of floats or of more than 8 bits."""


def image_info(picture: File | bytes | None, where: str) -> ImageInfo:
    with _opened(picture, where) as image:
        width, height = image.size
        if image.format != "TIFF" and image.getexif().get(_ORIENTATION) in (5, 6, 7, 8):
            width, height = height, width  # Pillow has turned a TIFF already.
        shape = (1 if image.mode in _GREY_MODES else 3, height, width)
        span = _span(np.asarray(image)) if _is_deep(image) else ()
        return ImageInfo(shape, span, ()) if image.mode == "F" else ImageInfo(shape, (), span)


def integer_levels(span: Levels) -> Levels:
    """Cameras and programs store 8 or 12 bits in files of 16 or 32."""
    whites = (2.0**bits - 1 for bits in (8, 12, 16))
    return next(((0.0, white) for white in whites if span[0] >= 0 and span[1] <= white), span)


def decode(
    picture: File | bytes | None,
    where: str,
    shape: tuple[int, ...],
    reals: Levels,
    integers: Levels,
) -> Array:
    with _opened(picture, where) as image:
        image.draft(None, (2 * max(shape[1:]),) * 2)  # A large JPEG can be decoded smaller.
        upright = ImageOps.exif_transpose(image)
        if _is_deep(upright):
            name = str(picture) if isinstance(picture, File) else where
            upright = _in_8_bits(upright, reals if upright.mode == "F" else integers, name)
        return _fitted(upright, shape)


def resize(pixels: Array, shape: tuple[int, ...]) -> Array:
    """`pixels` is [channels, height, width]."""
    if shape[0] == len(pixels):
        planes = [_fitted(Image.fromarray(plane), (1, *shape[1:])) for plane in pixels]
        return np.concatenate(planes)
    return _fitted(
        Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)), shape
    )


def _is_deep(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def _span(pixels: Array) -> Levels:
    finite = pixels[np.isfinite(pixels)]
    return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)


def _in_8_bits(image: Image.Image, levels: Levels, where: str) -> Image.Image:
    """Pillow's own conversion clips to 255 instead of scaling."""
    pixels = np.asarray(image)
    low, high = _span(pixels)
    black, white = levels or integer_levels((low, high))
    step = (white - black) / 255 or 1.0
    if low < black - 3 * step or high > white + 3 * step:
        raise InputError(
            f"{where} has pixels from {low:g} to {high:g}, but those of the training images lie "
            f"in [{black:g}, {white:g}]."
        )
    scaled = np.nan_to_num((pixels - np.float64(black)) / step)
    return Image.fromarray(scaled.clip(0, 255).round().astype(np.uint8))


def _fitted(image: Image.Image, shape: tuple[int, ...]) -> Array:
    """[channels, height, width], with white behind what is transparent."""
    channels, height, width = shape
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    resized = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(resized).reshape(height, width, channels).transpose(2, 0, 1)
