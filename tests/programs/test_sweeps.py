"""Whole sweeps of code that trains by itself."""

import json
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest
import torch
from mlflow import MlflowClient

import orchestrator
from orchestrator import Experiment, InputError, RunError
from orchestrator.cli.main import run
from tests.jobs.project import Project, grid, weights
from tests.jobs.test_interruptions import command, kill
from tests.programs.test_commands import EXAMPLES, OWN
from tests.waiting import wait_for

pytestmark = [pytest.mark.ray, pytest.mark.usefixtures("ray_cluster")]

LOSS = {"val/loss": r"loss (\S+)"}
ONE_CPU = {"cpus_per_worker": 1}


def example(name, *overrides):
    return Experiment.from_file(EXAMPLES / name / "experiment.yaml", ["tracking=false", *overrides])


def rates(*values):
    sweep = json.dumps(grid("params.lr", list(values))["space"])
    return ["sweep.search=grid", "sweep.concurrency=1", f"sweep.space={sweep}"]


def test_a_script_is_swept_recorded_and_trained_again(tmp_path, empty_mlflow_store):
    uri = f"sqlite:///{shutil.copy(empty_mlflow_store, tmp_path)}"
    experiment = example("script", *rates(0.03, 1e-5, 1e-6), f"tracking={{uri: '{uri}'}}")
    result = orchestrator.sweep(experiment, tmp_path / "run", quiet=True)
    assert [(t.status, t.steps) for t in result.trials] == [("completed", 9), *[("stopped", 3)] * 2]
    alone = (tmp_path / "run/trials/0/output.log").read_text().splitlines()
    printed = [float(line.split()[-1]) for line in alone if line.startswith("epoch ")]
    assert result.best.metrics == {"val/loss": min(printed)} and min(printed) < 0.1
    history = MlflowClient(uri).get_metric_history(result.trials[0].mlflow_run_id, "val/loss")
    assert [point.value for point in sorted(history, key=lambda point: point.step)] == printed
    assert torch.load(tmp_path / "run/best/model.pt")["0.weight"].shape == (32, 2)
    assert "params.lr" in (tmp_path / "run/report.html").read_text()
    winner = Experiment.from_file(tmp_path / "run/winner.yaml", ["tracking=false"])
    again = orchestrator.train(winner, tmp_path / "again", quiet=True, in_process=True)
    assert again.best.metrics == result.best.metrics


@pytest.mark.parametrize(("name", "good"), [("lightning", 0.03), ("transformers", 0.01)])
def test_a_librarys_trainer_reports_is_stopped_and_keeps_its_checkpoints(tmp_path, name, good):
    experiment = example(f"{name}_script", *rates(good, 1e-7))
    result = orchestrator.sweep(experiment, tmp_path / "run", quiet=True)
    steps = {"lightning": [80, 20], "transformers": [48, 16]}[name]
    assert [t.status for t in result.trials] == ["completed", "stopped"], result.trials
    assert [t.steps for t in result.trials] == steps
    assert result.best.metrics[result.metric] < 0.5 and any((tmp_path / "run/best").iterdir())


def test_a_function_of_scikit_learn_is_swept(tmp_path):
    from sklearn.datasets import load_digits
    from sklearn.model_selection import cross_val_score
    from sklearn.svm import SVC

    result = orchestrator.sweep(example("sklearn_function", "sweep.trials=3"), tmp_path, quiet=True)
    assert result.mode == "max" and {trial.status for trial in result.trials} == {"completed"}
    model = SVC(C=result.best.params["params.penalty"], gamma=result.best.params["params.gamma"])
    expected = cross_val_score(model, *load_digits(return_X_y=True), cv=3).mean()
    assert result.best.metrics == {"val/accuracy": expected}


def test_a_gan_is_swept_by_median_stopping_and_confirmed_on_fresh_seeds(tmp_path):
    settings = ["sweep.trials=3", "sweep.confirm={top: 1, seeds: 2}", "params.epochs=4"]
    settings += ["sweep.scheduler={name: ray.tune.schedulers.MedianStoppingRule, grace_period: 0}"]
    result = orchestrator.sweep(example("gan", *settings), tmp_path, quiet=True)
    [first] = result.confirmation["ranking"]
    assert len(set(first["scores"])) == 2 and first["mean"] < 1
    assert torch.load(tmp_path / "best/gan.pt")[0] == result.best.step
    assert torch.load(tmp_path / f"trials/{result.best.trial}/files/gan.pt")[0] == 4


