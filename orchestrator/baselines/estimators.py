"""scikit-learn's models. They live in a sidecar, which imports no torch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.compose import ColumnTransformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.feature_selection import f_classif, f_regression
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.multioutput import MultiOutputRegressor
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

Array = NDArray[Any]

_MAX_TREE_CATEGORIES = 255
"""scikit-learn's limit. The rarest beyond it count as one."""
_MAX_COEFFICIENTS = 200_000
_MIN_PROBABILITY = 1e-15


class Model:
    """A linear model or boosted trees, fitted on at most `columns` of the inputs.

    `sizes` has each column's number of categories, or 0. `classes` is 0 for a regression.
    """

    def __init__(
        self, name: str, rows: dict[str, Array], sizes: Sequence[int], classes: int, columns: int
    ) -> None:
        if classes and name == "boosted_trees" and len(rows["labels"]) > 10_000:
            rows = _without_singleton_classes(rows)
        inputs, labels = rows["inputs"], rows["labels"]
        self._classes = classes
        self._unseen_probability = 0.5 / len(labels)
        self._columns = _select_columns(inputs, labels, sizes, classes, columns)
        inputs = inputs[:, self._columns].astype(np.float64)
        categorical = [place for place, column in enumerate(self._columns) if sizes[column]]
        build = self._linear if name == "linear" else self._trees
        self._encoder, self._estimator = build(inputs, categorical, classes or labels.shape[1])
        options = {}
        if "weights" in rows:
            # scikit-learn's penalties are relative to the sum of the weights.
            options["sample_weight"] = rows["weights"] / rows["weights"].mean()
        self._estimator.fit(self._encoder.fit_transform(inputs), labels, **options)

    def predict(self, inputs: Array) -> Array:
        """Return values or logits. A class that the sample lacks counts as half a row."""
        encoded = self._encoder.transform(inputs[:, self._columns].astype(np.float64))
        if not self._classes:
            return np.asarray(self._estimator.predict(encoded)).reshape(len(inputs), -1)
        probabilities = np.full((len(inputs), self._classes), self._unseen_probability)
        probabilities[:, self._estimator.classes_] = self._estimator.predict_proba(encoded)
        return np.asarray(np.log(probabilities.clip(_MIN_PROBABILITY)))

    def _linear(self, inputs: Array, categorical: list[int], outputs: int) -> tuple[Any, Any]:
        most = max(2, _MAX_COEFFICIENTS // max(1, outputs * len(categorical)))
        one_hot = OneHotEncoder(max_categories=most, handle_unknown="infrequent_if_exist")
        # Columns of 0 and 1 are not scaled, since that would let a rare flag overfit.
        flags = np.isin(inputs, (0, 1)).all(0)
        numbers = [place for place in np.flatnonzero(~flags).tolist() if place not in categorical]
        steps = [("categories", one_hot, categorical), ("numbers", StandardScaler(), numbers)]
        estimator = LogisticRegression(max_iter=200) if self._classes else Ridge()
        return ColumnTransformer(steps, remainder="passthrough"), estimator

    def _trees(self, inputs: Array, categorical: list[int], outputs: int) -> tuple[Any, Any]:
        codes = OrdinalEncoder(
            max_categories=_MAX_TREE_CATEGORIES,
            handle_unknown="use_encoded_value",
            unknown_value=np.nan,
        )
        kind = HistGradientBoostingClassifier if self._classes else HistGradientBoostingRegressor
        trees = kind(categorical_features=list(range(len(categorical))) or None, random_state=0)
        encoder = ColumnTransformer([("categories", codes, categorical)], remainder="passthrough")
        return encoder, trees if self._classes else MultiOutputRegressor(trees)


def _without_singleton_classes(rows: dict[str, Array]) -> dict[str, Array]:
    """Drop classes of one row, which the trees' stratified split for early stopping refuses."""
    kept = np.bincount(rows["labels"])[rows["labels"]] > 1
    return {name: values[kept] for name, values in rows.items()}


def _select_columns(
    inputs: Array, labels: Array, sizes: Sequence[int], classes: int, count: int
) -> Array:
    """Pick the `count` columns with the highest F-statistic. Categories are picked first."""
    if inputs.shape[1] <= count:
        return np.arange(inputs.shape[1])
    if classes:
        scores = f_classif(inputs, labels)[0]
    else:
        scores = np.max([f_regression(inputs, target)[0] for target in labels.T], axis=0)
    scores = np.where(np.array(sizes) > 0, np.inf, np.nan_to_num(scores))
    return np.sort(np.argsort(-scores, kind="stable")[:count])


class Models:
    """Holds the model that was fitted last for each fold."""

    def __init__(self) -> None:
        self._by_fold: dict[int, Model] = {}

    def fit(self, fold: int, *arguments: Any) -> None:
        self._by_fold[fold] = Model(*arguments)

    def predict(self, fold: int, inputs: Array) -> Array:
        return self._by_fold[fold].predict(inputs)

    def clear(self) -> None:
        self._by_fold.clear()


MODELS = Models()
