"""`sweep --in-process`."""

import os
import random
import signal
import subprocess
import sys
import threading

import pytest
import torch

import orchestrator
from orchestrator.cli.main import run
from tests.jobs.project import grid, weights

SWEEP = {"trials": 8, "concurrency": 1, "space": {"optimizer.lr": {"loguniform": [1e-4, 0.3]}}}
COUNTING = """
import torch
from net import Net
built = []

def Counting(data, deed=None):
    built.append(deed)
    if deed == "flags":
        torch.set_default_dtype(torch.float64)
    if deed == "patch":
        torch.fft.mine = Counting
    return Net(data, 8 + len(built)).float()
"""


def story(result):
    return [(t.params, t.status, t.steps, t.metrics) for t in result.trials], result.best


@pytest.mark.ray
@pytest.mark.usefixtures("ray_cluster")
def test_it_has_the_trials_of_a_serial_sweep_on_ray_and_can_go_on_there(project, tmp_path):
    def experiment(**more):
        sweep = SWEEP | {"search": "random", "asha": {"promote": False}} | more
        return project.experiment(sweep=sweep, data={"test": "test.csv"}, tracking=False)

    on_ray = orchestrator.sweep(experiment(), tmp_path / "ray", quiet=True)
    here = orchestrator.sweep(experiment(), tmp_path / "here", quiet=True, in_process=True)
    assert story(here) == story(on_ray)
    assert {trial.status for trial in here.trials} == {"completed", "stopped"}
    assert weights(tmp_path / "here/best") == weights(tmp_path / "ray/best")
    assert {start["pid"] for start in project.starts()[8:]} == {os.getpid()}

    orchestrator.sweep(experiment(trials=3), tmp_path / "both", quiet=True, in_process=True)
    assert story(orchestrator.resume(tmp_path / "both", ["sweep.trials=8"])) == story(on_ray)


def test_the_command_imports_no_ray(tmp_path):
    script = """
import sys
from orchestrator.cli.main import run
words = "sweep mlp sweep.trials=3 sweep.search=bayes train.epochs=1 tracking=false --in-process"
assert run(words.split()) == 0 and "ray" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=120)


def test_an_interrupted_sweep_ends_as_an_unbroken_one(project, tmp_path):
    def interrupt():
        project.wait_for_pause()
        os.kill(os.getpid(), signal.SIGTERM)
        project.let_go()

    sweep = SWEEP | {"search": "ray.tune.search.optuna.OptunaSearch"}
    file = str(project.write(pause_at=3, pause_in=2, sweep=sweep))
    threading.Thread(target=interrupt).start()
    assert run(["sweep", file, "--in-process", "--out", str(tmp_path / "run")]) == 143
    assert orchestrator.status(tmp_path / "run").trials[2].status == "pending"
    assert run(["resume", str(tmp_path / "run"), "--in-process"]) == 0
    assert len(project.runs()) == 9
    assert run(["sweep", file, "tracking=false", "--in-process", "--out", str(tmp_path / "b")]) == 0
    broken, whole = (orchestrator.status(tmp_path / name) for name in ("run", "b"))
    assert story(broken)[0] == story(whole)[0]


def test_each_trial_finds_the_process_as_the_first_did_or_the_sweep_ends(project, tmp_path):
    (project.folder / "counting.py").write_text(COUNTING)
    sweep = grid("model.deed", [None, "flags", None, "patch", None])
    experiment = project.experiment(model="counting.py:Counting", sweep=sweep, tracking=False)
    try:
        with pytest.raises(orchestrator.RunError, match="without --in-process") as raised:
            orchestrator.sweep(experiment, tmp_path / "run", quiet=True, in_process=True)
    finally:
        vars(torch.fft).pop("mine", None)
    assert [trial.status for trial in raised.value.result.trials] == ["completed"] * 4 + ["pending"]
    assert weights(tmp_path / "run/trials/0/last") == weights(tmp_path / "run/trials/2/last")
    assert torch.get_default_dtype() == torch.float32


def test_a_script_is_swept_and_stopped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fit.py").write_text(
        "import sys\nfrom orchestrator import trial\nfor epoch in (1, 2, 3):\n"
        "    trial.report({'val/loss': float(sys.argv[2]) / epoch})\n"
    )
    sweep = grid("params.x", [3, 6, 1.5], asha={"grace": 1})
    experiment = orchestrator.Experiment.from_dict(
        {"run": "fit.py", "sweep": sweep, "tracking": False}
    )
    result = orchestrator.sweep(experiment, "run", quiet=True, in_process=True)
    found = [(t.status, t.steps, t.metrics["val/loss"]) for t in result.trials]
    assert found == [("completed", 3, 1), ("stopped", 1, 6), ("completed", 3, 0.5)]


@pytest.mark.parametrize(
    ("key", "name"),
    [("scheduler", "schedulers.HyperBandScheduler"), ("callbacks", "logger.TBXLoggerCallback")],
)
def test_a_class_that_needs_ray_is_refused_by_name(tmp_path, capsys, key, name):
    words = ["sweep", "mlp", f"sweep.{key}=ray.tune.{name}", "--in-process"]
    assert run([*words, "--out", str(tmp_path / "run")]) == 2
    assert f"sweep.{key}: ray.tune.{name} needs Ray" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


GLOBAL_DRAWS = """
import random
from ray.tune.search import Searcher

class Searching(Searcher):
    def __init__(self):
        super().__init__("val/loss", "min")
        random.seed(5)

    def suggest(self, trial_id):
        return {"params.x": random.random()}

    def on_trial_complete(self, trial_id, result=None, error=False):
        pass

def main(x):
    return {"val/loss": x, "drawn": random.random()}
"""


def test_a_searcher_and_the_trials_do_not_share_the_global_generator(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(GLOBAL_DRAWS)
    sweep = {"trials": 4, "search": "own.py:Searching", "space": {"params.x": {"uniform": [0, 1]}}}
    settings = {"run": "own.py:main", "seed": 3, "sweep": sweep, "tracking": False}
    experiment = orchestrator.Experiment.from_dict(settings)
    trials = orchestrator.sweep(experiment, "run", quiet=True, in_process=True).trials
    searchers = random.Random(5)
    assert [trial.params["params.x"] for trial in trials] == [searchers.random() for _ in range(4)]
    assert {trial.metrics["drawn"] for trial in trials} == {random.Random(3).random()}


ONCE_PER_PROCESS = """
import argparse, multiprocessing, time
multiprocessing.set_start_method("spawn")
parser = argparse.ArgumentParser()
parser.add_argument("--x", type=float)
x = parser.parse_args().x
print("loss", x, flush=True)
time.sleep(600 if x > 1 else 0)
"""


def test_a_script_gets_a_process_for_each_trial_which_can_be_stopped(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "once.py").write_text(ONCE_PER_PROCESS)
    settings = {"run": "once.py", "metrics": {"val/loss": r"loss (\S+)"}, "tracking": False}
    settings["sweep"] = {"search": "grid", "space": {"params.x": {"choice": [1, 2, 0.5]}}}
    settings["sweep"]["asha"] = {"grace": 1}
    experiment = orchestrator.Experiment.from_dict(settings)
    trials = orchestrator.sweep(experiment, "run", quiet=True, in_process=True).trials
    assert [trial.status for trial in trials] == ["completed", "stopped", "completed"]
