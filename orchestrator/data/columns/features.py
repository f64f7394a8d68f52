"""How each kind of column becomes a model's inputs. Every field is stored as JSON."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from orchestrator.data.columns.dates import DAY, doubtful_order, read_dates, serial_seconds
from orchestrator.data.columns.keys import ABSENT, look_up, looser_key
from orchestrator.data.columns.numerals import LARGEST, cell, numbers, read_numerals
from orchestrator.data.columns.statistics import Moments
from orchestrator.data.columns.vectors import read_vectors
from orchestrator.data.io import Chunk
from orchestrator.data.io.arrays import Floats, Mask
from orchestrator.errors import InputError

_YEAR = 365.2425 * DAY
_MARKERS = (-999, -999.9, -999.25, -9999, -9999.9, -99999, -999999, -32767, -32768)
_FAR_DEVIATIONS = 20


@dataclass(frozen=True)
class Scaled:
    """Numbers, with the mean in place of one that is missing or infinite."""

    name: str
    mean: list[float]
    deviation: list[float] | None
    """None leaves the numbers as they are. Where it is 0 they become 0."""

    @staticmethod
    def statistics(
        moments: Moments, normalize: bool, width: int = 1
    ) -> tuple[list[float], list[float] | None]:
        """Return the fields `mean` and `deviation` for a column with these moments."""
        mean = np.broadcast_to(moments.mean, width).tolist()
        if not normalize:
            return mean, None
        return mean, np.broadcast_to(moments.deviation, width).tolist()

    @property
    def width(self) -> int:
        return len(self.mean)

    def encode(self, chunk: Chunk, column: str) -> Floats:
        """Return the column's inputs, of the shape [rows, width]."""
        raise NotImplementedError

    def write(self, chunk: Chunk, column: str, inputs: NDArray[np.float32]) -> None:
        inputs[:] = self.encode(chunk, column)

    def scale(self, values: Floats) -> Floats:
        """Fill in the gaps of values of the shape [rows, len(mean)], and standardize them."""
        mean = np.array(self.mean)
        is_finite = np.abs(values) <= LARGEST
        if not is_finite.all():
            values = np.where(is_finite, values, mean)
        if self.deviation is None:
            return values
        factor = np.array([1 / deviation if deviation else 0.0 for deviation in self.deviation])
        scaled: Floats = (values - mean) * factor
        return scaled.clip(-LARGEST, LARGEST)


@dataclass(frozen=True)
class Number(Scaled):
    """A number, or a boolean as 0 or 1."""

    unit: str = ""

    def encode(self, chunk: Chunk, column: str) -> Floats:
        return self.scale(self.read(chunk, column)[:, None])

    def read(self, chunk: Chunk, column: str) -> Floats:
        """Read the numbers, with NaN for a gap. Refuse a marker that training did not have."""
        values = numbers(chunk, column, unit=self.unit)
        if chunk.style.missing_numbers is None and chunk.style.format > 2 and self.deviation:
            limit = min(self.mean[0] - _FAR_DEVIATIONS * self.deviation[0], -998)
            if self.deviation[0] and (values < limit).any():
                _refuse_markers(chunk, column, (values < limit) & np.isin(values, _MARKERS))
        return values


def _refuse_markers(chunk: Chunk, column: str, cells: Mask) -> None:
    if cells.any():
        raise InputError(
            f"{cell(chunk, column, cells)} looks like a marker for a missing value, which the "
            "training rows do not have. Leave the cell empty, or train with it in data.missing."
        )


@dataclass(frozen=True)
class Vector(Scaled):
    """A list of numbers, as long in every row."""

    def encode(self, chunk: Chunk, column: str) -> Floats:
        values = np.full((len(chunk), self.width), np.nan)
        if chunk.table[column].null_count < len(chunk):
            found = read_vectors(chunk, column)
            if found is None:
                raise InputError(f"{chunk.file}: column {column!r} should hold lists of numbers.")
            flat, lengths = found
            wrong = (lengths != self.width) & (lengths > 0)
            if wrong.any():
                raise InputError(f"{cell(chunk, column, wrong)} should hold {self.width} numbers.")
            values[lengths > 0] = flat.reshape(-1, self.width)
        return self.scale(values)


@dataclass(frozen=True)
class Date(Scaled):
    """The time as a z-score, then the sine and cosine of its place in the year, week and day."""

    order: str | None = None
    clock: bool = False
    """Without times of day there are no inputs for the place in the day."""
    serial: bool = False
    """A number is a spreadsheet's count of days."""

    @property
    def width(self) -> int:
        return 7 if self.clock else 5

    def encode(self, chunk: Chunk, column: str) -> Floats:
        dates = read_dates(chunk, column)
        either = dates.in_either_order
        seconds = dates.seconds[self.order] if self.order else either
        wrong = dates.other | (np.isnan(seconds) & ~np.isnan(either))
        if self.serial:
            days = read_numerals(chunk, column).values
            is_count = np.isfinite(days)
            seconds = np.where(is_count, serial_seconds(days), seconds)
            wrong = wrong & ~is_count
        if wrong.any():
            raise InputError(
                f"{cell(chunk, column, wrong)} is not a date like the others. "
                "Write it as 2024-01-31, or list it in data.missing."
            )
        if not self.order and dates.doubtful.any():
            raise doubtful_order(cell(chunk, column, dates.doubtful))
        periods = np.array([_YEAR, 7 * DAY, DAY] if self.clock else [_YEAR, 7 * DAY])
        angles = 2 * np.pi * (seconds[:, None] % periods) / periods
        cycles = np.stack([np.sin(angles), np.cos(angles)], -1).reshape(len(chunk), self.width - 1)
        return np.hstack([self.scale(seconds[:, None]), np.nan_to_num(cycles)])


@dataclass(frozen=True)
class Category:
    """One input for each known value. An unknown value sets none."""

    name: str
    values: list[str]
    numeric: bool
    """The values are numbers, however a file spells them."""
    gaps: bool
    """Training rows had missing cells, which get a last input of their own."""

    @property
    def width(self) -> int:
        return len(self.values) + self.gaps

    def places(self, chunk: Chunk, column: str) -> NDArray[np.int64]:
        return look_up(chunk, column, self.values, self.numeric, looser_key)

    def write(self, chunk: Chunk, column: str, inputs: NDArray[np.float32]) -> None:
        """Set one of each row's `inputs`, which are all 0 before."""
        places = self.places(chunk, column)
        if self.gaps:
            places[places == ABSENT] = len(self.values)
        known = np.flatnonzero(places >= 0)
        inputs[known, places[known]] = 1


@dataclass(frozen=True)
class Ordinal(Category):
    """One input, with a code: 0 for an unknown value, and from 1 for the known ones."""

    @property
    def width(self) -> int:
        return 1

    @property
    def codes(self) -> int:
        return 1 + len(self.values) + self.gaps

    def write(self, chunk: Chunk, column: str, inputs: NDArray[np.float32]) -> None:
        places = self.places(chunk, column)
        if self.gaps:
            places[places == ABSENT] = len(self.values)
        inputs[:, 0] = np.where(places >= 0, places + 1, 0)


Feature = Number | Vector | Date | Category
FEATURES: dict[str, type[Feature]] = {
    "number": Number,
    "list": Vector,
    "date": Date,
    "category": Category,
    "ordinal": Ordinal,
}
