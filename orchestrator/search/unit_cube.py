"""The search space as a unit cube, with an axis for each key, in which a model can look around."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist

from orchestrator.config.space import (
    Dimension,
    Draw,
    Space,
    active_draw,
    keys_in_order,
    places_allowed_by,
)

Points = NDArray[np.float64]
"""An array with a row for each point and a column for each key. NaN is for an absent key."""

_NEAR = 0.02
"""The share of each range within which a point is a near copy of another."""
_FAR = 1e9


class _Axis:
    """A whole number, or a choice, has a cell around it. Numbers to choose from lie in order."""

    def __init__(self, dimension: Dimension) -> None:
        choice, places = dimension.choice or [], dimension.places
        self.is_ordered = all(type(value) in (int, float) for value in choice)
        self.is_fine = not choice and dimension.size > 1 / _NEAR
        """Whether two different values can be so close that they are as good as equal."""
        self.order = np.array(places if choice else [], int)
        if self.is_ordered:
            self.order = self.order[np.argsort(dimension.offered)]
        self._ranks = np.empty(len(choice))
        self._ranks[self.order] = np.arange(len(self.order))
        for beyond, place in enumerate(dimension.retired or (), len(self.order)):
            # The trials of a removed choice still inform, from where no new point can lie.
            if self.is_ordered:
                self._ranks[place] = sum(value < choice[place] for value in dimension.offered) - 0.5
            else:
                self._ranks[place] = beyond
        self._dimension, self._whole = dimension, bool(places)
        self._bounds = dimension.bounds or (0, len(self.order) - 1)
        margin = 0.5 if self._whole else 0.0
        low, high = self._bounds[0] - margin, self._bounds[1] + margin
        if dimension.is_log:
            low, high = math.log(low), math.log(high)
        self._low, self._high = low, high

    def shares(self, places: Points) -> Points:
        if self._dimension.choice:
            ranks = self._ranks[np.nan_to_num(places).astype(int)]
            places = np.where(np.isnan(places), np.nan, ranks)
        scaled = np.log(places) if self._dimension.is_log else places
        return (scaled - self._low) / (self._high - self._low)

    def places(self, shares: Points) -> Points:
        scaled = self._low + shares * (self._high - self._low)
        values = np.exp(scaled) if self._dimension.is_log else scaled
        values = np.clip(values.round() if self._whole else values, *self._bounds)
        return self.order[values.astype(int)].astype(float) if self._dimension.choice else values


class UnitCube:
    def __init__(self, space: Space) -> None:
        self._space, self._axes = space, {key: _Axis(d) for key, d in space.items()}

    def points_of(self, draws: Sequence[Draw]) -> Points:
        places = np.array([[draw.get(key, np.nan) for key in self._space] for draw in draws], float)
        places = places.reshape(len(draws), len(self._space))
        return np.column_stack([a.shares(places[:, i]) for i, a in enumerate(self._axes.values())])

    def draw_at(self, point: Points) -> Draw:
        draw: Draw = {}
        for (key, axis), share in zip(self._axes.items(), np.nan_to_num(point), strict=True):
            [place] = axis.places(np.array([share])).tolist()
            draw[key] = int(place) if self._space[key].places else place
        return active_draw(self._space, draw)

    def settled(self, points: Points) -> Points:
        """Move points to where `points_of` would put their draws."""
        places = {
            k: a.places(np.nan_to_num(points[:, i])) for i, (k, a) in enumerate(self._axes.items())
        }
        for key in keys_in_order(self._space):
            for name, wanted in (self._space[key].when or {}).items():
                allowed = np.isin(places[name], places_allowed_by(self._space[name], wanted))
                places[key] = np.where(allowed, places[key], np.nan)
        return np.column_stack([axis.shares(places[key]) for key, axis in self._axes.items()])

    def near(
        self, centres: Points, count: int, spread: float, generator: np.random.Generator
    ) -> Points:
        """Draw points around `centres`.

        A choice without an order stays, or now and then is drawn again.
        """
        points = centres[generator.integers(len(centres), size=count)]
        ordered = np.array([axis.is_ordered for axis in self._axes.values()])
        points = points + ordered * spread * generator.standard_normal(points.shape)
        anew = np.isnan(points) | (~ordered & (generator.random(points.shape) < spread))
        return np.asarray(np.where(anew, generator.random(points.shape), points).clip(0, 1))

    def near_copies(self, points: Points, taken: Points) -> NDArray[np.bool_]:
        """Return, for each point, whether one of `taken` has its choices and nearly its numbers.

        Where trials crowd, less counts as near, so that they never block over half of the room.
        """
        fine = np.array([axis.is_fine for axis in self._axes.values()])
        # Any difference in a choice, or in which keys a point has, becomes a vast distance.
        scale = np.where(fine, 1, _FAR)
        scaled, others = (np.nan_to_num(each * scale, nan=-_FAR) for each in (points, taken))
        distances = cdist(scaled, others, "chebyshev")
        rivals = np.maximum((distances <= 1).sum(1), 1)
        ranges = np.maximum((fine & ~np.isnan(points)).sum(1), 1)
        radius = np.minimum(_NEAR, 0.25 / rivals ** (1 / ranges))
        return np.asarray(distances.min(1, initial=np.inf) < radius)

    def features(self, points: Points) -> Points:
        """Encode points for a model.

        Each choice without an order gets a column, and a key that is absent lies in the middle.
        """
        columns = []
        for axis, shares in zip(self._axes.values(), points.T, strict=True):
            if axis.is_ordered:
                columns.append(np.nan_to_num(shares, nan=0.5))
            else:
                count = len(axis.order)
                columns.append((np.floor(shares * count)[:, None] == np.arange(count)) / 2)
        return np.column_stack(columns)
