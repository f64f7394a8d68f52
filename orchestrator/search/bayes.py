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


class BayesSearch:
    def __init__(self, space: Space, seed: int, allows_near_copies: bool = False) -> None:
        self._space, self._cube, self._seed = space, UnitCube(space), seed
        self._allows_near_copies = allows_near_copies
        self._threads = ThreadpoolController()

    def suggest(self, number: int, history: History, running: Sequence[Draw] = ()) -> Draw:
        """Suggest settings that are neither those of an earlier trial, nor a near copy of them."""
        known, generator = list(history), np.random.default_rng([self._seed, number])
        taken = [*(o.draw for o in known if not o.source), *running]
        known = [
            o for o in known if o.status not in ("pending", "running") or np.isfinite(o.costs[0])
        ]
        learns = len(known) >= _RANDOM_TRIALS and generator.random() >= _RANDOM_SHARE
        scored = [o.draw for o in known if not o.source]
        unscored = [draw for draw in running if draw not in scored]
        tried = self._cube.points_of(taken)
        # On matrices this small, threads that compete with the trials for cores cost much time.
        with self._threads.limit(limits=1, user_api="blas"):
            promising = [self._promising(known, unscored, tried, generator)] if learns else []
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
        order = np.argsort(costs, kind="stable")
        half = _MOST_FITTED // 2
        rest = generator.permutation(order[half:])[:half]
        fitted = [known[index] for index in (*order[:half], *rest)]
        points = cube.points_of([o.draw for o in fitted])
        sources = np.array([o.source for o in fitted])
        features = np.column_stack(
            [cube.features(points), sources[:, None] == np.unique(sources[sources > 0])]
        )
        model = GaussianProcess(features, costs[[*order[:half], *rest]])

        def own(points: Points) -> Points:
            found = cube.features(points)
            return np.pad(found, ((0, 0), (0, features.shape[1] - found.shape[1])))

        if running:
            model = model.expecting(own(cube.points_of(running)))

        deviations = float(generator.choice(_DEVIATIONS))

        def bound(points: Points) -> Points:
            mean, deviation = model.predict(own(points))
            return np.asarray(mean - deviations * deviation)

        candidates = generator.random((_CANDIDATES, points.shape[1]))
        centres = points[:_LEADERS]
        for spread in (0.2, 0.1):
            candidates = cube.settled(
                np.vstack([candidates, cube.near(centres, _CANDIDATES, spread, generator)])
            )
            candidates = candidates[np.argsort(bound(candidates), kind="stable")]
            candidates = self._copies_last(candidates, tried)[:_MOST_DRAWS]
            centres = candidates[:_LEADERS]
        return candidates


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
        ranks = _ranks(weighted.max(1) + 0.05 * weighted.sum(1))
    return np.asarray(special.ndtri((ranks.ravel() - 0.5) / len(known)))
