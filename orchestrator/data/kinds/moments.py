"""Means and deviations that can be gathered piece by piece."""

from dataclasses import dataclass

import numpy as np

from orchestrator.data.io.blocks import Array


@dataclass(frozen=True)
class Moments:
    """Of each column's finite values."""

    count: Array
    mean: Array
    squares: Array
    """The sum of squared distances from the mean."""
    gaps: Array
    """The values that were not finite."""

    @classmethod
    def of(cls, values: Array) -> "Moments":
        """`values` is [rows, columns]."""
        finite = np.isfinite(values)
        count = finite.sum(0)
        values = np.where(finite, values, 0).astype(np.float64)
        mean = values.sum(0) / np.maximum(count, 1)
        return cls(count, mean, np.square((values - mean) * finite).sum(0), len(values) - count)

    def merge(self, other: "Moments") -> "Moments":
        count = self.count + other.count
        weight, step = other.count / np.maximum(count, 1), other.mean - self.mean
        squares = self.squares + other.squares + step**2 * self.count * weight
        return Moments(count, self.mean + step * weight, squares, self.gaps + other.gaps)

    @property
    def std(self) -> Array:
        """1 for a constant column, which scaling then turns into 0."""
        std = np.sqrt(self.squares / np.maximum(self.count, 1))
        return np.where(std > 1e-12 * np.abs(self.mean), std, 1.0)
