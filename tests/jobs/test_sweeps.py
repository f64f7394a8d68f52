"""Whole jobs. One on the shared cluster pays for starting its slots, so it checks a lot."""

import json
import os
import signal
import threading
from pathlib import Path

import pandas
import pytest
import ray
import torch
from mlflow import MlflowClient
from safetensors.torch import load_file

import orchestrator
from orchestrator.cli.main import run
from tests.jobs.project import Project, assert_nothing_left, grid, weights
from tests.waiting import wait_for


@pytest.mark.ray
@pytest.mark.usefixtures("ray_cluster")
def test_a_users_project_on_two_workers(tmp_path, empty_mlflow_store, monkeypatch, capsys):
    project = Project(tmp_path / "mes données" / ("long" * 40), empty_mlflow_store)
    (project.folder / "models").mkdir()
    (project.folder / "models" / "__init__.py").write_text("WIDTH = 12")
    (project.folder / "mine.py").write_text(
        "from models import WIDTH\nfrom net import Net\n\n"
        "def Mine(data):\n    return Net(data, WIDTH)\n"
    )
    client = MlflowClient(project.uri)
    other = client.get_run(client.create_run("0").info.run_id)
    monkeypatch.setenv("MLFLOW_RUN_ID", other.info.run_id)
    monkeypatch.chdir(project.folder)
    rates = [1e-4, 0.05, 1e-3]
    sweep = grid("optimizer.lr", rates, concurrency=4)
    project.write(model="mine.py:Mine", data={"test": "test.csv"}, sweep=sweep)

    assert run(["sweep", "exp.yaml", "scaling.workers=2", "--out", "my run", "--json"]) == 0

    said = capsys.readouterr()
    result = json.loads(said.out)
    assert result == json.loads(Path("my run/result.json").read_text())
    assert "concurrency is lowered from 4 to 1" in said.err
    assert (result["status"], result["best"]["params"]) == ("finished", {"optimizer.lr": 0.05})
    starts = project.starts()
    assert (len(starts), len({start["pid"] for start in starts})) == (6, 2)
    scored = orchestrator.load("my run").evaluate("test.csv")
    assert result["best"]["metrics"]["test/loss"] == pytest.approx(scored["loss"], rel=1e-5)
    assert (scored["rows"], result["best"]["metrics"]["val/rows"]) == (41, 40)
    assert result["baselines"]["metrics"]["boosted_trees"]["test/rows"] == 41
    assert "test/loss" in result["baselines"]["comparable"] and "boosted trees" in said.err

    runs = {r.info.run_id: r for r in project.runs()}
    parent = runs.pop(result["mlflow"]["run_id"])
    assert (parent.info.status, len(runs)) == ("FINISHED", 3)
    for trial, rate in zip(result["trials"], rates, strict=True):
        child = runs[trial["mlflow_run_id"]]
        assert child.data.tags["mlflow.parentRunId"] == parent.info.run_id
        assert (child.info.status, float(child.data.params["optimizer.lr"])) == ("FINISHED", rate)
        curve = project.curve(child.info.run_id, "val/loss")
        assert [step for step, _ in curve] == [5, 10, 15]
        assert min(value for _, value in curve) == trial["metrics"]["val/loss"]
    logged = client.download_artifacts(parent.info.run_id, "best", str(tmp_path))
    assert weights(Path(logged)) == weights(Path("my run/best"))
    assert client.get_run(other.info.run_id).to_dictionary() == other.to_dictionary()
    assert_nothing_left()


