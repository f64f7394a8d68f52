"""Single images as pixels, from files, encoded bytes or arrays.

An image is "deep" if it has more than 8 bits for a value. Such pixels are read whole, and resized
as real numbers.
"""

import contextlib
import io
import sys
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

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
"""The values of black and of white."""

WHITE = 255
"""Deep pixels keep the scale of 8 bits, so that a batch is scaled alike however it is stored."""

_BITS_PER_SAMPLE = 258
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_SWAPPED_BYTE_ORDER = {
    "16B": "16L",
    "16L": "16B",
    "16N": "16B" if sys.byteorder == "little" else "16L",
}


@contextlib.contextmanager
def _opened(picture: File | bytes | None, where: str) -> Iterator[tuple[Image.Image, bytes, str]]:
    """Yield the image, the file's content, and its name for a message."""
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
    """Read an image's shape and range. Without `deep_colour`, colour counts as 8 bits."""
    with _opened(picture, where) as (image, content, name):
        is_deep = _is_deep_grey(image)
        if deep_colour and _is_deep_colour(image):
            pixels, _ = _read_deep(image, content, name)
            channels, height, width = pixels.shape
            return ImageInfo((channels, height, width), (), _pixel_range(pixels))
        width, height = image.size
        if image.format != "TIFF" and image.getexif().get(_ORIENTATION) in (5, 6, 7, 8):
            width, height = height, width  # Pillow has turned a TIFF already.
        shape = (1 if image.mode in _GREY_MODES else 3, height, width)
        span = _pixel_range(np.asarray(image)) if is_deep else ()
        if image.mode == "F":
            return ImageInfo(shape, reals=span, integers=())
        return ImageInfo(shape, reals=(), integers=span)


def integer_levels(span: Levels) -> Levels:
    """Guess black and white. Cameras and programs store 8 or 12 bits in files of 16 or 32."""
    lowest, highest = span
    for bits in (8, 12, 16):
        white = 2.0**bits - 1
        if lowest >= 0 and highest <= white:
            return 0.0, white
    return span


def decode(
    picture: File | bytes | None,
    where: str,
    shape: tuple[int, ...],
    reals: Levels,
    integers: Levels,
) -> Array:
    """Decode an image to uint8 pixels of the given shape."""
    with _opened(picture, where) as (image, _, name):
        upright = _upright(image, shape)
        if _is_deep_grey(upright):
            upright = _in_8_bits(upright, reals if upright.mode == "F" else integers, name)
        return _resized(upright, shape)


def decode_deep(
    picture: File | bytes | None,
    where: str,
    shape: tuple[int, ...],
    reals: Levels,
    integers: Levels,
) -> Array:
    """Decode an image to float32 pixels of the given shape, from 0 to `WHITE`."""
    with _opened(picture, where) as (image, content, name):
        if not (_is_deep_grey(image) or _is_deep_colour(image)):
            return _resized(_upright(image, shape), shape).astype(np.float32)
        pixels, opacity = _read_deep(image, content, name)
    is_real = pixels.dtype.kind == "f"
    levels = reals if is_real else integers or integer_levels(_pixel_range(pixels))
    return resize_deep(scaled(pixels, levels, name), shape, opacity)


def scaled(pixels: Array, levels: Levels, where: str) -> Array:
    """Put black at 0 and white at `WHITE`. Nothing is clipped, but other units are refused."""
    low, high = _pixel_range(pixels)
    black, white = levels
    width = white - black or 1.0
    if low < black - width or high > white + width:
        raise _out_of_range(where, (low, high), levels)
    finite = np.nan_to_num(pixels.astype(np.float64), nan=black, posinf=white, neginf=black)
    return np.asarray((finite - black) * (WHITE / width), np.float32)


def resize(pixels: Array, shape: tuple[int, ...]) -> Array:
    """Resize uint8 pixels of [channels, height, width], and convert their channels if need be."""
    if shape[0] == len(pixels):
        planes = [_resized(Image.fromarray(plane), (1, *shape[1:])) for plane in pixels]
        return np.concatenate(planes)
    return _resized(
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


def _pixel_range(pixels: Array) -> Levels:
    finite = pixels[np.isfinite(pixels)]
    return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)


def _in_8_bits(image: Image.Image, levels: Levels, where: str) -> Image.Image:
    """Scale a deep image to 8 bits. Pillow's own conversion would clip it to 255."""
    pixels = np.asarray(image)
    low, high = _pixel_range(pixels)
    black, white = levels or integer_levels((low, high))
    step = (white - black) / 255 or 1.0
    if low < black - 3 * step or high > white + 3 * step:
        raise _out_of_range(where, (low, high), (black, white))
    steps = np.nan_to_num((pixels - np.float64(black)) / step)
    return Image.fromarray(steps.clip(0, 255).round().astype(np.uint8))


def _resized(image: Image.Image, shape: tuple[int, ...]) -> Array:
    """Convert an image to [channels, height, width], with white behind what is transparent."""
    channels, height, width = shape
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    resized = image.resize((width, height), Image.Resampling.BILINEAR)
    return np.asarray(resized).reshape(height, width, channels).transpose(2, 0, 1)


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode.startswith("I") or image.mode == "F"


def _is_deep_colour(image: Any) -> bool:
    """Judge a file before it is loaded: Pillow has no mode for these, and drops the low bytes."""
    if _is_deep_grey(image):
        return False
    if image.format == "TIFF":
        return bool(np.max(image.tag_v2.get(_BITS_PER_SAMPLE, 1)) > 8)
    if image.format == "PPM":
        arguments = image.tile[0][3]
        return isinstance(arguments, tuple) and arguments[-1] > 255
    return image.format == "PNG" and ";16" in _raw_mode(image.tile[0])


def _read_deep(image: Image.Image, content: bytes, where: str) -> tuple[Array, Array | None]:
    """Return a deep file's upright pixels as [channels, height, width], and its opacity."""
    if _is_deep_grey(image):
        return np.asarray(ImageOps.exif_transpose(image))[None], None
    raw_mode = _raw_mode(getattr(image, "tile")[0])  # noqa: B009
    layout, _, order = raw_mode.partition(";")
    if layout not in ("LA", "RGB", "RGBA", "RGBX") or order not in _SWAPPED_BYTE_ORDER:
        raise InputError(
            f"{where} has colours of more than 8 bits, in a form that cannot be read whole. Save "
            "it as an RGB PNG of 16 bits, or in an .npz."
        )
    if layout == "LA":  # Its four bytes fill four bands.
        both = _decoded_as(content, "RGBA")
        high, low = both[0::2], both[1::2]
    else:
        high = _decoded_as(content, raw_mode)
        low = _decoded_as(content, f"{layout};{_SWAPPED_BYTE_ORDER[order]}")
    pixels = high.astype(np.uint16) << 8 | low
    return (pixels[:-1], pixels[-1] / 65535) if "A" in layout else (pixels, None)


def resize_deep(pixels: Array, shape: tuple[int, ...], opacity: Array | None = None) -> Array:
    """Resize real pixels of [channels, height, width], and convert their channels if need be."""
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


def _decoded_as(content: bytes, raw_mode: str) -> Array:
    """Decode the file as if its bytes were laid out as in `raw_mode`."""
    image: Any = Image.open(io.BytesIO(content))
    image.tile = [
        tile._replace(args=(raw_mode, *tile[3][1:]) if isinstance(tile[3], tuple) else raw_mode)
        for tile in image.tile
    ]
    return np.asarray(ImageOps.exif_transpose(image)).transpose(2, 0, 1)
