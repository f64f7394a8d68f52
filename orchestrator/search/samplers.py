"""Ray Tune's samplers, each a function of the seed, the trial's number and the scores so far.

They keep no state, so a resumed or extended sweep suggests what an unbroken one would have.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from orchestrator.config.space import Dimension

Draw = dict[str, float]
"""For each key a number, or the index of a choice: Tune never looks inside the user's values."""

Space = Mapping[str, Dimension]
History = Iterable[tuple[Draw, float]]
"""Draws with their scores, lower being better."""

_RANDOM_TRIALS = 10
"""Optuna's own start, before it fits anything."""
_MOST_DRAWS = 30


class Search(Protocol):
    def suggest(self, number: int, history: History, running: Sequence[Draw] = ()) -> Draw: ...


def domain(dimension: Dimension) -> Any:
    from ray import tune  # Not before a sweep needs it: `--in-process` loads no Ray.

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

    def suggest(self, number: int, history: History, running: Sequence[Draw] = ()) -> Draw:
        from ray.tune.search.variant_generator import generate_variants

        generator = np.random.default_rng([self._seed, number])
        _, draw = next(generate_variants(self._domains, random_state=generator))
        return dict(draw)


class GridSearch:
    def __init__(self, space: Space) -> None:
        self._bounds = {k: d.randint or (0, len(d.choice or ()) - 1) for k, d in space.items()}

    def suggest(self, number: int, history: History, running: Sequence[Draw] = ()) -> Draw:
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

    def suggest(self, number: int, history: History, running: Sequence[Draw] = ()) -> Draw:
        """Running trials count as poor ones (a "constant liar"), and none is drawn again."""
        known = list(history)
        if len(known) >= _RANDOM_TRIALS:
            known += [(draw, math.inf) for draw in running]
        seeds = np.random.SeedSequence([self._seed, number]).generate_state(_MOST_DRAWS)
        for tries, seed in enumerate(seeds.tolist()):
            # With no history TPE draws at random.
            if (draw := self._draw(number, known if tries < 3 else [], seed)) not in running:
                break
        return draw

    def _draw(self, number: int, history: History, seed: int) -> Draw:
        from ray.tune.search.optuna import OptunaSearch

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
