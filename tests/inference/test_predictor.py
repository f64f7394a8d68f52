"""Predictions and scores of a table's model."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.numpy import load_file

import orchestrator
from orchestrator import InputError, Prediction
from orchestrator.data.io import delimited
from tests.inference.helpers import customers, train

TRAIN, NEW = customers(), customers(1300, seed=1)


class Linear(torch.nn.Linear):
    def __init__(self, data):
        super().__init__(data.input_shape[0], data.output_size)

    def forward(self, inputs):
        return Prediction(super().forward(inputs), 2 * inputs)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("churn")
    TRAIN.to_csv(folder / "train.csv", index=False)
    NEW.to_csv(folder / "new.csv", index=False)
    files = {"train": folder / "train.csv", "validation": folder / "new.csv"}
    return train(folder, model=Linear, data={**files, "target": "churn", "ignore": "bill"})


@pytest.fixture(scope="module")
def predictor(trained):
    return orchestrator.load(trained[0], model=Linear)


def by_hand(run, frame):
    """The model's inputs, and its probabilities."""
    age = (frame.age - TRAIN.age.mean()) / TRAIN.age.std(ddof=0)
    inputs = np.stack([age, frame.plan == "basic", frame.plan == "plus"], 1)
    weights = load_file(run / "best/model.safetensors")
    odds = np.exp(inputs @ weights["weight"].T + weights["bias"])
    return inputs, odds / odds.sum(1, keepdims=True)


def test_predictions_are_those_of_the_saved_weights_in_the_frames_order(trained, predictor):
    frame = NEW.sample(frac=1, random_state=0)
    inputs, shares = by_hand(trained[0], frame)
    found = predictor.predict(frame[["plan", "age"]].rename(columns=str.upper), embeddings=True)
    assert list(found) == ["prediction", "probability_left", "probability_stayed", "embedding"]
    assert found.index.equals(frame.index)
    np.testing.assert_allclose(found.iloc[:, 1:3], shares, atol=1e-5)
    np.testing.assert_allclose(np.stack(found.embedding), 2 * inputs, atol=1e-5)
    assert found.prediction.tolist() == np.where(shares[:, 0] > 0.5, "left", "stayed").tolist()


def test_scores_are_those_of_the_best_validation(trained, predictor):
    run, outcome = trained
    scores, shares = predictor.evaluate(run.parent / "new.csv"), by_hand(run, NEW)[1]
    right = shares[np.arange(len(NEW)), (NEW.churn == "stayed").astype(int)]
    assert scores["loss"] == pytest.approx(-np.log(right).mean(), abs=1e-5)
    assert scores == pytest.approx({name: outcome.metrics[f"val/{name}"] for name in scores})


def test_only_rows_with_a_target_are_scored_but_all_are_predicted(predictor):
    frame = NEW.head(10).assign(churn=[None] * 3 + ["left"] * 7)
    assert (predictor.evaluate(frame)["rows"], len(predictor.predict(frame))) == (7, 10)
    with pytest.raises(InputError, match="no rows with a target"):
        predictor.evaluate(frame.head(3))
    with pytest.raises(InputError, match="no column 'churn'"):
        predictor.evaluate(frame.drop(columns="churn"))


def test_a_file_saved_another_way_gives_the_same_predictions(tmp_path, predictor):
    NEW.to_csv(tmp_path / "new.csv", sep=";", decimal=",", encoding="utf-16")
    pd.testing.assert_frame_equal(predictor.predict(tmp_path / "new.csv"), predictor.predict(NEW))


def test_an_unseen_category_is_unknown_and_reported_once(predictor, caplog):
    frame = NEW.head(3).assign(plan=["plus", "gold", "gold"])
    assert predictor.predict(frame).notna().all(axis=None)
    [message] = caplog.messages
    assert "row 2: 'gold' in column 'plan' counts as an unknown category" in message


def test_an_input_column_without_values_is_reported(predictor, caplog):
    predictor.predict(NEW.assign(age=None))
    assert caplog.messages == ["the data, row 1 and on: column 'age' has no values."]


@pytest.mark.parametrize("name", ["out.csv", "deep/OUT.parquet"])
def test_a_file_of_predictions_holds_what_predict_gives(tmp_path, predictor, name):
    done = []
    predictor.predict_to(NEW, tmp_path / name, embeddings=True, progress=done.append)
    if name.endswith("csv"):
        written = pd.read_csv(tmp_path / name, converters={"embedding": json.loads})
    else:
        written = pd.read_parquet(tmp_path / name)
    expected = predictor.predict(NEW, embeddings=True)
    pd.testing.assert_frame_equal(written.iloc[:, :3], expected.iloc[:, :3])
    np.testing.assert_array_equal(np.stack(written.embedding), np.stack(expected.embedding))
    assert done == [512, 1024, 1300]


def test_a_failure_half_way_leaves_the_old_output_and_nothing_else(
    tmp_path, predictor, monkeypatch
):
    monkeypatch.setattr(delimited, "CHUNK_BYTES", 1000)
    monkeypatch.setattr(delimited, "_HEAD_BYTES", 1000)
    (tmp_path / "in.csv").write_text(NEW.to_csv(index=False) + "old,plus,1,left\n")
    (tmp_path / "out.csv").write_text("prediction\nearlier")
    done = []
    with pytest.raises(InputError, match="row 1302: 'old'"):
        predictor.predict_to(tmp_path / "in.csv", tmp_path / "out.csv", progress=done.append)
    assert done
    assert (tmp_path / "out.csv").read_text() == "prediction\nearlier"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "out.csv"]


@pytest.mark.parametrize("data", ["data/in.csv", "data", "data/*.csv", "link.csv"])
def test_the_input_is_never_written_over(tmp_path, predictor, data):
    (tmp_path / "data").mkdir()
    (path := tmp_path / "data/in.csv").write_text(text := NEW.to_csv())
    (tmp_path / "link.csv").symlink_to(path)
    with pytest.raises(InputError, match="is also the input"):
        predictor.predict_to(tmp_path / data, path)
    assert path.read_text() == text


def test_an_output_that_cannot_be_written_is_refused(tmp_path, predictor):
    (tmp_path / "file").touch()
    for name, message in {
        "out.json": r"\.csv or \.parquet",
        "file/out.csv": "Cannot write",
    }.items():
        with pytest.raises(InputError, match=message):
            predictor.predict_to(NEW, tmp_path / name)


def test_a_run_its_data_and_its_output_may_lie_behind_uris(trained, predictor, bucket):
    shutil.copytree(trained[0], bucket / "run")
    NEW.to_parquet(bucket / "in.parquet")
    remote = orchestrator.load("s3://bucket/run", model=Linear)
    remote.predict_to("s3://bucket/in.parquet", "s3://bucket/out.parquet")
    pd.testing.assert_frame_equal(pd.read_parquet(bucket / "out.parquet"), predictor.predict(NEW))
    with pytest.raises(InputError, match="is also the input"):
        remote.predict_to("s3://bucket/in.parquet", "s3://bucket/in.parquet")


def test_a_model_folder_loads_and_other_folders_are_refused(trained, tmp_path):
    assert orchestrator.load(trained[0] / "last", model=Linear).evaluate(TRAIN)["rows"] == 120
    with pytest.raises(InputError, match="There is no model in"):
        orchestrator.load(tmp_path)
    with pytest.raises(InputError, match="There is no run folder"):
        orchestrator.load(tmp_path / "typo")
