"""The winner's outputs, against what `predict` says of the same rows."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import confusion_matrix

import orchestrator
from orchestrator.data.prepare.cache import prepare
from orchestrator.inference import sample_outputs
from orchestrator.report.job import JobView
from orchestrator.report.outputs import outputs
from orchestrator.storage import Folder
from orchestrator.training.loop import Trainer
from tests.data.helpers import overlap_allowed  # noqa: F401
from tests.report.jobs import Page
from tests.runs.record import begin_trial, open_journal

pytestmark = pytest.mark.usefixtures("overlap_allowed")


def shown(path, model="mlp", **data):
    """The sample outputs of a short run, and the job whose page has it."""
    settings = {"model": model, "data": data, "train": {"epochs": 2}, "optimizer": {"lr": 0.02}}
    experiment, run = orchestrator.Experiment.from_dict(settings), Folder.at(path / "run")
    opened = prepare(experiment, Folder.at(path / "cache"), engine="local").open()
    outcome = Trainer(experiment, opened, run).run()
    sample_outputs.save_sample_outputs(experiment, opened, run)
    journal = open_journal(run.local, experiment, "train")
    begin_trial(journal, 0)
    journal.record("ended", trial="0", **vars(outcome))
    journal.record("won", trial="0")
    journal.close()
    stored = run.read_json("showcase.json") if run.exists("showcase.json") else None
    return stored, JobView(journal.state, run)


def table(labels):
    """Sorted by label, with a feature that half gives it away."""
    codes = pd.factorize(pd.Series(labels))[0]
    return pd.DataFrame(
        {"x": codes + np.random.default_rng(0).normal(size=len(codes)), "y": labels}
    )


def one_logit():
    return torch.nn.Linear(1, 1)


@pytest.mark.parametrize(("model", "classes"), [("mlp", "abc"), (one_logit, "ab")])
def test_the_confusion_matrix_is_that_of_predict(tmp_path, model, classes):
    rows = table(np.repeat(list(classes), 50))
    stored, job = shown(tmp_path, {"name": model}, train=rows, validation=rows[7:], target="y")
    predicted = orchestrator.load(job.run.local, model).predict(rows[7:])["prediction"]
    assert stored["classes"] == list(classes)
    assert stored["counts"] == confusion_matrix(rows["y"][7:], predicted).tolist()
    assert f"On all {len(rows) - 7} validation rows" in Page(job)["outputs"]
    job.best.best_step += 1
    assert outputs(job) is None


def test_a_large_split_is_sampled_all_over_and_rare_classes_are_pooled(tmp_path, monkeypatch):
    monkeypatch.setattr(sample_outputs, "MOST_ROWS", 100)
    monkeypatch.setattr(sample_outputs, "MOST_CLASSES", 2)
    rows = table(np.repeat(list("abcd"), [40, 200, 40, 120]))
    stored, job = shown(tmp_path, train=rows, validation=rows, target="y")
    assert stored["classes"] == ["b", "d"]
    assert np.sum(stored["counts"], 1).tolist() == [50, 30, 20]
    text = Page(job)["outputs"]
    assert "all others" in text and "100 of the 400" in text


def test_ignored_tokens_are_not_counted(tmp_path):
    inputs = np.random.default_rng(0).integers(0, 4, (40, 6))
    file = tmp_path / "tokens.npz"
    np.savez(file, inputs=inputs, labels=np.where(inputs == 0, -100, inputs))
    model = {"name": "torch.nn:Embedding", "num_embeddings": 4, "embedding_dim": 4}
    stored, _ = shown(tmp_path, model, train=file, validation=file, kind="tokens")
    assert np.sum(stored["counts"]) == np.count_nonzero(inputs)


@pytest.mark.parametrize("targets", [["price"], ["price", "area"]])
def test_regression_is_shown_in_the_users_units(tmp_path, targets):
    x = np.linspace(0, 1, 60)
    rows = pd.DataFrame({"x": x, "price": 1e5 + 3e4 * x, "area": 80 - 7.5 * x})[["x", *targets]]
    stored, job = shown(tmp_path, train=rows, validation=rows, target=targets, problem="regression")
    predicted = orchestrator.load(job.run.local).predict(rows)
    assert list(stored["targets"]) == targets
    for name, column in zip(targets, predicted, strict=True):
        expected = np.column_stack([rows[name], predicted[column]])
        np.testing.assert_allclose(stored["targets"][name], expected, rtol=1e-5)
    assert Page(job).source.count('<circle class="val"') >= 60 * len(targets)


def test_a_forecast_follows_its_past_in_the_users_units(tmp_path):
    time = np.arange(90.0)
    rows = pd.DataFrame({"wave": np.sin(time), "level": 500 + 2 * time})
    settings = {"window": 8, "horizon": 4, "target": "level"}
    stored, job = shown(tmp_path, train=rows, validation=rows[:41], **settings)
    model = orchestrator.load(job.run.local)
    for start, window in zip((0, 10, 20), stored["windows"], strict=True):
        seen = window["past"]["level"] + window["true"]["level"]
        np.testing.assert_allclose(seen, rows["level"][start : start + 12], rtol=1e-5)
        expected = model.predict(rows[start : start + 8])["prediction"]
        np.testing.assert_allclose(window["predicted"]["level"], expected, rtol=1e-5)
    assert "level, window 3" in Page(job)["outputs"]


def test_a_missing_target_is_not_shown_as_a_true_value(tmp_path):
    rows = pd.DataFrame({"level": 500 + 2 * np.arange(90.0)})
    held_out = rows[:41].copy()
    held_out.loc[9, "level"] = np.nan
    stored, _ = shown(tmp_path, train=rows, validation=held_out, window=8, horizon=4)
    [true] = stored["windows"][0]["true"].values()
    assert true.pop(1) is None
    assert true == pytest.approx([516, 520, 522], rel=1e-5)


class NoPredict(orchestrator.Task):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 5)

    def step(self, batch):
        return orchestrator.Step(self.layer(batch["inputs"]).square().mean())


class PredictsElse(NoPredict):
    def predict(self, batch):
        return self.layer(batch["inputs"])[:, None]


@pytest.mark.parametrize(
    ("model", "validation"), [(NoPredict, 0.2), (PredictsElse, 0.2), ("mlp", 0)]
)
def test_nothing_to_show_is_no_error(tmp_path, model, validation):
    rows = table(np.repeat(["a", "b"], 20))
    stored, job = shown(tmp_path, {"name": model}, train=rows, validation=validation, target="y")
    assert stored is None and "outputs" not in Page(job)
