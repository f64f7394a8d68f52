"""Logistic regression on points in the plane."""

import numpy as np


class Linear:
    def __init__(self) -> None:
        self.weights = np.zeros(2)

    def features(self, points: np.ndarray) -> np.ndarray:
        return points

    def loss(self, points: np.ndarray, labels: np.ndarray) -> float:
        logits = self.features(points) @ self.weights
        return float(np.mean(np.logaddexp(0, logits) - labels * logits))

    def update(self, points: np.ndarray, labels: np.ndarray, lr: float, decay: float) -> None:
        features = self.features(points)
        errors = 1 / (1 + np.exp(-features @ self.weights)) - labels
        self.weights -= lr * (errors @ features / len(points) + decay * self.weights)


class Fourier(Linear):
    """On random Fourier features, which let the boundary bend."""

    def __init__(self, features: int) -> None:
        random = np.random.default_rng(0)
        self.waves = random.normal(size=(2, features))
        self.phases = random.uniform(0, 2 * np.pi, features)
        self.weights = np.zeros(features)

    def features(self, points: np.ndarray) -> np.ndarray:
        return np.cos(points @ self.waves + self.phases) / 4
