"""The random numbers that the user's data code draws. An item's follow from its position."""

import hashlib
import random
import struct
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

T = TypeVar("T")
Seed = Callable[[int], None]
"""Seeds for the item at a position."""


class _Generator(NamedTuple):
    seed: Callable[[int], Any]
    draw: Callable[[], float]


_GLOBAL = (
    _Generator(random.seed, random.random),
    _Generator(np.random.seed, np.random.random),
    _Generator(
        torch.default_generator.manual_seed,
        lambda: torch.rand((), dtype=torch.float64, device="cpu").item(),
    ),
)


def reseed(*numbers: int) -> None:
    _seed(_by_seed_sequence(numbers), range(len(_GLOBAL)))


def draws(make: Callable[[], T]) -> tuple[T, bool]:
    """What `make` gives with a fixed seed, and whether it drew from a global generator."""
    untouched = [_first_draw(number, 0) for number in range(len(_GLOBAL))]
    _seed([0] * len(_GLOBAL), range(len(_GLOBAL)))
    made = make()
    return made, [generator.draw() for generator in _GLOBAL] != untouched


class ItemSeeds:
    """Seeding costs more than a simple item, so it is done only for the generators that the items
    draw from. The batch in which they first draw from one is made again.
    """

    def __init__(self, format: int) -> None:
        self._words = _by_seed_sequence if format == 1 else _by_hash
        self._used: list[int] = []

    def seed_all(self, *numbers: int) -> None:
        _seed(self._words(numbers), range(len(_GLOBAL)))

    def make(self, items: Callable[[Seed | None], T], numbers: Sequence[int]) -> T:
        """`items` gets None if they need no seeds."""

        def seed(position: int) -> None:
            _seed(self._words((*numbers, position, 1)), self._used)

        for_epoch = self._words(tuple(numbers))  # Code that reads `initial_seed` sees it change.
        while True:
            idle = (n for n in range(len(_GLOBAL)) if n not in self._used)
            unused = {n: _first_draw(n, for_epoch[n]) for n in idle}
            _seed(for_epoch, unused)
            made = items(seed if self._used else None)
            if not (drawn := [n for n, first in unused.items() if _GLOBAL[n].draw() != first]):
                return made
            self._used += drawn


def _seed(words: Sequence[int], generators: Iterable[int]) -> None:
    for number in generators:
        _GLOBAL[number].seed(words[number])


def _by_seed_sequence(numbers: Sequence[int]) -> Sequence[int]:
    return list(np.random.SeedSequence([n % 2**64 for n in numbers]).generate_state(3).tolist())


def _by_hash(numbers: Sequence[int]) -> Sequence[int]:
    """Ten times as fast."""
    return struct.unpack("<3I", hashlib.blake2b(repr(numbers).encode(), digest_size=12).digest())


@lru_cache(maxsize=12)
def _first_draw(generator: int, seed: int) -> float:
    _GLOBAL[generator].seed(seed)
    return _GLOBAL[generator].draw()
