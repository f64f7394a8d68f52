"""Baselines against scikit-learn called by hand, and against closed forms."""

import contextlib
import pickle
import random

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import softmax
from sklearn import metrics
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression

from orchestrator.baselines import tables
from orchestrator.baselines.estimators import Model
from orchestrator.baselines.fitting import Fitting
from orchestrator.baselines.series import find_season
from orchestrator.config.train import TrainConfig
from orchestrator.data.io import shards
from orchestrator.storage import Folder
from tests.data.helpers import everything, numbered, prepared_in


def fitted(prepared, **train):
    with contextlib.closing(
        Fitting(lambda: prepared, TrainConfig(**train), prepared.info.kind)
    ) as fitting:
        assert fitting.wait(120)
        return fitting.outcome()


def shops(rows, seed):
    random = np.random.default_rng(seed)
    x, town = random.normal(size=rows), random.choice(list("abcdef"), rows)
    sales = 500 + 40 * x + 60 * np.isin(town, ["b", "e"]) + 20 * random.normal(size=rows)
    return pd.DataFrame({"x": x, "town": town, "sales": sales, "open": sales > 535})


@pytest.mark.parametrize("categories", ["one_hot", "ordinal"])
def test_a_classifiers_baselines_are_scikit_learns(tmp_path, categories):
    frames = {"train": shops(200, 0), "validation": shops(60, 1), "test": shops(70, 2)}
    prepared = prepared_in(
        tmp_path, **frames, target="open", ignore=["sales"], categories=categories
    )
    outcome, train = fitted(prepared), frames["train"]

    def one_hot(frame):
        x = (frame.x - train.x.mean()) / train.x.std(ddof=0)
        return np.column_stack([x, pd.get_dummies(frame.town)])

    def native(frame):
        return frame[["x", "town"]].astype({"town": "category"})

    by_hand = {
        "linear": (LogisticRegression(), one_hot),
        "boosted_trees": (
            HistGradientBoostingClassifier(),
            native if categories == "ordinal" else one_hot,
        ),
    }
    assert (outcome["notes"], outcome["whole"]) == ([], True)
    for prefix, frame in {"val": frames["validation"], "test": frames["test"]}.items():
        shares = {"commonest_class": np.full(len(frame), train.open.mean())}
        for name, (model, encode) in by_hand.items():
            shares[name] = model.fit(encode(train), train.open).predict_proba(encode(frame))[:, 1]
        for name, share in shares.items():
            expected = {
                "loss": metrics.log_loss(frame.open, share),
                "accuracy": metrics.accuracy_score(frame.open, share > 0.5),
                "auc": metrics.roc_auc_score(frame.open, share),
                "rows": len(frame),
            }
            found = {key: outcome["scores"][name][f"{prefix}/{key}"] for key in expected}
            assert found == pytest.approx(expected, rel=1e-3), name


@pytest.mark.parametrize("weights", ["balanced", {"true": 5}, {"true": 0.005, "false": 0.001}])
def test_class_weights_count_in_the_fit_and_in_the_loss(tmp_path, weights):
    train, held = shops(200, 0), shops(60, 1)
    prepared = prepared_in(tmp_path, train=train, validation=held, target="open", features="x")
    shares = train.open.value_counts(normalize=True)
    by_class = dict(0.5 / shares) if weights == "balanced" else {False: 1, True: 5}
    x, new = ((rows[["x"]] - train.x.mean()) / train.x.std(ddof=0) for rows in (train, held))
    each = train.open.map(by_class)
    predicted = LogisticRegression().fit(x, train.open, each / each.mean()).predict_proba(new)
    loss = metrics.log_loss(held.open, predicted, sample_weight=held.open.map(by_class))
    found = fitted(prepared, class_weights=weights)["scores"]["linear"]
    assert found["val/loss"] == pytest.approx(loss, rel=1e-3)


