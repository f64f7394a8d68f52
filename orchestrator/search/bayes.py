"""`search: bayes`: a Gaussian process on the ranks of all trials, stopped and running ones too.

Like the other samplers it is a function of the seed, the trial's number and the scores so far.
"""

from collections.abc import Sequence

import numpy as np
from scipy import special
from threadpoolctl import ThreadpoolController

from orchestrator.config.space import Draw, Space
from orchestrator.search.gaussian_process import GaussianProcess
from orchestrator.search.samplers import GridSearch, History, Observation
from orchestrator.search.unit_cube import Points, UnitCube

_RANDOM_TRIALS = 8
_RANDOM_SHARE = 0.2
_MOST_FITTED = 120
_CANDIDATES = 300
_LEADERS = 5
_DEVIATIONS = (1.0, 4.0, 6.0)
"""Each suggestion takes one. The low one closes in on an optimum, and the others look further."""
_MOST_DRAWS = 100
_SPREADS = (0.2, 0.1)
"""Candidates are drawn around the leaders in two rounds, the second one closer."""
_WEIGHT_OF_SUM = 0.05
"""Several metrics count by the worst weighted rank, and their sum breaks near ties."""


class BayesSearch:
    def __init__(self, space: Space, seed: int, allows_near_copies: bool = False) -> None:
        self._space, self._cube, self._seed = space, UnitCube(space), seed
        self._allows_near_copies = allows_near_copies
        self._threads = ThreadpoolController()

    def suggest(self, number: int, history: History, running: Sequence[Draw] = ()) -> Draw:
        """Suggest settings that are neither those of an earlier trial, nor a near copy of them."""
        observations = list(history)
        generator = np.random.default_rng([self._seed, number])
        taken = [seen.draw for seen in observations if not seen.source] + list(running)
        tried = self._cube.points_of(taken)
        known = [seen for seen in observations if _is_known(seen)]
        promising = []
        if len(known) >= _RANDOM_TRIALS and generator.random() >= _RANDOM_SHARE:
            scored = [seen.draw for seen in known if not seen.source]
            unscored = [draw for draw in running if draw not in scored]
            # On matrices this small, threads that compete with the trials for cores cost much time.
            with self._threads.limit(limits=1, user_api="blas"):
                promising.append(self._promising(known, unscored, tried, generator))
        anywhere = generator.random((_MOST_DRAWS, len(self._space)))
        candidates = np.vstack([*promising, self._copies_last(anywhere, tried)])
        for draw in map(self._cube.draw_at, candidates):
            if draw not in taken:
                return draw
        return next(GridSearch(self._space).untried(taken))  # A finite space is nearly spent.

    def _copies_last(self, points: Points, tried: Points) -> Points:
        """Move the near copies of tried points to the end, and otherwise keep the order."""
        if self._allows_near_copies:
            return points
        copies = self._cube.near_copies(self._cube.settled(points), tried)
        return points[np.argsort(copies, kind="stable")]

    def _promising(
        self,
        known: Sequence[Observation],
        running: Sequence[Draw],
        tried: Points,
        generator: np.random.Generator,
    ) -> Points:
        """Return candidate points, the best first by the lower confidence bound."""
        cube, costs = self._cube, _normal_ranks(known, generator)
        chosen = _indices_to_fit(costs, generator)
        fitted = [known[index] for index in chosen]
        points = cube.points_of([o.draw for o in fitted])
        sources = np.array([o.source for o in fitted])
        features = np.column_stack(
            [cube.features(points), sources[:, None] == np.unique(sources[sources > 0])]
        )
        model = GaussianProcess(features, costs[chosen])

        def features_in_this_sweep(points: Points) -> Points:
            """The columns that mark earlier sweeps are zero for a new trial."""
            found = cube.features(points)
            return np.pad(found, ((0, 0), (0, features.shape[1] - found.shape[1])))

        if running:
            model = model.expecting(features_in_this_sweep(cube.points_of(running)))

        deviations = float(generator.choice(_DEVIATIONS))

        def lower_bound(points: Points) -> Points:
            mean, deviation = model.predict(features_in_this_sweep(points))
            return np.asarray(mean - deviations * deviation)

        candidates = generator.random((_CANDIDATES, points.shape[1]))
        centres = points[:_LEADERS]
        for spread in _SPREADS:
            candidates = cube.settled(
                np.vstack([candidates, cube.near(centres, _CANDIDATES, spread, generator)])
            )
            candidates = candidates[np.argsort(lower_bound(candidates), kind="stable")]
            candidates = self._copies_last(candidates, tried)[:_MOST_DRAWS]
            centres = candidates[:_LEADERS]
        return candidates


def _is_known(observation: Observation) -> bool:
    """Whether the trial has a score, or has ended without one."""
    has_ended = observation.status not in ("pending", "running")
    return has_ended or bool(np.isfinite(observation.costs[0]))


def _indices_to_fit(costs: Points, generator: np.random.Generator) -> list[int]:
    """Choose at most `_MOST_FITTED` trials: the best in order, and as many others at random."""
    order = np.argsort(costs, kind="stable")
    half = _MOST_FITTED // 2
    others = generator.permutation(order[half:])[:half]
    return [*order[:half], *others]


def _ranks(values: Points) -> Points:
    """Rank from 1 on. Ties share their mean rank, as in `scipy.stats`, which is slow to import."""
    ordered = np.sort(values)
    below, up_to = np.searchsorted(ordered, values), np.searchsorted(ordered, values, "right")
    return np.asarray((below + 1 + up_to) / 2)


def _normal_ranks(known: Sequence[Observation], generator: np.random.Generator) -> Points:
    """Convert the costs to ranks on a normal scale.

    Several metrics are weighed anew for each suggestion, so that all of the front is tried.
    """
    ranks = np.column_stack([_ranks(costs) for costs in np.transpose([o.costs for o in known])])
    if ranks.shape[1] > 1:
        weighted = ranks * generator.dirichlet(np.ones(ranks.shape[1]))
        ranks = _ranks(weighted.max(1) + _WEIGHT_OF_SUM * weighted.sum(1))
    return np.asarray(special.ndtri((ranks.ravel() - 0.5) / len(known)))
