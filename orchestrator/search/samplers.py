"""Ray Tune's samplers, each a function of the seed, the trial's number and the scores so far.

They keep no state, so a resumed or extended sweep suggests what an unbroken one would have.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import numpy as np
from ray import tune
from ray.tune.search.variant_generator import generate_variants

from orchestrator.config.space import Dimension

Draw = dict[str, float]
"""For each key a number, or the index of a choice: Tune never looks inside the user's values."""

Space = Mapping[str, Dimension]
History = Iterable[tuple[Draw, float]]
"""Draws with their scores, lower being better."""


class Search(Protocol):
    def suggest(self, number: int, history: History) -> Draw: ...


def domain(dimension: Dimension) -> Any:
    if dimension.choice:
        return tune.choice(list(range(len(dimension.choice))))
    if dimension.randint:
        return tune.randint(dimension.randint[0], dimension.randint[1] + 1)
    assert dimension.bounds
    return (tune.uniform if dimension.uniform else tune.loguniform)(*dimension.bounds)


class RandomSearch:
    def __init__(self, space: Space, seed: int) -> None:
        self._domains = {key: domain(dimension) for key, dimension in space.items()}
        self._seed = seed

    def suggest(self, number: int, history: History) -> Draw:
        generator = np.random.default_rng([self._seed, number])
        _, draw = next(generate_variants(self._domains, random_state=generator))
        return dict(draw)


class GridSearch:
    def __init__(self, space: Space) -> None:
        self._bounds = {k: d.randint or (0, len(d.choice or ()) - 1) for k, d in space.items()}

    def suggest(self, number: int, history: History) -> Draw:
        """In the order of Tune's own grid, in which the first key by name changes fastest."""
        places = {}
        for key, (low, high) in sorted(self._bounds.items()):
            number, places[key] = divmod(number, high - low + 1)
        return {key: low + places[key] for key, (low, _) in self._bounds.items()}


class TpeSearch:
    def __init__(self, space: Space, seed: int) -> None:
        # By position, because Tune would take a / in a key for nesting.
        self._keys = list(space)
        self._domains = {str(i): domain(dimension) for i, dimension in enumerate(space.values())}
        self._seed = seed

    def suggest(self, number: int, history: History) -> Draw:
        from ray.tune.search.optuna import OptunaSearch

        seed = int(np.random.SeedSequence([self._seed, number]).generate_state(1)[0])
        space = OptunaSearch.convert_search_space(self._domains)
        searcher = OptunaSearch(space, metric="score", mode="min", seed=seed)
        for draw, score in history:
            searcher.add_evaluated_point({str(i): draw[k] for i, k in enumerate(self._keys)}, score)
        suggestion = searcher.suggest(str(number)) or {}
        return {key: suggestion[str(i)] for i, key in enumerate(self._keys)}


def open_search(name: str, space: Space, seed: int) -> Search:
    if name == "grid":
        return GridSearch(space)
    return TpeSearch(space, seed) if name == "tpe" else RandomSearch(space, seed)
