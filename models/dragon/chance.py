"""Random numbers that do not depend on how a batch is cut over workers and micro-batches."""

import zlib
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Chance:
    """The draws of one batch. Each `purpose` has a stream of its own."""

    seed: int
    places: range
    """Where the rows at hand lie in the whole batch."""
    device: torch.device

    def integer(self, purpose: str, low: int, high: int) -> int:
        """One of low..high, both included, for the whole batch."""
        return int(self._stream(purpose).integers(low, high, endpoint=True))

    def shared_normal(self, purpose: str, *shape: int) -> Tensor:
        """[*shape], for the whole batch."""
        return self._tensor(self._stream(purpose).standard_normal(shape))

    def uniform(self, purpose: str, *shape: int) -> Tensor:
        """[rows, *shape] in [0, 1]."""
        draws = self._stream(purpose).random((self.places.stop, *shape))
        return self._tensor(draws[self.places.start :])

    def normal(self, purpose: str, *shape: int) -> Tensor:
        """[rows, *shape]."""
        draws = self._stream(purpose).standard_normal((self.places.stop, *shape))
        return self._tensor(draws[self.places.start :])

    def _stream(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng([self.seed % 2**64, zlib.crc32(purpose.encode())])

    def _tensor(self, draws: np.ndarray) -> Tensor:
        return torch.from_numpy(draws).float().to(self.device, non_blocking=True)