WAITING = """
import os, pathlib, subprocess, sys, time
from orchestrator import trial

number, done = trial.params["number"], trial.folder / "done"
for step in range(int(done.read_text()) + 1 if done.exists() else 1, 4):
    with open("steps", "a") as steps:
        steps.write(f"{number}.{step} ")
    if (number, step) == (1, 2) and not pathlib.Path("pids").exists():
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        pathlib.Path("pids").write_text(f"{os.getpid()} {child.pid}")
        time.sleep(600)
    trial.report({"val/loss": step - number}, step)
    done.write_text(str(step))
"""


def left_behind(write):
    file = write.folder / "pids"
    wait_for(lambda: file.exists() and file.read_text())
    return lambda: any(psutil.pid_exists(int(pid)) for pid in file.read_text().split())


def test_a_killed_sweep_leaves_no_process_and_repeats_no_finished_trial(write, tmp_path):
    write(WAITING, workdir=".", sweep=grid("params.number", [0, 1, 2]))
    with command("sweep", write.file, "--out", tmp_path / "run", "--address=local") as (_, family):
        running = left_behind(write)
        kill(family())
    wait_for(lambda: not running(), 30)
    (write.folder / "code.py").write_text("raise SystemExit('The run keeps to its own copy.')")
    result = orchestrator.resume(tmp_path / "run", quiet=True)
    steps = (write.folder / "steps").read_text()
    assert steps == "0.1 0.2 0.3 1.1 1.2 1.2 1.3 2.1 2.2 2.3 "
    assert [(t.status, t.metrics["val/loss"]) for t in result.trials] == [
        ("completed", score) for score in (1, 0, -1)
    ]


def test_a_trial_that_hangs_is_killed_and_goes_on_from_its_folder(write, tmp_path):
    experiment = write(WAITING, workdir=".", params={"number": 1}, scaling={"timeout": 4})
    result = orchestrator.train(experiment, tmp_path / "run", quiet=True)
    assert (write.folder / "steps").read_text() == "1.1 1.2 1.2 1.3 "
    assert (result.best.step, result.trials[0].steps) == (1, 3) and not left_behind(write)()


def test_a_signal_interrupts_a_command_that_does_not_report(write, tmp_path):
    write(WAITING, [sys.executable, "code.py"], workdir=".", params={"number": 1})
    with command("train", write.file, "--out", tmp_path / "run", "--in-process") as (process, _):
        running = left_behind(write)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130 and not running()
    assert orchestrator.resume(tmp_path / "run", quiet=True, in_process=True).trials[0].steps == 3


TOGETHER = """
import os, torch, torch.distributed as dist
from orchestrator import trial

def main(loss, prepare=True):
    model = torch.nn.Linear(1, 1)
    if prepare:
        import ray.train.torch
        assert type(ray.train.torch.prepare_model(model)).__name__ == "DistributedDataParallel"
    with open("pids", "a") as pids:
        pids.write(f"{os.getpid()} ")
    for step in range(3):
        total = torch.tensor(dist.get_rank() + 1.0)
        dist.all_reduce(total)
        if loss < 0 and dist.get_rank():
            raise ValueError("rank 1 alone")
        trial.report({"val/loss": loss * total + dist.get_rank()})

if __name__ == "__main__":
    assert not dist.is_initialized() and os.environ["LOCAL_WORLD_SIZE"] == "2"
    dist.init_process_group("gloo")
    main(trial.params["loss"], prepare=False)
"""


@pytest.mark.parametrize("target", ["code.py:main", "code.py"])
def test_several_workers_train_and_stop_together(write, tmp_path, request, target):
    if target == "code.py:main":
        request.getfixturevalue("real_slots")
    sweep = grid("params.loss", [1, 2, 3, -1], asha={"grace": 1})
    experiment = write(TOGETHER, target, workdir=".", sweep=sweep, scaling=ONE_CPU | {"workers": 2})
    *sound, failed = orchestrator.sweep(experiment, tmp_path / "run", quiet=True).trials
    found = [(t.status, t.steps, t.metrics["val/loss"]) for t in sound]
    assert found == [("completed", 3, 3), ("stopped", 1, 6), ("stopped", 1, 9)]
    assert "rank 1 alone" in failed.error
    if target == "code.py:main":
        assert len(set((write.folder / "pids").read_text().split())) == 2