def test_folds_are_averaged_as_the_winners_are_in_the_users_units(tmp_path):
    train, test = shops(120, 0), shops(50, 1)
    prepared = prepared_in(tmp_path, train=train, test=test, target="sales", features="x", folds=2)
    scores = fitted(prepared)["scores"]

    errors, predictions, deviations = [], [], []
    for fold in (prepared, *prepared.other_folds):
        [x] = fold.preprocessing["encoder"]["columns"]["inputs"]
        held = everything(fold.open().validation)["inputs"] * x["deviation"] + x["mean"]
        is_held = np.isclose(train.x.to_numpy(), held, atol=1e-6).any(0)
        own, other = train[~is_held], train[is_held]
        trees = HistGradientBoostingRegressor().fit(own[["x"]], own.sales)
        errors.append(metrics.mean_squared_error(other.sales, trees.predict(other[["x"]])))
        predictions.append(trees.predict(test[["x"]]))
        deviations.append((other.sales - own.sales.mean()).abs().mean())
    assert scores["mean"]["val/mae"] == pytest.approx(np.mean(deviations), rel=1e-5)
    assert scores["boosted_trees"]["val/rows"] == 120
    assert scores["boosted_trees"]["val/mse"] == pytest.approx(np.mean(errors), rel=1e-4)
    of_the_mean = metrics.mean_absolute_error(test.sales, np.mean(predictions, 0))
    assert scores["boosted_trees"]["test/mae"] == pytest.approx(of_the_mean, rel=1e-4)
    line = LinearRegression().fit(train[["x"]], train.sales).predict(test[["x"]])
    least_squares = metrics.mean_squared_error(test.sales, line)
    assert scores["linear"]["test/mse"] == pytest.approx(least_squares, rel=0.03)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_sample_comes_from_all_over_a_sorted_table_and_all_rows_are_scored(
    tmp_path, monkeypatch, streamed
):
    if streamed:
        monkeypatch.setattr(shards, "MEMORY_BYTES", 1000)
        monkeypatch.setattr(shards, "PIECE_BYTES", 240)
        monkeypatch.setattr(tables, "_MOST_PIECES", 10)
    monkeypatch.setattr(shards, "SHARD_BYTES", 6000)
    monkeypatch.setattr(tables, "MOST_ROWS", 300)
    prepared = prepared_in(tmp_path, train=numbered(["a"] * 2100 + ["b"] * 900), target="y")
    split = prepared.splits["train"]
    assert bool(split.piece_rows) == streamed

    first, again = tables.sample(split, 300), tables.sample(split, 300)
    assert len(np.unique(first["inputs"])) == 300 and (first["inputs"] == again["inputs"]).all()
    assert first["labels"].mean() == pytest.approx(0.3, abs=0.08)
    outcome = fitted(prepared)
    [note] = outcome["notes"]
    assert "a sample: 300 of the 2,400 training rows" in note
    assert {own["val/rows"] for own in outcome["scores"].values()} == {600}
    assert outcome["scores"]["commonest_class"]["val/accuracy"] == pytest.approx(0.7)


def test_columns_and_classes_are_bounded_and_it_is_said(tmp_path, monkeypatch):
    monkeypatch.setattr(tables, "MOST_COLUMNS", 2)
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(600, 8))).add_prefix("c")
    frame["y"] = [f"k{number % 60}" for number in range(600)]
    frame["c5"], frame["c6"] = (10 * f(np.arange(600) * np.pi / 30) for f in (np.sin, np.cos))
    frame[["c5", "c6"]] += frame[["c0", "c1"]].to_numpy() / 100
    outcome = fitted(prepared_in(tmp_path, train=frame, target="y"))
    assert list(outcome["scores"]) == ["commonest_class", "linear"]
    assert outcome["scores"]["linear"]["val/accuracy"] > 0.9
    assert outcome["notes"] == [
        "The linear model got the 2 of the 8 inputs that are most related to the target.",
        "No boosted trees: fitting 60 classes would take too long.",
    ]


@pytest.mark.parametrize("name", ["linear", "boosted_trees"])
def test_thousands_of_codes_row_weights_and_a_class_without_rows(name):
    codes = np.concatenate([np.tile([3000, 3001, 3002], 1000), np.arange(1, 401)])
    labels = np.concatenate([np.repeat([0, 2], 1500), np.zeros(400, int)])
    weights = np.where((labels == 2) == (codes == 3001), 9.0, 1.0)
    rows = {"inputs": codes[:, None].astype("f4"), "labels": labels, "weights": weights}
    model = Model(name, rows, [4000], 3, 1)
    shares = softmax(model.predict(np.array([[3000], [3001], [3002], [0]], "f4")), axis=1)
    np.testing.assert_allclose(shares[:3, 2], [0.1, 0.9, 0.1], atol=0.02)
    assert (shares[:, 1] > 0).all() and (shares[:, 1] < 0.001).all()


