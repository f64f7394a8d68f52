"""Single images as pixels, from files, encoded bytes or arrays."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from orchestrator.data.io.blocks import Array
from orchestrator.data.io.files import File
from orchestrator.data.kinds import deep_pixels
from orchestrator.errors import InputError

MAX_PIXELS = 150_000_000
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
_GREY_MODES = ("1", "L", "LA", "La", "I", "I;16", "I;16B", "I;16L", "F")
_ORIENTATION = 0x0112

Levels = tuple[float, ...]
"""Black and white."""


@contextlib.contextmanager
def _opened(picture: File | bytes | None, where: str) -> Iterator[tuple[Image.Image, bytes, str]]:
    """The image, the file's content, and its name for a message."""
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
        yield image, picture or b"", where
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


def image_info(picture: File | bytes | None, where: str, deep_colour: bool = True) -> ImageInfo:
    """Without `deep_colour`, a colour file counts as one of 8 bits."""
    with _opened(picture, where) as (image, content, name):
        is_deep = deep_pixels.is_deep_grey(image)
        if deep_colour and deep_pixels.is_deep_colour(image):
            pixels, _ = deep_pixels.read(image, content, name)
            channels, height, width = pixels.shape
            return ImageInfo((channels, height, width), (), _span(pixels))
        width, height = image.size
        if image.format != "TIFF" and image.getexif().get(_ORIENTATION) in (5, 6, 7, 8):
            width, height = height, width  # Pillow has turned a TIFF already.
        shape = (1 if image.mode in _GREY_MODES else 3, height, width)
        span = _span(np.asarray(image)) if is_deep else ()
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
    """As uint8."""
    with _opened(picture, where) as (image, _, name):
        upright = _upright(image, shape)
        if deep_pixels.is_deep_grey(upright):
            upright = _in_8_bits(upright, reals if upright.mode == "F" else integers, name)
        return _fitted(upright, shape)


def decode_deep(
    picture: File | bytes | None,
    where: str,
    shape: tuple[int, ...],
    reals: Levels,
    integers: Levels,
) -> Array:
    """As float32, on the same scale."""
    with _opened(picture, where) as (image, content, name):
        if not (deep_pixels.is_deep_grey(image) or deep_pixels.is_deep_colour(image)):
            return _fitted(_upright(image, shape), shape).astype(np.float32)
        pixels, opacity = deep_pixels.read(image, content, name)
    levels = reals if pixels.dtype.kind == "f" else integers or integer_levels(_span(pixels))
    return deep_pixels.fitted(scaled(pixels, levels, name), shape, opacity)


def scaled(pixels: Array, levels: Levels, where: str) -> Array:
    """With black at 0 and white at `WHITE`. Nothing is clipped, but other units are refused."""
    (low, high), (black, white) = _span(pixels), levels
    width = white - black or 1.0
    if low < black - width or high > white + width:
        raise _out_of_range(where, (low, high), levels)
    finite = np.nan_to_num(pixels.astype(np.float64), nan=black, posinf=white, neginf=black)
    return np.asarray((finite - black) * (deep_pixels.WHITE / width), np.float32)


def resize(pixels: Array, shape: tuple[int, ...]) -> Array:
    """`pixels` is [channels, height, width]."""
    if shape[0] == len(pixels):
        planes = [_fitted(Image.fromarray(plane), (1, *shape[1:])) for plane in pixels]
        return np.concatenate(planes)
    return _fitted(
        Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0)), shape
    )


def _upright(image: Image.Image, shape: tuple[int, ...]) -> Image.Image:
    image.draft(None, (2 * max(shape[1:]),) * 2)  # A large JPEG can be decoded smaller.
    return ImageOps.exif_transpose(image)


def _out_of_range(where: str, span: Levels, levels: Levels) -> InputError:
    return InputError(
        f"{where} has pixels from {span[0]:g} to {span[1]:g}, but those of the training images "
        f"lie in [{levels[0]:g}, {levels[1]:g}]."
    )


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
        raise _out_of_range(where, (low, high), (black, white))
    steps = np.nan_to_num((pixels - np.float64(black)) / step)
    return Image.fromarray(steps.clip(0, 255).round().astype(np.uint8))


def _fitted(image: Image.Image, shape: tuple[int, ...]) -> Array:
    """[channels, height, width], with white behind what is transparent."""
    channels, height, width = shape
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    resized = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(resized).reshape(height, width, channels).transpose(2, 0, 1)
