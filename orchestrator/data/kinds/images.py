"""`images`: class folders, a column of encoded images, or arrays of pixels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from orchestrator.data.io.blocks import Array, Block
from orchestrator.data.io.files import File, suffix
from orchestrator.data.kinds import image_sources, pictures
from orchestrator.data.kinds.arrays import ArraySummary, LabelledArrays
from orchestrator.data.kinds.base import Encoder, Fitted, Part, Source
from orchestrator.data.kinds.labels import LabelCoder
from orchestrator.data.kinds.numpy_files import ArrayChunk, open_arrays
from orchestrator.datainfo import DataInfo
from orchestrator.errors import DataSettingError, InputError

_SAMPLED_IMAGES = 512
_LARGEST_SHAPE = 2048 * 2048
_LARGEST_KEPT_SIDE = 512
_LARGEST_CHOSEN_SIDE = 224
_USUAL_RANGES = ((0.0, 1.0), (-1.0, 1.0), (0.0, 255.0))
_BYTE_RANGE = (0.0, 255.0)


@dataclass(frozen=True)
class Sizes:
    count: int
    sides: int
    """The sum of all heights and widths."""
    shared: tuple[int, int] | None
    """The height and the width, if all images have the same."""
    channels: int
    lowest: float = 0
    highest: float = 0
    """`lowest` and `highest` bound the pixels that are given as real numbers."""
    integers: pictures.Levels = ()
    """The lowest and the highest pixel in files and arrays of more than 8 bits."""
    byte_ranges: frozenset[pictures.Levels] = frozenset(_USUAL_RANGES)
    """The ranges whose 256 levels hold every pixel without loss."""

    @classmethod
    def of(cls, shapes: Sequence[tuple[int, ...]]) -> "Sizes":
        """Summarise the shapes of images, each as channels, height and width."""
        channels, heights, widths = zip(*shapes, strict=True)
        have_one_size = len({shape[1:] for shape in shapes}) == 1
        shared = (heights[0], widths[0]) if have_one_size else None
        return cls(len(shapes), sum(heights) + sum(widths), shared, max(channels))

    def merge(self, other: "Sizes") -> "Sizes":
        return Sizes(
            self.count + other.count,
            self.sides + other.sides,
            self.shared if self.shared == other.shared else None,
            max(self.channels, other.channels),
            min(self.lowest, other.lowest),
            max(self.highest, other.highest),
            _extremes([*self.integers, *other.integers]),
            self.byte_ranges & other.byte_ranges,
        )


@dataclass(frozen=True)
class Histogram:
    """Counts the pixels of 8 bits, as [channels, 256]."""

    counts: Array

    def merge(self, other: "Histogram") -> "Histogram":
        return Histogram(self.counts + other.counts)

    def moments(self) -> tuple[Array, Array]:
        shares = self.counts / self.counts.sum(1, keepdims=True)
        levels = np.arange(256) / 255
        mean = shares @ levels
        std = np.sqrt((shares * (levels - mean[:, None]) ** 2).sum(1))
        return mean, np.where(std > 1e-9, std, 1.0)


@dataclass(frozen=True)
class Moments:
    """Takes the place of `Histogram` for pixels that are real numbers, by channel."""

    count: int
    mean: Array
    squares: Array
    """The sum of the squared distances from the mean."""

    @classmethod
    def of(cls, planes: Array) -> "Moments":
        count = planes[0].size
        mean = np.array([plane.mean(dtype=np.float64) for plane in planes])
        variance = np.array([plane.var(dtype=np.float64) for plane in planes])
        return cls(count, mean, count * variance)

    def merge(self, other: "Moments") -> "Moments":
        count, gap = self.count + other.count, other.mean - self.mean
        between = gap**2 * (self.count * other.count / count)
        mean = self.mean + gap * (other.count / count)
        return Moments(count, mean, self.squares + other.squares + between)

    def moments(self) -> tuple[Array, Array]:
        mean, std = self.mean / 255, np.sqrt(self.squares / self.count) / 255
        return mean, np.where(std > 1e-7 * np.abs(mean), std, 1.0)


class ImagesKind(LabelledArrays):
    @property
    def _keeps_depth(self) -> bool:
        return self.format >= 3

    def open(self, source: Any, train: Source | None) -> Source:
        if _is_arrays(source):
            if train is None:
                self._refuse_columns(["target", "features"])
            return self.open_grouped(source, ["inputs"], ["labels"], is_train=train is None)
        return self._open_files(source, labelled=True, grouped=train is None)

    def open_unseen(self, source: Any, encoder: Any, labelled: bool) -> Source:
        if _is_arrays(source):
            return open_arrays(source, ["inputs"], ["labels"] if labelled else [])
        return self._open_files(source, labelled, grouped=False)

    def _open_files(self, source: Any, labelled: bool, grouped: bool) -> Source:
        found = image_sources.list_images(source) if isinstance(source, str) else []
        if not found:
            return image_sources.open_column(source, self.config, labelled, grouped)
        if grouped:
            image_sources.refuse_split_folders(str(File(source)), found)
            self._refuse_columns(["target", "features", "group"])
        sample = self.sample_rows and min(self.sample_rows, _SAMPLED_IMAGES)
        return image_sources.open_files(str(File(source)), found, sample)

    def _refuse_columns(self, keys: Sequence[str]) -> None:
        if given := [key for key in keys if getattr(self.config, key)]:
            raise DataSettingError(
                f"data.{given[0]} would have no effect: the images are not in a table."
            )

    def sample(self, source: Source, rows: int) -> tuple[Sequence[Part], bool]:
        rows = min(rows, _SAMPLED_IMAGES)
        first = source.parts[0]
        if not isinstance(first, image_sources.ImageFiles):
            return super().sample(source, rows)
        return source.parts, len(first.files) < rows  # Opening has thinned out each class.

    def survey(self, chunk: ArrayChunk) -> ArraySummary:
        is_encoded = chunk.arrays["inputs"].dtype == object
        sizes = self._survey_encoded(chunk) if is_encoded else self._survey_pixels(chunk)
        return ArraySummary.of(chunk, sizes, same_shape=False)

    def _survey_encoded(self, chunk: ArrayChunk) -> Sizes:
        infos = [
            pictures.image_info(image, chunk.where(row), self._keeps_depth)
            for row, image in enumerate(chunk.arrays["inputs"])
        ]
        sizes = Sizes.of([info.shape for info in infos])
        reals = _extremes([level for info in infos for level in info.reals])
        integers = _extremes([level for info in infos for level in info.integers])
        if reals:
            sizes = replace(sizes, lowest=reals[0], highest=reals[1])
        if reals or integers:
            sizes = replace(sizes, integers=integers, byte_ranges=frozenset())
        return sizes

    def _survey_pixels(self, chunk: ArrayChunk) -> Sizes:
        pixels = chunk.arrays["inputs"]
        sizes = Sizes.of([_channels_first(chunk).shape[1:]] * len(chunk))
        chunk.refuse(~np.isfinite(pixels), "a pixel is not a finite number.")
        if pixels.dtype.kind == "f":
            exact = frozenset(span for span in _USUAL_RANGES if _are_byte_levels(pixels, span))
            return replace(sizes, lowest=pixels.min(), highest=pixels.max(), byte_ranges=exact)
        if pixels.dtype.kind in "iu" and pixels.dtype != np.uint8 and self._keeps_depth:
            return replace(sizes, integers=(float(pixels.min()), float(pixels.max())))
        return sizes

    def measure(self, chunk: ArrayChunk, whole: ArraySummary) -> ArraySummary:
        config = self.config
        if not config.normalize or (config.mean and config.std):
            return ArraySummary.of(chunk, None, same_shape=False)
        planes = self._reader(whole.inputs).pixels(chunk).swapaxes(0, 1)
        if planes.dtype != np.uint8:
            return ArraySummary.of(chunk, Moments.of(planes), same_shape=False)
        histogram = Histogram(np.stack([np.bincount(p.ravel(), minlength=256) for p in planes]))
        return ArraySummary.of(chunk, histogram, same_shape=False)

    def fit(self, whole: ArraySummary, train: ArraySummary) -> Fitted:
        reader = self._reader(whole.inputs)
        if train.labels and train.labels.shape:
            raise InputError(f"{train.file} needs one label for each image.")
        labels = LabelCoder.fit(train.labels, "classification") if train.labels else None
        channels, height, width = reader.shape
        mean, std = train.inputs.moments() if train.inputs else (0.0, 1.0)
        encoder = ImageEncoder(
            reader,
            _per_channel(self.config.mean or mean, channels, "mean"),
            _per_channel(self.config.std or std, channels, "std"),
            labels,
        )
        notes = []
        if not self.config.shape and whole.inputs.shared != (height, width):
            notes.append(
                f"The images are resized to {height} x {width}; data.shape sets another size."
            )
        columns = [("inputs", f"images, shape {list(reader.shape)}")]
        if labels:
            columns.append(("labels", str(labels)))
        return Fitted(encoder, notes, columns)

    def _reader(self, sizes: Sizes) -> "PixelReader":
        shape = self._shape(sizes)
        levels = _real_levels(sizes)
        integers = pictures.integer_levels(sizes.integers) if sizes.integers else ()
        fits_bytes = levels in sizes.byte_ranges and integers in ((), _BYTE_RANGE)
        return PixelReader(shape, levels, integers, deep=self._keeps_depth and not fits_bytes)

    def _shape(self, sizes: Sizes) -> tuple[int, ...]:
        size = self.config.shape or _default_size(sizes)
        shape = tuple(size) if len(size) == 3 else (sizes.channels, *size)
        if len(shape) != 3 or shape[0] not in (1, 3, sizes.channels):
            raise DataSettingError(
                "data.shape of images should be [height, width] or [channels, height, width] with "
                f"1 or 3 channels, not {list(size)}."
            )
        if shape[1] * shape[2] > _LARGEST_SHAPE:
            raise DataSettingError(f"data.shape is above the limit of {_LARGEST_SHAPE:,} pixels.")
        return shape


def _default_size(sizes: Sizes) -> tuple[int, int]:
    """Keep a size that all images share, or else choose a square of about their mean side."""
    if sizes.shared and max(sizes.shared) <= _LARGEST_KEPT_SIDE:
        return sizes.shared
    mean_side = sizes.sides / sizes.count / 2
    multiple_of_8 = max(1, round(mean_side / 8)) * 8
    side = min(_LARGEST_CHOSEN_SIDE, multiple_of_8)
    return side, side


def _real_levels(sizes: Sizes) -> pictures.Levels:
    """Choose black and white: the first usual range that holds the pixels, or their own."""
    for black, white in _USUAL_RANGES:
        if black - 0.01 <= sizes.lowest and sizes.highest <= white + 0.01:
            return black, white
    return float(sizes.lowest), float(sizes.highest)


@dataclass(frozen=True)
class PixelReader:
    shape: tuple[int, ...]
    levels: tuple[float, ...]
    """Black and white, where pixels are real numbers."""
    integers: pictures.Levels = ()
    """The same for integers of more than 8 bits, if training had any."""
    deep: bool = False
    """Whether 8 bits would lose something of the training images."""

    def pixels(self, chunk: ArrayChunk) -> Array:
        """Read [rows, channels, height, width] from 0 to 255: float32 if `deep`, else uint8."""
        inputs = chunk.arrays["inputs"]
        if inputs.dtype == object:
            decode = pictures.decode_deep if self.deep else pictures.decode
            decoded = [
                decode(image, chunk.where(row), self.shape, self.levels, self._integer_levels)
                for row, image in enumerate(inputs)
            ]
            return np.stack(decoded)
        pixels = self._as_reals(chunk) if self.deep else self._as_bytes(chunk)
        if pixels.shape[1:] == self.shape:
            return pixels
        given, wanted = pixels.shape[1], self.shape[0]
        is_convertible = given <= 4 and wanted in (1, 3)
        if given != wanted and not is_convertible:
            raise InputError(f"{chunk.file} has {given} channels, not {wanted}.")
        resize = pictures.resize_deep if self.deep else pictures.resize
        return np.stack([resize(image, self.shape) for image in pixels])

    @property
    def _integer_levels(self) -> pictures.Levels:
        """The levels of integers. Reals in their own units, as in a CT scan, may come as such."""
        has_own_units = self.deep and self.levels not in _USUAL_RANGES
        return self.integers or (self.levels if has_own_units else ())

    def _as_reals(self, chunk: ArrayChunk) -> Array:
        pixels = _channels_first(chunk)
        chunk.refuse(~np.isfinite(pixels), "a pixel is not a finite number.")
        if pixels.dtype.kind in "fb":
            levels = self.levels
        elif pixels.dtype == np.uint8:
            levels = _BYTE_RANGE
        else:
            levels = self._integer_levels or _BYTE_RANGE
        return np.stack(
            [pictures.scaled(image, levels, chunk.where(row)) for row, image in enumerate(pixels)]
        )

    def _as_bytes(self, chunk: ArrayChunk) -> Array:
        pixels = _channels_first(chunk)
        if pixels.dtype.kind in "fb":
            black, white = self.levels
            pixels = ((pixels - np.float32(black)) * (255 / (white - black))).round()
            chunk.refuse(
                ~((pixels >= -3) & (pixels <= 258)), f"a pixel is not in {list(self.levels)}."
            )
            pixels = pixels.clip(0, 255)
        chunk.refuse(
            (pixels < 0) | (pixels > 255), "a pixel is not in [0, 255], as in the training images."
        )
        return pixels.astype(np.uint8, copy=False)


@dataclass(frozen=True)
class ImageEncoder(Encoder):
    reader: PixelReader
    mean: tuple[float, ...]
    std: tuple[float, ...]
    labels: LabelCoder | None

    @property
    def info(self) -> DataInfo:
        shape = self.reader.shape
        info = DataInfo(kind="images", input_shape=shape, pixel_mean=self.mean, pixel_std=self.std)
        return self.labels.describe(info) if self.labels else info

    @property
    def input_bytes(self) -> int:
        return 4 if self.reader.deep else 1

    def encode(self, chunk: ArrayChunk, labelled: bool) -> Block:
        block = {"inputs": self.reader.pixels(chunk)}
        if labelled and self.labels:
            if "labels" not in chunk.arrays:
                raise InputError(f"{chunk.file} has no labels: no class folders, column or array.")
            block["labels"] = self.labels.encode(chunk)
        return block


def _is_arrays(source: Any) -> bool:
    if isinstance(source, str):
        return suffix(source) in ("npz", "npy")
    return not hasattr(source, "columns")


def _extremes(values: list[float]) -> pictures.Levels:
    return (min(values), max(values)) if values else ()


def _are_byte_levels(pixels: Array, levels: pictures.Levels) -> bool:
    """Tell whether reals are just the 256 levels from black to white, up to float32's error."""
    black, white = levels
    for some in (pixels[:1], pixels):  # The first image spares most of the work, if they are not.
        steps = (some - np.float32(black)) * np.float32(255 / (white - black))
        if np.abs(steps - steps.round()).max() > 1e-4:
            return False
    # Tiny numbers are all close to one level.
    return bool(np.ptp(steps) > 0.5 or pixels.min() == pixels.max())


def _channels_first(chunk: ArrayChunk) -> Array:
    pixels = chunk.arrays["inputs"]
    if pixels.ndim not in (3, 4) or pixels.dtype.kind in "US":
        raise InputError(
            f"{chunk.file}: images should be numbers of shape [rows, height, width], with or "
            f"without an axis of channels, not {pixels.dtype} with {pixels.ndim} axes."
        )
    if pixels.ndim == 3:
        return pixels[:, None]
    return pixels.transpose(0, 3, 1, 2) if pixels.shape[3] < pixels.shape[1] else pixels


def _per_channel(values: Any, channels: int, key: str) -> tuple[float, ...]:
    if np.size(values) not in (1, channels):
        raise DataSettingError(
            f"data.{key} has {len(values)} values for images of {channels} channels."
        )
    return tuple(np.broadcast_to(values, channels).tolist())