def test_a_pattern_that_never_matches_ends_the_sweep_early(write, tmp_path, capsys):
    sweep = grid("params.n", list(range(20)))
    write("", ["echo", "Loss", "{n}"], metrics=LOSS, sweep=sweep)
    assert run(["sweep", write.file, "--out", str(tmp_path / "run")]) == 2
    assert "matched no line" in capsys.readouterr().err.splitlines()[-1]
    assert len(orchestrator.status(tmp_path / "run").trials) < 6


def test_a_scheduler_that_turns_out_to_pause_is_refused(write, tmp_path):
    source = """
    from ray.tune.schedulers import FIFOScheduler

    class Pausing(FIFOScheduler):
        def on_trial_result(self, *arguments):
            return self.PAUSE
    """
    sweep = grid("params.n", [1, 2], scheduler="code.py:Pausing")
    experiment = write(source, ["echo", "loss", "{n}"], metrics=LOSS, sweep=sweep)
    with pytest.raises(InputError, match="Pausing pauses trials"):
        orchestrator.sweep(experiment, tmp_path / "run", quiet=True)


def test_a_function_from_python_is_swept_and_given_again_to_go_on(tmp_path):
    def square(x, offset):
        return {"val/loss": (x - offset) ** 2}

    sweep = {"trials": 2, "space": {"params.x": {"uniform": [0, 1]}}}
    settings = {"run": square, "params": {"offset": 0.5}, "sweep": sweep, "tracking": False}
    orchestrator.sweep(Experiment.from_dict(settings), tmp_path, quiet=True)
    with pytest.raises(InputError, match="run=function"):
        orchestrator.resume(tmp_path, ["sweep.trials=3"])
    trials = orchestrator.resume(tmp_path, ["sweep.trials=3"], run=square, quiet=True).trials
    assert [t.metrics for t in trials] == [square(t.params["params.x"], 0.5) for t in trials]
    assert len(trials) == 3


def test_our_loop_gives_the_same_run_in_process_and_is_timed_out_alone(
    tmp_path, empty_mlflow_store
):
    project = Project(tmp_path / "project", empty_mlflow_store)
    experiment = project.experiment(data={"test": "test.csv"}, tracking=False)
    threads, results = torch.get_num_threads(), []
    for name in ("ray", "here"):
        result = orchestrator.train(
            experiment, tmp_path / name, quiet=True, in_process=name != "ray"
        )
        files = {path.relative_to(tmp_path / name) for path in (tmp_path / name).rglob("*")}
        results.append((files, weights(tmp_path / name / "best"), result.best.metrics["test/loss"]))
    assert results[0] == results[1] and threads == 1
    hanging = project.experiment(pause_at=2, scaling={"timeout": 3, "max_failures": 0})
    with pytest.raises(RunError, match=r"no sign of progress for 3 s \(scaling.timeout\)"):
        orchestrator.train(hanging, tmp_path / "hung", quiet=True)


def test_the_arguments_of_data_functions_are_swept(tmp_path):
    (own := tmp_path / "own.py").write_text(OWN)
    space = {"data.train.count": {"choice": [20, 40]}, "data.transform.by": {"choice": [0, 1]}}
    data = {"train": f"{own}:rows", "transform": f"{own}:scaled"}
    (held := tmp_path / "held.csv").write_text("a,b\n" + "".join(f"{a},0.5\n" for a in range(8)))
    data["validation"] = str(held)
    train = {"epochs": 1, "batch_size": 10}
    settings = {"model": f"{own}:Echo", "data": data, "train": train, "tracking": False}
    sweep = {"search": "grid", "asha": False, "space": space}
    result = orchestrator.sweep(Experiment.from_dict(settings | {"sweep": sweep}), tmp_path / "run")
    for trial in result.trials:
        assert (trial.steps, trial.metrics["val/rows"]) == (
            trial.params["data.train.count"] / 10,
            8,
        )
        assert (trial.metrics["val/loss"] == 0) == (trial.params["data.transform.by"] == 0)
    assert Path(result.folder, "winner.yaml").read_text().count("by: 0") == 1
