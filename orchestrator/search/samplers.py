"""Samplers, each a function of the seed, the trial's number and the scores so far.

They keep no state, so a resumed or extended sweep suggests what an unbroken one would have.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from orchestrator.config.space import (
    Dimension,
    Draw,
    Space,
    active_draw,
    conditional_branches,
    count_combinations,
    space_size,
)


class Observation(NamedTuple):
    draw: Draw
    costs: tuple[float, ...]
    """There is one cost for each objective, and lower is better."""
    status: str = "completed"
    source: int = 0
    """Earlier sweeps count from 1. Their draws may lack keys, and lie outside the bounds."""


History = Iterable[Observation]


class Sampler(Protocol):
    def suggest(self, number: int, history: History, running: Sequence[Draw] = ()) -> Draw: ...


class RandomSearch:
    """It draws what Tune's own samplers do from the same generator, without importing Ray."""

    def __init__(self, space: Space, seed: int) -> None:
        self._space, self._seed = space, seed

    def suggest(self, number: int, history: History, running: Sequence[Draw] = ()) -> Draw:
        return active_draw(self._space, self.for_all_keys(number))

    def for_all_keys(self, number: int) -> Draw:
        generator = np.random.default_rng([self._seed, number])
        return {key: sample(dimension, generator) for key, dimension in self._space.items()}


def sample(dimension: Dimension, generator: np.random.Generator) -> float:
    if dimension.choice and (places := dimension.places):
        return places[int(generator.integers(len(places)))]
    assert dimension.bounds
    low, high = dimension.bounds
    if dimension.uniform:
        return float(generator.uniform(low, high))
    if dimension.randint:
        return int(generator.integers(int(low), int(high) + 1))
    if dimension.lograndint:
        return int(np.exp(generator.uniform(np.log(low), np.log(high + 1))))
    return float(np.exp(generator.uniform(np.log(low), np.log(high))))


class GridSearch:
    def __init__(self, space: Space) -> None:
        self._space, self._branches = space, list(conditional_branches(space))

    def suggest(self, number: int, history: History, running: Sequence[Draw] = ()) -> Draw:
        """Return a point in Tune's order, in which the first key by name changes fastest."""
        for fixed, free in self._branches:
            size = count_combinations(self._space, free)
            if number >= size:
                number -= int(size)
                continue
            draw = dict(fixed)
            for key in sorted(free):
                number, index = divmod(number, int(count_combinations(self._space, [key])))
                draw[key] = (self._space[key].places or ())[index]
            return active_draw(self._space, draw)
        raise IndexError("The grid has no such point.")

    def untried(self, tried: Iterable[Draw]) -> Iterator[Draw]:
        """Yield the points that are not among `tried`, in the grid's order."""
        seen = {frozenset(draw.items()) for draw in tried}
        for number in range(int(space_size(self._space))):
            draw = self.suggest(number, ())
            if frozenset(draw.items()) not in seen:
                yield draw
