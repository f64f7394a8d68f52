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
"""Seeds the generators for the item at a position."""


class _Generator(NamedTuple):
    seed: Callable[[int], Any]
    draw: Callable[[], float]


_GENERATORS = (
    _Generator(random.seed, random.random),
    _Generator(np.random.seed, np.random.random),
    _Generator(
        torch.default_generator.manual_seed,
        lambda: torch.rand((), dtype=torch.float64, device="cpu").item(),
    ),
)


def reseed(*numbers: int) -> None:
    _seed(_by_seed_sequence(numbers), range(len(_GENERATORS)))


def draws(make: Callable[[], T]) -> tuple[T, bool]:
    """Call `make` with a fixed seed. Return its result, and whether it drew a random number."""
    untouched = [_first_draw(number, 0) for number in range(len(_GENERATORS))]
    _seed([0] * len(_GENERATORS), range(len(_GENERATORS)))
    made = make()
    return made, [generator.draw() for generator in _GENERATORS] != untouched


class ItemSeeds:
    """Seeds, for each item, only those global generators that the items draw from.

    Seeding costs more than a simple item. The batch in which the items first draw from another
    generator is made again.
    """

    def __init__(self, format: int) -> None:
        self._derive_seeds = _by_seed_sequence if format == 1 else _by_hash
        self._used: list[int] = []

    def seed_all(self, *numbers: int) -> None:
        _seed(self._derive_seeds(numbers), range(len(_GENERATORS)))

    def make(self, items: Callable[[Seed | None], T], numbers: Sequence[int]) -> T:
        """Call `items` with a function that seeds each item, or None if none needs a seed."""

        def seed(position: int) -> None:
            _seed(self._derive_seeds((*numbers, position, 1)), self._used)

        # The others are seeded by the epoch, so code that reads `initial_seed` sees it change.
        epoch_seeds = self._derive_seeds(tuple(numbers))
        while True:
            unused = [index for index in range(len(_GENERATORS)) if index not in self._used]
            expected = {index: _first_draw(index, epoch_seeds[index]) for index in unused}
            _seed(epoch_seeds, unused)
            made = items(seed if self._used else None)
            drawn_from = [index for index in unused if _GENERATORS[index].draw() != expected[index]]
            if not drawn_from:
                return made
            self._used += drawn_from


def _seed(seeds: Sequence[int], generators: Iterable[int]) -> None:
    for number in generators:
        _GENERATORS[number].seed(seeds[number])


def _by_seed_sequence(numbers: Sequence[int]) -> Sequence[int]:
    return list(np.random.SeedSequence([n % 2**64 for n in numbers]).generate_state(3).tolist())


def _by_hash(numbers: Sequence[int]) -> Sequence[int]:
    """Derive three seeds, ten times as fast as `_by_seed_sequence`, which format 1 uses."""
    return struct.unpack("<3I", hashlib.blake2b(repr(numbers).encode(), digest_size=12).digest())


@lru_cache(maxsize=12)
def _first_draw(generator: int, seed: int) -> float:
    _GENERATORS[generator].seed(seed)
    return _GENERATORS[generator].draw()
