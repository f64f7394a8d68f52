"""Promotion ASHA in whole jobs. Its policy is tested in tests/control."""

import json

import pytest

import orchestrator
from orchestrator.cli.main import run
from orchestrator.runs.journal import read_events
from orchestrator.search import promotion
from orchestrator.storage import Folder
from tests.jobs.project import weights

LISTENER = """
import json
from ray.tune import Callback

class Listener(Callback):
    def __init__(self, file):
        self.file = file

    def on_trial_result(self, iteration, trials, trial, result, **info):
        with open(self.file, "a") as file:
            print(json.dumps([str(trial), result["step"]]), file=file)
"""


def experiment_of(project, folds=None, **sweep):
    """Each rate is worse than the one before, so that trials come into the best third late.

    Dropout and an EMA make a pause that loses any state show in the weights.
    """
    space = {"optimizer.lr": {"choice": [0.003 / 1.5**place for place in range(12)]}}
    settings = {
        "name": "exp",
        "model": {"name": "mlp", "dropout": 0.2},
        "data": {"train": str(project.folder / "train.csv"), "target": "kind", "folds": folds},
        "train": {"epochs": 5, "ema_decay": 0.5},
        "scaling": {"cpus_per_worker": 1},
        "tracking": {"uri": project.uri},
        "sweep": {"search": "grid", "concurrency": 1, "asha": {"grace": 1}, "space": space},
    }
    settings["sweep"] |= sweep
    return orchestrator.Experiment.from_dict(settings)


def sweep_here(project, folder, **sweep):
    return orchestrator.sweep(experiment_of(project, **sweep), folder, quiet=True, in_process=True)


def events_of(folder, kind):
    return [event for event in read_events(Folder.at(folder)) if event["event"] == kind]


def test_a_promoted_trial_has_the_weights_of_an_unbroken_one_also_if_it_was_retrained(
    project, tmp_path, capsys
):
    folder = tmp_path / "run"
    first = sweep_here(project, folder, trials=3)
    assert [trial.status for trial in first.trials].count("completed") == 2
    assert run(["resume", str(folder), "sweep.trials=12", "--in-process"]) == 0
    assert "starts again" not in capsys.readouterr().out
    assert any(event["retrains"] for event in events_of(folder, "promoted"))
    assert not list(folder.rglob("set-aside"))

    runs = {found.info.run_name: found for found in project.runs()}
    assert len(runs) == 13 and all(found.info.status != "RUNNING" for found in runs.values())
    unbroken = sweep_here(project, tmp_path / "unbroken", trials=12, asha=False)
    result = orchestrator.status(folder)
    curves, whole = result.history(), unbroken.history()
    curves, whole = (frame[frame.metric == "val/loss"] for frame in (curves, whole))
    assert len(curves.merge(whole)) == len(curves) < len(whole)
    for number, trial in enumerate(result.trials):
        own = folder / "trials" / str(number)
        assert any(own.glob("checkpoints/*")) == (trial.status == "completed")
        model = json.loads((own / "best/model.json").read_text())
        assert model["metrics"]["val/loss"] == trial.metrics["val/loss"]
        if trial.status == "completed":
            assert weights(own / "last") == weights(tmp_path / f"unbroken/trials/{own.name}/last")


def test_a_dismissed_trial_keeps_no_checkpoint_of_a_fold_and_is_retrained(project, tmp_path):
    folder = tmp_path / "run"
    first = sweep_here(project, folder, folds=2, trials=3)
    assert [trial.status for trial in first.trials] == ["completed", "completed", "stopped"]
    assert not list((folder / "trials/2").rglob("checkpoints/*"))
    orchestrator.resume(folder, ["sweep.trials=9"], quiet=True, in_process=True)
    assert "2" in [event["trial"] for event in events_of(folder, "promoted") if event["retrains"]]
    assert not list(folder.rglob("set-aside"))
    scores = [
        (event["step"], event["metrics"]["val/loss"])
        for event in events_of(folder, "validated")
        if event["trial"] == "2"
    ]
    assert scores[0] == scores[1] and len(set(scores)) == 3


@pytest.mark.ray
@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.parametrize("listens", [False, True])
def test_the_tuner_promotes_as_a_sweep_in_process_does(project, tmp_path, monkeypatch, listens):
    monkeypatch.setattr(promotion, "MOST_PAUSED", 1)
    (tmp_path / "listener.py").write_text(LISTENER)
    heard = tmp_path / "heard"
    callbacks = [{"name": f"{tmp_path}/listener.py:Listener", "file": str(heard)}]
    experiment = experiment_of(project, trials=12, callbacks=callbacks if listens else [])
    on_ray = orchestrator.sweep(experiment, tmp_path / "ray", quiet=True)
    here = sweep_here(project, tmp_path / "here", trials=12)

    def story(result):
        return [(trial.params, trial.status, trial.steps, trial.metrics) for trial in result.trials]

    assert story(on_ray) == story(here)
    assert any(event["retrains"] for event in events_of(tmp_path / "ray", "promoted"))
    if listens:
        validated = events_of(tmp_path / "ray", "validated")
        expected = {(f"trial-{event['trial']}", event["step"]) for event in validated}
        assert {tuple(json.loads(line)) for line in heard.read_text().splitlines()} == expected


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["mlp", "sweep.search=tpe"], "learn only from trials that have ended"),
        (["mlp", "train.keep_checkpoints=0"], "train.keep_checkpoints is 0"),
    ],
)
def test_promotion_is_refused_where_it_cannot_work(words, cause, tmp_path, capsys):
    out = str(tmp_path / "run")
    assert run(["sweep", *words, "sweep.asha.promote=true", "--in-process", "--out", out]) == 2
    error = " ".join(capsys.readouterr().err.split())
    assert "sweep.asha.promote" in error and cause in error
