"""The file that `init` writes for a table, swept unedited, beside boosted trees.

The tables are the four that scikit-learn ships, which took no part in choosing the recipe. Each is
split three times into test rows and the rest, and both sides get all of the rest.
"""

import json
import statistics
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import accuracy_score, log_loss, root_mean_squared_error
from sklearn.model_selection import train_test_split

import orchestrator

TABLES = {
    "wine": datasets.load_wine,
    "diabetes": datasets.load_diabetes,
    "breast_cancer": datasets.load_breast_cancer,
    "digits": datasets.load_digits,
}
REGRESSIONS = ("diabetes",)
TARGET = "target"
SPLITS = 3


def run(data: Path, out: Path) -> dict[str, object]:
    tables: dict[str, object] = {}
    for name, load in TABLES.items():
        rows, is_regression = load(as_frame=True).frame, name in REGRESSIONS
        classes = None if is_regression else rows[TARGET]
        ours, trees = [], []
        for seed in range(SPLITS):
            train, test = train_test_split(rows, test_size=0.2, random_state=seed, stratify=classes)
            swept = predict_by_sweep(train, test, is_regression, out / f"{name}-{seed}")
            ours.append(scores(test[TARGET], swept))
            trees.append(scores(test[TARGET], predict_by_trees(train, test, is_regression)))
        tables[name] = {"ours": means(ours), "trees": means(trees)}
        print(name, json.dumps(tables[name]), file=sys.stderr, flush=True)
    return tables


def predict_by_trees(train: pd.DataFrame, test: pd.DataFrame, is_regression: bool) -> np.ndarray:
    """With scikit-learn's defaults."""
    kind = HistGradientBoostingRegressor if is_regression else HistGradientBoostingClassifier
    trees = kind(random_state=0).fit(train.drop(columns=TARGET), train[TARGET])
    predict = trees.predict if is_regression else trees.predict_proba
    return predict(test.drop(columns=TARGET))


def predict_by_sweep(
    train: pd.DataFrame, test: pd.DataFrame, is_regression: bool, folder: Path
) -> np.ndarray:
    """With the winner of the sweep. The commands never see the test rows."""
    folder.mkdir()
    train.to_csv(folder / "rows.csv", index=False)
    for command in (
        ["init", "rows.csv", "--target", TARGET],
        ["sweep", "experiment.yaml", "--out", "run", "--in-process"],
    ):
        words = [sys.executable, "-m", "orchestrator", *command]
        subprocess.run(words, cwd=folder, check=True, stdout=sys.stderr)
    predicted = orchestrator.load(folder / "run").predict(test.drop(columns=TARGET))
    if is_regression:
        return predicted["prediction"].to_numpy()
    return predicted[[f"probability_{c}" for c in sorted(set(train[TARGET]))]].to_numpy()


def scores(truth: pd.Series, predicted: np.ndarray) -> dict[str, float]:
    """`predicted` has a number for each row, or the probability of each class."""
    if predicted.ndim == 1:
        return {"rmse": float(root_mean_squared_error(truth, predicted))}
    accuracy = float(accuracy_score(truth, predicted.argmax(1)))
    return {"accuracy": accuracy, "log_loss": float(log_loss(truth, predicted))}


def means(splits: list[dict[str, float]]) -> dict[str, float]:
    return {name: statistics.mean(split[name] for split in splits) for name in splits[0]}
