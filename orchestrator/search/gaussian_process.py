"""A small Gaussian process, which is fitted in milliseconds. scikit-learn's takes half a second."""

import copy
from typing import Self

import numpy as np
from scipy import linalg, optimize
from scipy.spatial.distance import cdist

from orchestrator.search.unit_cube import Points

_LENGTH, _NOISE = 1.0, 0.1
"""The medians of the log-normal priors of the length scales and of the noise."""
_MOST_EVALUATIONS = 8
_LOG_RANGE = 4
"""How far the logarithm of a hyperparameter may move from its prior."""


class GaussianProcess:
    """Matérn 3/2, with a length for each feature, for targets that have a variance of about 1."""

    def __init__(self, features: Points, targets: Points) -> None:
        self._features, self._targets = features, targets
        lengths, variance = [_LENGTH] * features.shape[1], 1.0
        self._prior = np.log([*lengths, variance, _NOISE])
        found = optimize.minimize(
            self._loss,
            self._prior,
            jac=True,
            method="L-BFGS-B",
            bounds=[(centre - _LOG_RANGE, centre + _LOG_RANGE) for centre in self._prior],
            options={"maxfun": _MOST_EVALUATIONS},
        )
        self._condition(found.x)

    def predict(self, features: Points) -> tuple[Points, Points]:
        """Return the mean and the standard deviation."""
        covariance, _ = self._kernel(features)
        explained = ((covariance @ self._inverse) * covariance).sum(1)
        return covariance @ self._weights, np.sqrt(np.maximum(self._variance - explained, 0))

    def expecting(self, features: Points) -> Self:
        """Return a copy that has seen its own means there, which leaves less to find out nearby."""
        other = copy.copy(self)
        other._features = np.vstack([self._features, features])
        other._targets = np.concatenate([self._targets, self.predict(features)[0]])
        other._condition(self._logs)
        return other

    def _kernel(self, features: Points) -> tuple[Points, Points]:
        """Return the covariances, and the factor that their derivatives by the lengths share."""
        distances = np.sqrt(3) * cdist(features / self._lengths, self._features / self._lengths)
        decay = self._variance * np.exp(-distances)
        return (1 + distances) * decay, 3 * decay

    def _condition(self, logs: Points) -> tuple[Points, Points, float]:
        self._logs, self._lengths = logs, np.exp(logs[:-2])
        self._variance, self._noise = np.exp(logs[-2:])
        covariance, slope = self._kernel(self._features)
        identity = np.eye(len(covariance))
        factor = linalg.cho_factor(covariance + self._noise * identity, check_finite=False)
        self._inverse = linalg.cho_solve(factor, identity, check_finite=False)
        self._weights = self._inverse @ self._targets
        return covariance, slope, 2 * np.log(np.diag(factor[0])).sum()

    def _loss(self, logs: Points) -> tuple[float, Points]:
        """Return twice the negative log posterior, and its gradient."""
        covariance, slope, log_determinant = self._condition(logs)
        residual = self._inverse - np.outer(self._weights, self._weights)
        scaled, pairs = self._features / self._lengths, residual * slope
        by_length = 2 * (pairs.sum(1) @ scaled**2 - (scaled * (pairs @ scaled)).sum(0))
        gradient = [*by_length, (residual * covariance).sum(), self._noise * np.trace(residual)]
        offset = logs - self._prior
        loss = self._targets @ self._weights + log_determinant + offset @ offset
        return loss, np.array(gradient) + 2 * offset
