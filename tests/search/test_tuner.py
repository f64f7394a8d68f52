"""Whole sweeps with Tune's own searchers, schedulers and loggers, and with a user's."""

import json
import shutil
import struct
from pathlib import Path

import optuna
import pytest
from tensorboardX.proto.event_pb2 import Event

import orchestrator
from orchestrator.cli.main import run
from orchestrator.runs.journal import read_state
from orchestrator.storage import Folder
from tests.jobs.project import Project, assert_nothing_left, grid, weights

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("ray_cluster")]

MINE = str(Path(__file__).with_name("user_components.py"))


@pytest.fixture
def project(tmp_path, empty_mlflow_store):
    return Project(tmp_path / "project", empty_mlflow_store)


def scripted(project, curves, **sweep):
    """One update and one validation for each score."""
    train = {"epochs": len(curves[0]), "batch_size": 160}
    sweep = grid("model.losses", curves, **sweep)
    return project.experiment(model="net.py:Scripted", train=train, sweep=sweep, tracking=False)


def diary(project, **arguments):
    return {"name": f"{MINE}:Diary", "file": str(project.folder / "diary"), **arguments}


def heard(project):
    return [json.loads(line) for line in (project.folder / "diary").read_text().splitlines()]


def tensorboard_curve(folder, tag):
    """A record is its length, a checksum, an event and a checksum."""
    [file] = folder.glob("events.out.tfevents.*")
    content, curve = file.read_bytes(), []
    while content:
        (size,) = struct.unpack("<Q", content[:8])
        event, content = Event.FromString(content[12 : 12 + size]), content[16 + size :]
        curve += [(event.step, v.simple_value) for v in event.summary.value if v.tag == tag]
    return curve


def test_optunas_searcher_and_tensorboard_through_an_interruption(project, tmp_path):
    space = {
        "optimizer.lr": {"loguniform": [1e-4, 0.3]},
        "model.fault": {"choice": ["none", "mild", "slight", "nan"]},
    }
    callbacks = ["ray.tune.logger.TBXLoggerCallback", diary(project, signal_at=9)]
    sweep = {"search": "ray.tune.search.optuna.OptunaSearch", "space": space, "trials": 16}
    sweep |= {"asha": False, "concurrency": 1, "callbacks": callbacks}
    experiment = project.experiment(sweep=sweep, seed=3, train={"epochs": 2}, tracking=False)
    with pytest.raises(KeyboardInterrupt):
        orchestrator.sweep(experiment, tmp_path / "run", quiet=True)

    result = orchestrator.resume(tmp_path / "run", quiet=True)

    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=3))
    distributions = {
        "model.fault": optuna.distributions.CategoricalDistribution(space["model.fault"]["choice"]),
        "optimizer.lr": optuna.distributions.FloatDistribution(1e-4, 0.3, log=True),
    }
    distributions = {key: distributions[key] for key in space}
    assert {trial.status for trial in result.trials} == {"completed", "diverged"}
    for trial in result.trials:
        asked, name = study.ask(distributions), f"trial-{trial.trial}"
        assert trial.params == asked.params
        told = [entry for entry in heard(project) if entry["trial"] == name]
        if trial.status == "diverged":
            study.tell(asked, state=optuna.trial.TrialState.FAIL)
            assert told[-1]["what"] == "error"
            continue
        history = json.loads((tmp_path / f"run/trials/{trial.trial}/history.json").read_text())
        losses = [entry["val/loss"] for entry in history["history"] if "val/loss" in entry]
        study.tell(asked, losses[-1])
        *results, end = told[-3:]
        assert [(r["training_iteration"], r["step"], r["val/loss"]) for r in results] == [
            (1, 5, losses[0]),
            (2, 10, losses[1]),
        ]
        assert (results[0]["config"], end["what"]) == (trial.params, "complete")
        logged = tensorboard_curve(tmp_path / "run" / "tune" / name, "ray/tune/val/loss")
        assert logged == [(1, pytest.approx(losses[0])), (2, pytest.approx(losses[1]))]
    assert "OptunaSearch" in (tmp_path / "run" / "report.html").read_text()
    assert_nothing_left()


def test_median_stopping_knows_the_earlier_trials_when_a_sweep_is_extended(project, tmp_path):
    """The running means at the second validation are 0.5, 0.3 and 0.1."""
    curves = [[0.5] * 4, [0.3] * 4, [0.1] * 4, [0.9, 0.35, 0.0, 0.0], [0.9, 0.2, 0.2, 0.2]]
    median = {"name": "ray.tune.schedulers.MedianStoppingRule", "min_samples_required": 3}
    median |= {"time_attr": "training_iteration", "grace_period": 2}
    orchestrator.sweep(scripted(project, curves, scheduler=median, trials=3), tmp_path / "run")

    result = orchestrator.resume(tmp_path / "run", ["sweep.trials=5"], quiet=True)

    endings = [(trial.status, trial.steps) for trial in result.trials]
    assert endings == [("completed", 4)] * 3 + [("stopped", 2), ("completed", 4)]


