"""A series' filled-in targets count in no loss and no metric."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import orchestrator
from orchestrator.cli.main import run
from orchestrator.config.train import TrainConfig
from orchestrator.datainfo import DataInfo
from orchestrator.training.objective import Objective

WINDOW, ROWS, TRAINED = 4, 300, 240
OWN = """
import torch, orchestrator

class Constant(torch.nn.Module):
    def __init__(self, data):
        super().__init__()
        self.level, self.shape = torch.nn.Parameter(torch.zeros(())), data.label_shape

    def forward(self, inputs):
        return self.level.expand(len(inputs), *self.shape)

class OwnLoss(orchestrator.Task):
    def __init__(self, data):
        super().__init__()
        self.net = Constant(data)

    def predict(self, batch):
        return self.net(batch["inputs"])

    def step(self, batch):
        return orchestrator.Step((self.predict(batch) - batch["labels"]).square().mean())

def squared(outputs, labels):
    return (outputs - labels).square().mean()
"""


@pytest.fixture
def values(tmp_path, monkeypatch):
    """Standardised, with NaN for 47% of them."""
    monkeypatch.chdir(tmp_path)
    random = np.random.default_rng(0)
    y = np.where(random.random(ROWS) < 0.47, np.nan, random.normal(5, 2, ROWS))
    frame = pd.DataFrame({"date": pd.date_range("2020-01-01", periods=ROWS), "y": y})
    frame.to_csv("rows.csv", index=False)
    (tmp_path / "own.py").write_text(OWN)
    (tmp_path / "e.yaml").write_text(
        "model: own.py:Constant\ndata: {train: rows.csv, window: 4}\ntracking: false\n"
        "train: {epochs: 1, batch_size: 1000, grad_clip: null}\noptimizer: {name: sgd, lr: 0.5}\n"
    )
    return (y - np.nanmean(y[:TRAINED])) / np.nanstd(y[:TRAINED])


def targets(values, first, stop, horizon):
    return np.lib.stride_tricks.sliding_window_view(values[first:stop], horizon)


def trained(*overrides):
    assert run(["train", "e.yaml", "--in-process", "--out", "run", *overrides]) == 0
    return json.loads(Path("run/result.json").read_text())


@pytest.mark.parametrize(
    "overrides",
    [["train.metrics=[rmse]"], ["train.grad_accum_steps=7", "train.loss=own.py:squared"]],
)
def test_training_validation_baselines_and_evaluate_use_measured_targets(values, overrides):
    result = trained("data.horizon=3", *overrides)
    level = np.nanmean(targets(values, WINDOW, TRAINED, 3))  # where one step of this rate lands
    held_out = targets(values, TRAINED, ROWS, 3)
    mse, metrics = np.nanmean((held_out - level) ** 2), result["best"]["metrics"]
    assert [metrics["val/loss"], metrics["val/mse"]] == pytest.approx([mse, mse], rel=1e-5)
    assert metrics.get("val/rmse", mse**0.5) == pytest.approx(mse**0.5, rel=1e-5)
    last = pd.Series(values).ffill().to_numpy()[TRAINED - 1 : ROWS - 3, None]
    naive = result["baselines"]["metrics"]["last_value"]["val/mse"]
    assert naive == pytest.approx(np.nanmean((held_out - last) ** 2), rel=1e-5)
    everywhere = np.nanmean(np.abs(targets(values, WINDOW, ROWS, 3) - level))
    assert orchestrator.load("run").evaluate("rows.csv")["mae"] == pytest.approx(everywhere, 1e-5)


def test_a_loss_of_the_models_own_gets_only_complete_windows(values, capsys):
    result = trained("model=own.py:OwnLoss", "data.horizon=2", "train.grad_accum_steps=100")
    learnt, held_out = (
        cut[~np.isnan(cut).any(1)]
        for cut in (targets(values, WINDOW, TRAINED, 2), targets(values, TRAINED, ROWS, 2))
    )
    expected = np.mean((held_out - learnt.mean()) ** 2)
    assert result["best"]["metrics"]["val/loss"] == pytest.approx(expected, rel=1e-5)
    assert "a target is missing" in " ".join("".join(capsys.readouterr()).split())


def test_a_loss_that_finds_no_complete_window_is_refused(values, capsys):
    assert run(["train", "e.yaml", "--in-process", "model=own.py:OwnLoss", "data.horizon=30"]) == 2
    assert "label_mask" in capsys.readouterr().err


def rooted(outputs, labels):
    return (outputs - labels).square().mean().sqrt()


def last_step(outputs, labels):
    return (outputs - labels)[:, -1].abs().mean(1)


@pytest.mark.parametrize(
    ("loss", "expected"),
    [("mae", 8 / 3), ("torch.nn:L1Loss", 8 / 3), (rooted, (26 / 3) ** 0.5), (last_step, 4)],
)
def test_each_kind_of_loss_leaves_out_what_was_filled_in(loss, expected):
    info = DataInfo(
        kind="series", input_shape=(1, 1), problem="regression", label_shape=(2, 1), masks_gaps=True
    )
    labels = torch.tensor([[1.0, 100.0], [3.0, 4.0]])[..., None]
    outputs = torch.zeros_like(labels, requires_grad=True)
    batch = {"labels": labels, "label_mask": labels < 100}
    step = Objective(info, TrainConfig(loss=loss))(outputs, batch)
    step.loss.backward()
    assert step.loss.item() == pytest.approx(expected) and outputs.grad[0, 1] == 0