@pytest.mark.ray
@pytest.mark.usefixtures("ray_cluster")
def test_one_slot_serves_good_and_bad_trials(project, tmp_path, capsys):
    def model(**arguments):
        return {"name": "net.py:Net", **arguments}

    models = [model(), model(fault="nan"), model(fault="raise"), model(fault="raise", tag=1)]
    models += [model(width=200 + n) for n in range(195)] + [model()]
    experiment = project.experiment(
        train={"epochs": 1}, sweep=grid("model", models), tracking=False
    )

    result = orchestrator.sweep(experiment, tmp_path / "run")

    statuses = [trial.status for trial in result.trials]
    assert statuses == ["completed", "diverged", "failed", "failed"] + ["completed"] * 196
    assert result.trials[2].params == {"model": model(fault="raise")}
    said = "".join(capsys.readouterr())
    assert said.count("ValueError: the model's own complaint") == 1
    assert 'net.py", line' in said and "site-packages" not in said and "loop.py" not in said
    trials = tmp_path / "run" / "trials"
    assert weights(trials / "0" / "best") == weights(trials / "199" / "best")
    starts = project.starts()
    assert len({start["pid"] for start in starts}) == 1
    assert starts[-1]["memory"] < 1.05 * starts[20]["memory"]
    assert list(result.to_pandas()["status"]) == statuses
    assert_nothing_left()


def test_the_best_validation_wins_and_asha_stops_the_poor(project, tmp_path):
    curves = [[0.5, 0.1] + [0.9] * 148, [0.4] + [0.3] * 149, [0.8] + [0.0] * 149]
    experiment = project.experiment(
        model="net.py:Scripted",
        train={"epochs": 150, "batch_size": 160},
        sweep=grid("model.losses", curves, asha={"grace": 1}),
        tracking=False,
    )
    result = orchestrator.sweep(experiment, tmp_path / "run", quiet=True, in_process=True)
    endings = [(trial.status, trial.steps) for trial in result.trials]
    assert endings == [("completed", 150), ("completed", 150), ("stopped", 1)]
    assert (result.best.trial, result.best.step) == (0, 2)
    assert load_file(tmp_path / "run/best/model.safetensors")["updates"] == 2
    scored = orchestrator.load(tmp_path / "run").evaluate(project.folder / "test.csv")
    assert scored["loss"] == result.best.metrics["val/loss"] == pytest.approx(0.1)
    assert "val/loss" not in result.baselines.comparable, "it is the model's own"


def test_a_run_without_validation_keeps_its_last_model_and_tests_it(project, tmp_path, capsys):
    file = project.write(data={"validation": 0, "test": "test.csv"})
    assert run(["train", str(file), "--out", str(tmp_path / "run"), "--in-process"]) == 0
    result = orchestrator.status(tmp_path / "run")
    assert (result.status, result.best.step) == ("finished", 21)
    assert weights(tmp_path / "run" / "best") == weights(tmp_path / "run" / "last")
    scored = orchestrator.load(tmp_path / "run").evaluate(project.folder / "test.csv")
    assert result.best.metrics["test/loss"] == pytest.approx(scored["loss"])
    assert "test/loss=" in capsys.readouterr().out
    assert "test/loss" in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.ray
@pytest.mark.usefixtures("ray_cluster")
def test_a_rank_that_raises_alone_fails_its_trial_as_all_would(project, tmp_path, capsys):
    sweep = grid("model.fault", ["raise", "raise on rank 1"])
    file = project.write(sweep=sweep, scaling={"workers": 2}, tracking=False)
    assert run(["sweep", str(file), "--out", str(tmp_path / "run"), "--json"]) == 1
    said = capsys.readouterr()
    [error] = {trial["error"] for trial in json.loads(said.out)["trials"]}
    assert error.endswith("own complaint")
    assert said.err.count("ValueError: the model's own complaint") == 1
    assert len(project.starts()) == 4, "no trial is tried again"
    assert_nothing_left()