def test_a_class_with_one_row_does_not_upset_early_stopping():
    labels = np.append(np.arange(10_002) % 2, 2)
    rows = {"inputs": np.zeros((len(labels), 1), "f4"), "labels": labels}
    outputs = Model("boosted_trees", rows, [0], 3, 1).predict(rows["inputs"][:1])
    np.testing.assert_allclose(softmax(outputs[0]), [0.5, 0.5, 0], atol=1e-3)


def test_a_series_repeats_its_last_value_and_its_last_season(tmp_path):
    steps = np.arange(400)
    values = np.array([0, 5, 1, 9, 2, 7, 3])[steps % 7] + 0.01 * steps
    frame = pd.DataFrame({"other": np.sqrt(steps), "y": values})
    data = {"train": frame, "window": 16, "horizon": 10, "validation": {"rows": [300, 400]}}
    outcome = fitted(prepared_in(tmp_path, **data, target="y"), loss="mae")

    scaled = values / values[:300].std()
    misses = np.array([scaled[t : t + 10] - scaled[t - 1] for t in range(300, 391)])
    last, season = outcome["scores"]["last_value"], outcome["scores"]["last_season"]
    assert (last["val/rows"], last["val/mse"]) == pytest.approx((91, np.mean(misses**2)), rel=1e-4)
    drift = (7 * 0.07 + 3 * 0.14) / 10 / values[:300].std()
    assert (season["val/mae"], season["val/loss"]) == pytest.approx((drift, drift), rel=1e-3)
    assert "7 steps long" in outcome["notes"][0]
    blind = fitted(prepared_in(tmp_path, **data, target="y", features="other"))
    assert blind["scores"] == {} and "not an input" in blind["notes"][0]


def test_noise_and_a_random_walk_have_no_season_and_a_smooth_wave_has_its_own():
    noise = np.random.default_rng(0).normal(size=(500, 61, 1))
    wave = np.sin((np.arange(500)[:, None, None] + np.arange(61)[:, None]) * np.pi / 12)
    cases = (noise, noise.cumsum(1), wave + 0.05 * noise)
    assert [find_season(own[:, :60], own[:, 60:]) for own in cases] == [None, None, 24]


def test_a_transform_may_change_the_labels_so_there_are_no_baselines(tmp_path):
    (tmp_path / "hooks.py").write_text("def double(item):\n    return item[0], 2 * item[1]\n")
    data = {"train": shops(50, 0), "target": "sales", "transform": f"{tmp_path}/hooks.py:double"}
    outcome = fitted(prepared_in(tmp_path, **data))
    assert outcome["scores"] == {} and "data.transform" in outcome["notes"][0]


@pytest.mark.parametrize("data", [{"folds": 2}, {"window": 8, "features": ["x", "sales"]}])
def test_a_trial_in_the_same_process_keeps_its_random_numbers(tmp_path, monkeypatch, data):
    def shared():
        generators = random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()
        return pickle.dumps(generators), torch.get_num_threads(), torch.is_grad_enabled()

    prepared = prepared_in(tmp_path, train=shops(200, 0), test=0.2, target="sales", **data)
    before = shared()
    for module, name in [(random, "setstate"), (np.random, "set_state"), (torch, "set_rng_state")]:
        monkeypatch.delattr(module, name)  # Putting a state back would undo the trial's draws.
    outcome = fitted(prepared)
    assert outcome["whole"] and outcome["scores"]
    assert shared() == before


def test_unreadable_data_becomes_a_note(tmp_path):
    prepared = prepared_in(tmp_path / "cache", train=shops(50, 0), target="sales")
    Folder.at(tmp_path).remove("cache")
    outcome = fitted(prepared)
    assert (outcome["scores"], outcome["whole"]) == ({}, False)
    assert "could not be scored: Cannot read the prepared data" in outcome["notes"][0]