def hyperband(project, **sweep):
    """Tune's first bracket runs 3 trials to the end. Its second halves 5 at their third epoch."""
    rates = [1e-4, 2e-4, 3e-4, 2e-3, 8e-3, 5e-4, 4e-3, 1e-3]
    scheduler = {"name": "ray.tune.schedulers.HyperBandScheduler", "max_t": 9}
    sweep = grid("optimizer.lr", rates, scheduler=scheduler, **sweep)
    return project.experiment(sweep=sweep, train={"epochs": 9}, tracking=False)


def test_hyperband_pauses_trials_and_the_best_go_on_bit_for_bit(project, tmp_path):
    result = orchestrator.sweep(hyperband(project), tmp_path / "run", quiet=True)

    endings = [(trial.status, trial.steps) for trial in result.trials]
    whole, cut = ("completed", 45), ("stopped", 15)
    assert endings == [whole, whole, whole, cut, whole, cut, whole, cut]
    assert [start["step"] for start in project.starts()] == [0] * 8 + [15, 15]
    assert "the scheduler" in (tmp_path / "run" / "report.html").read_text()
    alone = project.experiment(optimizer={"lr": 8e-3}, train={"epochs": 9}, tracking=False)
    orchestrator.train(alone, tmp_path / "alone", quiet=True)
    assert weights(tmp_path / "run/trials/4/last") == weights(tmp_path / "alone/last")
    assert_nothing_left()


def test_trials_that_were_paused_at_an_interruption_go_on_from_there(project, tmp_path):
    experiment = hyperband(project, callbacks=diary(project, signal_at=3 * 9 + 3 * 3))
    with pytest.raises(KeyboardInterrupt) as raised:
        orchestrator.sweep(experiment, tmp_path / "run", quiet=True)
    assert [(t.status, t.steps) for t in raised.value.result.trials[3:5]] == [("pending", 15)] * 2

    result = orchestrator.resume(tmp_path / "run", quiet=True)

    # In the new brackets, the three that had begun are the ones that run to the end.
    assert [trial.steps for trial in result.trials] == [45] * 8
    assert [start["step"] for start in project.starts()].count(0) == 8
    assert "sweep.scheduler stopped no trial" in read_state(Folder.at(tmp_path / "run")).notices[-1]


def test_a_users_searcher_may_run_out_and_their_scheduler_end_it_or_raise(
    project, tmp_path, capsys
):
    rates, mine = [0.1, 0.01, 0.2], Path(shutil.copy(MINE, project.folder / "parks.py"))
    sweep = {"search": {"name": f"{MINE}:Listed", "settings": [{"optimizer.lr": r} for r in rates]}}
    sweep |= {"scheduler": f"{mine}:Parks", "space": {"optimizer.lr": {"uniform": [0.001, 1]}}}
    file = project.write(sweep=sweep | {"concurrency": 1}, tracking=False)

    assert run(["sweep", str(file), "--out", str(tmp_path / "run")]) == 0

    said = capsys.readouterr().out
    assert "ended the search at 3 trials" in said and "3 of 3 trials" in said
    assert "goes on with no paused trial" in said
    result = orchestrator.status(tmp_path / "run")
    assert [(t.status, t.steps) for t in result.trials] == [
        ("stopped", 5),
        ("completed", 15),
        ("stopped", 5),
    ]

    enough = "sweep.search.settings=[{optimizer.lr: 0.4}, {optimizer.lr: 0.01}]"
    confirm = "sweep.confirm={top: 1, seeds: 2}"
    assert run(["sweep", str(file), enough, confirm, "--out", str(tmp_path / "ends")]) == 0
    state = read_state(Folder.at(tmp_path / "ends"))
    assert {(t.status, t.steps) for t in state.searched} == {("stopped", 5)}
    assert state.confirmation
    starts = len(project.starts())
    assert orchestrator.resume(tmp_path / "ends", quiet=True).status == "finished"
    assert len(project.starts()) == starts

    high = "sweep.search.settings=[{optimizer.lr: 0.9}]"
    assert run(["sweep", str(file), high, "--out", str(tmp_path / "raises")]) == 1

    said = capsys.readouterr().err
    assert "the scheduler's own complaint" in said and "site-packages" not in said
    assert orchestrator.status(tmp_path / "raises").status == "failed"
    mine.write_text(mine.read_text().replace("> 0.5:", "> 1:"))
    assert orchestrator.resume(tmp_path / "raises", quiet=True).status == "finished"
    assert_nothing_left()
