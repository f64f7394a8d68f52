"""When a job fits its baselines, and what it then says."""

import json
import os
import signal
import threading
import time

import numpy as np
import pandas as pd
import pytest
import torch

import orchestrator
from orchestrator import sidecar
from orchestrator.baselines.fitting import Fitting
from orchestrator.cli.main import run
from orchestrator.data.prepare.cache import prepare
from orchestrator.jobs import baselines
from orchestrator.jobs.signals import Signals
from orchestrator.report.job import JobView
from orchestrator.runs.baselines import baselines_of
from orchestrator.runs.journal import read_events, read_state
from orchestrator.storage import Folder
from tests.report.jobs import Page
from tests.runs.record import end_trial, experiment_of, open_journal
from tests.waiting import wait_for


@pytest.fixture
def settings(tmp_path):
    x = np.random.default_rng(0).normal(size=(100, 2))
    frame = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "y": 100 + 30 * x[:, 0]})
    frame.to_csv(tmp_path / "rows.csv", index=False)
    data = {"train": str(tmp_path / "rows.csv"), "target": "y", "test": 0.2}
    return {"model": "mlp", "data": data, "train": {"max_steps": 2}, "tracking": False}


def train(settings, out):
    return orchestrator.train(orchestrator.Experiment.from_dict(settings), out, in_process=True)


def events(out):
    return [event["event"] for event in read_events(Folder.at(out))]


def page_of(out):
    return Page(JobView(read_state(Folder.at(out)), Folder.at(out)))


def test_every_view_says_that_a_baseline_wins_and_none_fits_again(settings, tmp_path, capsys):
    result = train(settings, out := tmp_path / "run")

    names = [f"{split}/{name}" for split in ("val", "test") for name in ("loss", "mse", "mae")]
    assert result.baselines.comparable == result.baselines.better["linear"] == names
    stored = json.loads((out / "result.json").read_text())["baselines"]
    assert stored["metrics"]["linear"]["test/mae"] < 1 < result.best.metrics["test/mae"]
    closing = capsys.readouterr().out
    assert run(["status", str(out)]) == 0
    for text in (closing, capsys.readouterr().out, page_of(out)["baselines"]):
        assert "The linear model beats the trained model in every metric." in text
        assert f"{stored['metrics']['boosted_trees']['val/mse']:.4g}" in text
    assert orchestrator.resume(out, quiet=True).baselines == result.baselines
    assert events(out).count("baselines") == 1


class OwnLoss(orchestrator.Task):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)

    def predict(self, batch):
        return self.layer(batch["inputs"])

    def step(self, batch):
        standard = self.score(self.predict(batch), batch)
        scaled = {"mse": standard.loss.detach()}  # and not in the user's units
        return orchestrator.Step(standard.loss + 1, dict(standard.metrics) | scaled)


def test_a_models_own_loss_and_units_are_not_compared(settings, tmp_path):
    result = train(settings | {"model": OwnLoss}, tmp_path / "run")
    assert result.baselines.comparable == ["val/mae", "test/mae"]
    table, _, note = page_of(tmp_path / "run")["baselines"].partition("Not compared")
    assert "loss" not in table and "mse" not in table and "val/loss, val/mse" in note


class NoPredictions(OwnLoss):
    predict = orchestrator.Task.predict

    def step(self, batch):
        return orchestrator.Step(self.layer(batch["inputs"]).square().mean())


def test_a_model_that_predicts_nothing_is_not_in_the_table(settings, tmp_path, capsys):
    result = train(settings | {"model": NoPredictions}, tmp_path / "run")
    assert (result.baselines.comparable, result.baselines.better) == ([], {})
    said = "".join(capsys.readouterr())
    assert "Not compared" in said and "trained model" not in said and "Error" not in said