@pytest.mark.ray
@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.usefixtures("real_slots")
def test_ranks_that_raise_or_hang(project, tmp_path, capsys):
    faults = ["raise", "hang on rank 1"]
    scaling = {"workers": 2, "timeout": 10, "max_failures": 0}
    file = project.write(sweep=grid("model.fault", faults), scaling=scaling)

    assert run(["sweep", str(file), "--out", str(tmp_path / "run"), "--json"]) == 1

    said = capsys.readouterr()
    result = json.loads(said.out)
    assert [result["status"]] + [trial["status"] for trial in result["trials"]] == ["failed"] * 3
    errors = [trial["error"] for trial in result["trials"]]
    assert "timed out" in errors[1] and "scaling.timeout" in errors[1]
    assert said.err.count("ValueError: the model's own complaint") == 1
    assert len(project.starts()) == 4, "no trial is tried again"
    assert [r.info.status for r in project.runs()] == ["FAILED"] * 3
    assert_nothing_left()


@pytest.mark.ray
@pytest.mark.usefixtures("ray_cluster")
@pytest.mark.usefixtures("real_slots")
def test_a_signal_while_the_slot_waits_for_cpus(project, tmp_path):
    taken = ray.util.placement_group([{"CPU": 2}])
    ray.get(taken.ready())

    def interrupt():
        table = ray.util.placement_group_table
        wait_for(lambda: any(group["state"] == "PENDING" for group in table().values()))
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=interrupt).start()
    try:
        assert run(["train", str(project.write()), "--out", str(tmp_path / "run")]) == 143
    finally:
        ray.util.remove_placement_group(taken)
    assert orchestrator.status(tmp_path / "run").status == "interrupted"
    assert_nothing_left()


@pytest.mark.ray
@pytest.mark.usefixtures("ray_cluster")
def test_too_much_asked_of_the_cluster_leaves_the_folder_free(project, tmp_path, capsys):
    arguments = ["train", str(project.write()), "--out", str(tmp_path / "run")]
    for override, needs in [("workers=8", "8 CPUs"), ("gpus_per_worker=1", "1 GPU")]:
        assert run([*arguments, f"scaling.{override}"]) == 2
        said = capsys.readouterr().err
        assert needs in said and "only 2 CPUs and 0 GPU" in said


def test_a_class_and_a_frame_from_python_swept_confirmed_and_extended(project, tmp_path):
    class Local(torch.nn.Linear):
        def __init__(self, data):
            super().__init__(data.input_shape[0], data.output_size)

    frame = pandas.read_csv(project.folder / "train.csv")
    sweep = grid("data.ignore", [["a", "b"], [], ["c"]], trials=2, confirm={"top": 2, "seeds": 3})
    settings = {"model": Local, "data": {"train": frame, "target": "kind"}, "sweep": sweep}
    settings |= {"optimizer": {"lr": 0.1}, "train": {"epochs": 4}, "tracking": False}

    first = orchestrator.sweep(
        orchestrator.Experiment.from_dict(settings), tmp_path / "run", in_process=True
    )

    ranking = first.confirmation["ranking"]
    assert ([entry["trial"] for entry in ranking], first.confirmation["tied_with"]) == ([1, 0], [])
    assert len({*ranking[0]["scores"], first.best.metrics["val/loss"]}) == 4
    assert first.baselines.metrics["linear"]["val/accuracy"] > 0.85, "it has the winner's columns"
    models = (tmp_path / "run" / "trials").glob("1*/best/model.json")
    assert len({json.dumps(json.loads(m.read_text())["preprocessing"]) for m in models}) == 1
    with pytest.raises(orchestrator.InputError, match="model=Class"):
        orchestrator.resume(tmp_path / "run", in_process=True)

    longer = orchestrator.resume(
        tmp_path / "run", ["sweep.trials=3"], model=Local, data=frame, in_process=True
    )

    assert longer.trials[:2] == first.trials
    assert [entry["trial"] for entry in longer.confirmation["ranking"]] == [1, 2]
    predicted = orchestrator.load(tmp_path / "run", model=Local).predict(frame)
    assert (predicted["prediction"] == frame["kind"]).mean() > 0.85
