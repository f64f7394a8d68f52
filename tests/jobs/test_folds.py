"""Cross-validated runs and sweeps, and the mean of their models."""

import json
import math
import os
import signal
import threading

import mlflow.pyfunc
import numpy as np
import onnxruntime
import pandas as pd
import pytest

import orchestrator
from orchestrator.cli.main import run
from orchestrator.data.prepare.cache import prepare
from orchestrator.storage import Folder
from orchestrator.training.folds import cross_validate
from tests.jobs.project import Project, weights
from tests.training.helpers import Recorder


@pytest.fixture
def project(tmp_path, empty_mlflow_store):
    return Project(tmp_path / "project", empty_mlflow_store)


@pytest.mark.parametrize("target", ["kind", "c"])
def test_the_mean_of_the_fold_models_predicts_is_scored_and_is_exported(project, tmp_path, target):
    data = {"folds": 3, "test": "test.csv", "target": target}
    file, out = project.write(model="mlp", data=data), tmp_path / "run"
    assert run(["train", str(file), "--in-process", "--out", str(out)]) == 0

    folders, frame = sorted((out / "best").glob("fold?")), pd.read_csv(project.folder / "test.csv")
    scores = [json.loads((own / "model.json").read_text())["metrics"] for own in folders]
    metrics = orchestrator.status(out).best.metrics
    assert metrics["val/loss"] == pytest.approx(np.mean([own["val/loss"] for own in scores]))
    assert (len(folders), metrics["val/rows"]) == (3, 200)
    each = [orchestrator.load(own).predict(frame).select_dtypes("number") for own in folders]
    found = orchestrator.load(out).predict(frame)
    np.testing.assert_allclose(found.select_dtypes("number"), np.mean(each, 0), atol=1e-5)
    evaluated = orchestrator.load(out).evaluate(frame)
    [(name, value)] = [(k, v) for k, v in evaluated.items() if k.endswith(("accuracy", "mae"))]
    by_hand = (
        (found.prediction == frame.kind) if target == "kind" else abs(found.prediction - frame.c)
    )
    assert value == pytest.approx(by_hand.mean(), abs=1e-5)
    assert metrics[f"test/{name.rpartition('/')[2]}"] == pytest.approx(value, abs=1e-5)

    assert run(["export", str(out), "--format", "mlflow", "-o", str(tmp_path / "model")]) == 0
    served = mlflow.pyfunc.load_model(str(tmp_path / "model"))
    pd.testing.assert_frame_equal(served.predict(frame), found)
    assert run(["export", str(out), "--format", "onnx", "-o", str(tmp_path / "model.onnx")]) == 0
    names = [one.name for one in onnxruntime.InferenceSession(tmp_path / "model.onnx").get_inputs()]
    assert names == ["inputs", "inputs_fold2", "inputs_fold3"]


def test_a_stop_at_the_end_of_a_fold_holds_when_the_trial_is_run_again(project, tmp_path):
    experiment = project.experiment(data={"folds": 2}, train={"epochs": 1, "callbacks": []})
    data = prepare(experiment, Folder.at(tmp_path / "data"), engine="local").open()
    for _ in range(2):
        outcome = cross_validate(experiment, data, Folder.at(tmp_path), Recorder(stop_at=4))
        assert (outcome.status, outcome.steps) == ("stopped", 4)
    assert not (tmp_path / "folds/fold2").exists()


def test_poor_trials_skip_folds_and_an_interrupted_search_ends_alike(project, tmp_path):
    space = {"optimizer.lr": {"loguniform": [1e-4, 0.3]}}
    space["optimizer.name"] = {"choice": ["adamw", "sgd"]}
    space["optimizer.momentum"] = {"uniform": [0.5, 0.9], "when": {"optimizer.name": "sgd"}}

    def interrupt():
        project.wait_for_pause()
        os.kill(os.getpid(), signal.SIGTERM)
        project.let_go()

    settings = {"sweep": {"search": "bayes", "space": space, "trials": 16}, "tracking": False}
    settings["sweep"]["asha"] = {"promote": False}
    settings |= {"data": {"folds": 3}, "train": {"epochs": 2, "batch_size": 64}}
    here = {"quiet": True, "in_process": True}
    whole = orchestrator.sweep(project.experiment(**settings), tmp_path / "whole", **here)
    (project.folder / "starts").unlink()
    earlier_folds = sum(math.ceil(trial.steps / 6) for trial in whole.trials[:13])
    cut = project.experiment(pause_at=2, pause_in=earlier_folds, **settings)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt) as raised:
        orchestrator.sweep(cut, tmp_path / "cut", **here)
    assert len(raised.value.result.trials) >= 14
    resumed = orchestrator.resume(tmp_path / "cut", **here)

    stories = [[(t.params, t.status, t.steps) for t in own.trials] for own in (whole, resumed)]
    assert stories[0] == stories[1]
    assert {t.steps for t in whole.trials if t.status == "completed"} == {18}
    assert min(trial.steps for trial in whole.trials) == 3
    assert whole.trials[whole.best.trial].status == "completed"
    assert weights(tmp_path / "cut/best/fold3") == weights(tmp_path / "whole/best/fold3")
