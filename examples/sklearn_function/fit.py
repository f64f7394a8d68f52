"""A function that returns its score."""

from sklearn.datasets import load_digits
from sklearn.model_selection import cross_val_score
from sklearn.svm import SVC


def accuracy(penalty: float = 1.0, gamma: float = 1e-3) -> float:
    model = SVC(C=penalty, gamma=gamma)
    return cross_val_score(model, *load_digits(return_X_y=True), cv=3).mean()