@pytest.mark.parametrize("trouble", ["dies", "hangs", "hangs until Ctrl-C"])
def test_a_fit_that_dies_or_hangs_costs_only_itself_and_a_resume_makes_it_good(
    settings, tmp_path, monkeypatch, trouble
):
    with monkeypatch.context() as patch:
        called = threading.Event()
        call = (os._exit, 1) if trouble == "dies" else (time.sleep, 600)
        submit = sidecar.Sidecar.submit

        def with_trouble(self, function, *arguments):
            if arguments[:1] != ("fit",):
                return submit(self, function, *arguments)
            called.set()
            return submit(self, *call)

        patch.setattr(sidecar.Sidecar, "submit", with_trouble)
        finish = baselines.Baselines.finish

        def once_it_hangs(self, winner, *arguments):
            self._running or self._begin(winner.baselines)
            assert called.wait(100)
            if "Ctrl-C" in trouble:
                os.kill(os.getpid(), signal.SIGINT)
            finish(self, winner, *arguments)

        if trouble != "dies":
            patch.setattr(baselines.Baselines, "finish", once_it_hangs)
        patch.setattr(baselines, "PATIENCE_SECONDS", 0.1 if trouble == "hangs" else 600)
        began = time.monotonic()
        result = train(settings, tmp_path / "run")

    assert time.monotonic() - began < 100
    assert (result.status, list(result.baselines.metrics)) == ("finished", ["mean"])
    assert "orchestrator resume" in result.baselines.notes[-1]
    again = orchestrator.resume(tmp_path / "run", quiet=True).baselines
    assert (list(again.metrics), again.notes) == (["mean", "linear", "boosted_trees"], [])


def test_they_wait_for_a_trial_to_start_and_end_up_on_the_winners_data(
    settings, tmp_path, monkeypatch
):
    begun = []
    begin = Fitting.__init__
    monkeypatch.setattr(Fitting, "__init__", lambda *given: (begun.append(1), begin(*given))[1])
    sweep = {"space": {"optimizer.lr": {"uniform": [0.1, 1]}}}
    journal = open_journal(tmp_path / "run", experiment_of(sweep=sweep))
    fitter, state = baselines.Baselines(journal, Signals()), journal.state
    for number, features in enumerate([["b"], ["a", "b"], ["a"]]):
        own = experiment_of(data=settings["data"] | {"features": features})
        journal.record("trial", number=number, repeat=0, draw={}, params={})
        fitter.offer(str(number), own, prepare(own, Folder.at(tmp_path / "cache"), engine="local"))
    fitter.tick()
    assert not begun

    journal.record("started", trial="0", step=0, total_steps=10)
    end_trial(journal, 0, loss=0.9)
    wait_for(lambda: fitter.tick() or state.baselines)
    early = baselines_of(state)
    assert early.metrics["linear"]["val/mae"] > 10
    assert (early.comparable, early.better) == ([], {}), "the leader is not tested yet"

    end_trial(journal, 2, loss=0.1)
    assert baselines_of(state) is None
    fitter.finish(state.best, own, None, lambda: None)
    assert baselines_of(state).metrics["linear"]["val/mae"] < 1
    assert len(begun) == 2
    journal.close()


@pytest.mark.parametrize(
    ("loss", "verdict"),
    [
        (0.50001, "No baseline here beats the winner."),
        (0.49999, "No baseline here beats the winner."),
        (0.4, "The boosted trees beat the winner in val/loss."),
    ],
)
def test_the_verdict_knows_ties_and_notes_stay_text(tmp_path, loss, verdict):
    sweep = {"space": {"optimizer.lr": {"uniform": [0.1, 1]}}}
    journal = open_journal(tmp_path, experiment_of(sweep=sweep), "sweep")
    journal.record("trial", number=0, repeat=0, draw={}, params={})
    end_trial(journal, 0, loss=0.5)
    journal.record("compared", trial="0", baselines="k")
    journal.record("tested", trial="0", metrics={"test/accuracy": 0.9}, own_metrics=[])
    scores = {"boosted_trees": {"val/loss": loss, "test/accuracy": 0.8}}
    journal.record("baselines", baselines="k", scores=scores, notes=["<b>x</b>"], whole=True)
    journal.close()
    shown = page_of(tmp_path)["baselines"]
    assert verdict in shown and "<b>x</b>" in shown
