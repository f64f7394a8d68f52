"""Whole jobs in which a trial, a disk or a secret could spoil the result in silence."""

import functools
import json
import shutil

import pytest

import orchestrator
from orchestrator import InputError, RunError
from orchestrator.cli.main import run
from orchestrator.runs.journal import read_state
from orchestrator.storage import Folder
from orchestrator.usercode.resolving import resolve
from tests.jobs.project import grid, weights

MEDDLER = """
import errno, os, pathlib, torch
from net import Net
built = []

def Meddler(data, deed=None, url=None, password=None, unused=None):
    built.extend([deed] * (unused is None))
    if deed == "flags":
        torch.set_default_dtype(torch.float64)
        os.environ["EXTRA"] = "3"
        os.chdir("/")
    if deed == "hook":
        torch.nn.modules.module.register_module_forward_hook(lambda m, x, y: y * 2)
    if deed == "surrogate":
        raise ValueError("no file \\udce9")
    full = pathlib.Path(__file__).with_name("full")
    if deed == "disk" and full.exists():
        raise OSError(errno.ENOSPC, "No space left on device", str(full))
    if url:
        print(url, password)
        assert "hunter2" in url and password == "swordfish"
    here = len(os.listdir()) if os.getcwd() == "/" else 0
    return Net(data, 8 + len(built) + int(os.getenv("EXTRA", 0)) + here).float()
"""


@pytest.fixture
def meddler(project):
    (project.folder / "meddler.py").write_text(MEDDLER)
    return {"name": "meddler.py:Meddler"}


@pytest.mark.ray
@pytest.mark.usefixtures("ray_cluster")
def test_each_trial_finds_its_worker_as_the_first_did(project, meddler, tmp_path):
    deeds = [None, "flags", None, "surrogate", None, "hook", None]
    experiment = project.experiment(model=meddler, sweep=grid("model.deed", deeds), tracking=False)
    result = orchestrator.sweep(experiment, tmp_path / "run", quiet=True)
    found = [weights(tmp_path / f"run/trials/{number}/last") for number in (0, 2, 4, 6, 1, 5)]
    assert len(set(found[:4])) == 1 and len(set(found)) == 3
    assert "ValueError: no file \\udce9" in result.trials[3].error
    pids = [start["pid"] for start in project.starts()]
    assert len(set(pids[:-1])) == 1 and pids[-1] != pids[0]


def test_transforms_of_one_name_are_told_apart(project, tmp_path):
    for name, factor in {"weak": 1, "strong": 0}.items():
        (project.folder / f"{name}.py").write_text(f"def augment(x): return x * {factor}")
    sweep = grid("data.transform", ["weak.py:augment", "strong.py:augment"])
    experiment = project.experiment(sweep=sweep, optimizer={"lr": 0.05}, tracking=False)
    weak, strong = orchestrator.sweep(
        experiment, tmp_path / "run", quiet=True, in_process=True
    ).trials
    assert weak.metrics["val/accuracy"] > 0.7 > 0.5 > strong.metrics["val/accuracy"]


def test_a_swept_argument_that_the_model_passes_over_is_named(project, meddler, tmp_path, capsys):
    space = {"model.unused": {"uniform": [0, 1]}, "optimizer.lr": {"loguniform": [1e-3, 1e-1]}}
    space |= {"model.deed": {"choice": [None, "flags"]}}
    sweep = {"trials": 5, "concurrency": 1, "space": space}
    model = meddler | {"unused": 0.5}
    file = project.write(model=model, sweep=sweep, train={"callbacks": []}, tracking=False)
    sweeping = ["sweep", str(file), "--in-process", "--out", str(tmp_path / "run")]
    for command in (["check", str(file)], sweeping):
        assert run(command) == 0
        warnings = [line for line in capsys.readouterr().out.splitlines() if "is swept" in line]
        assert len(warnings) == 1 and "model.unused" in warnings[0], warnings


def test_a_disk_that_is_full_for_one_trial_interrupts_the_sweep(project, meddler, tmp_path, capsys):
    space = {"model.deed": {"choice": [None, "disk"]}, "optimizer.lr": {"choice": [1e-3, 0.05]}}
    sweep = {"search": "grid", "concurrency": 1, "space": space}
    file = str(project.write(model=meddler, sweep=sweep, tracking=False))
    assert run(["sweep", file, "--out", str(tmp_path / "unbroken"), "--in-process"]) == 0
    (project.folder / "full").touch()
    capsys.readouterr()
    folder = tmp_path / "run"
    assert run(["sweep", file, "--out", str(folder), "--in-process"]) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "No space left" in line and "free some space, then resume" in line
    assert orchestrator.status(folder).status == "interrupted"
    (project.folder / "full").unlink()
    (folder / "experiment.yaml").write_text("")
    resumed, unbroken = (
        orchestrator.resume(folder, in_process=True),
        orchestrator.status(tmp_path / "unbroken"),
    )
    assert "experiment.yaml was empty" in capsys.readouterr().out
    assert (resumed.trials, resumed.best) == (unbroken.trials, unbroken.best)
    good = weights(folder / "best")
    assert good == weights(tmp_path / "unbroken/best")

    own = folder / f"trials/{resumed.best.trial}/best/model.safetensors"
    for damaged in (good[:100], good[:-4] + bytes(4)):
        own.write_bytes(damaged)
        assert orchestrator.resume(folder, quiet=True, in_process=True).status == "finished"
        assert weights(folder / "best") == good
    shutil.rmtree(folder / "best")
    with pytest.raises(RunError, match="is damaged"):
        orchestrator.resume(folder, quiet=True, in_process=True)


@pytest.mark.ray
@pytest.mark.usefixtures("ray_cluster")
def test_secrets_are_stored_nowhere_and_must_be_given_again(
    project, meddler, tmp_path, monkeypatch
):
    monkeypatch.setenv("WORD", "hunter2")
    monkeypatch.setenv("EPOCHS", "2")
    model = meddler | {"url": "postgresql://me:${env:WORD}@host/db", "password": "swordfish"}
    sweep = grid("optimizer.lr", [0.01, 0.02], trials=1)
    experiment = project.experiment(model=model, sweep=sweep, train={"epochs": "${env:EPOCHS}"})
    orchestrator.sweep(experiment, folder := tmp_path / "run", quiet=True)
    with pytest.raises(InputError, match=r"model\.password held a secret"):
        orchestrator.resume(folder, ["sweep.trials=2"])
    monkeypatch.setenv("EPOCHS", "5")
    result = orchestrator.resume(folder, ["sweep.trials=2", "model.password=swordfish"], quiet=True)
    assert [(trial.status, trial.steps) for trial in result.trials] == [("completed", 10)] * 2

    own = (project.folder / "exp.yaml", "meddler")
    files = [f for f in tmp_path.rglob("*") if f.is_file() and f != own[0] and own[1] not in f.name]
    assert any(file.name == "mlflow.db" for file in files)
    assert [
        f for f in files if b"hunter2" in f.read_bytes() or b"swordfish" in f.read_bytes()
    ] == []

    with pytest.raises(InputError, match=r"model\.password held a secret"):
        orchestrator.load(folder)
    build = resolve(f"{project.folder}/meddler.py:Meddler", "model")
    build.__globals__["built"].clear()
    bound = orchestrator.load(folder, functools.partial(build, password="swordfish"))
    assert len(bound.predict(project.folder / "test.csv")) == 41
    stored = json.loads((folder / "best/model.json").read_text())["model"]["arguments"]
    assert stored == {"url": "postgresql://me:${env:WORD}@host/db", "password": "***"}
    monkeypatch.delenv("WORD")
    assert run(["report", str(folder)]) == 0
    assert read_state(Folder.at(folder)).settings["train"]["epochs"] == 2


def test_swept_data_is_let_go(project, tmp_path, monkeypatch):
    from orchestrator.control.datasets import Datasets

    held, get = [], Datasets.get

    def counting(self, *arguments):
        held.append(len(self._ready) + len(self._preparing))
        return get(self, *arguments)

    monkeypatch.setattr(Datasets, "get", counting)
    sweep = grid("data.features", [["a"], ["b"], ["c"], ["a", "b"], ["a", "c"]])
    experiment = project.experiment(sweep=sweep, train={"epochs": 1}, tracking=False)
    result = orchestrator.sweep(experiment, tmp_path / "run", quiet=True, in_process=True)
    assert len({trial.metrics["val/loss"] for trial in result.trials}) == 5
    assert max(held) == 3


FICKLE = """
import pathlib, torch
from net import Net

def Fickle(data, width):
    built = pathlib.Path(__file__).with_name(f"built-{width}-{torch.distributed.get_rank()}")
    if built.name == "built-4-1" and built.exists():
        raise ValueError("not again")
    built.touch()
    return Net(data, width)
"""


@pytest.mark.ray
@pytest.mark.usefixtures("ray_cluster")
def test_a_rank_that_raises_while_a_swept_key_is_tried_holds_up_no_other(project, tmp_path):
    (project.folder / "fickle.py").write_text(FICKLE)
    space = {"model.width": {"choice": [4, 32]}, "optimizer.lr": {"loguniform": [1e-6, 0.1]}}
    given = [{"model.width": 4, "optimizer.lr": 1e-6}, {"model.width": 32, "optimizer.lr": 0.1}]
    sweep = {"trials": 2, "space": space, "start_from": given, "asha": False}
    settings = {"model": {"name": "fickle.py:Fickle", "width": 8}, "data": {"test": "test.csv"}}
    experiment = project.experiment(sweep=sweep, scaling={"workers": 2}, tracking=False, **settings)
    result = orchestrator.sweep(experiment, tmp_path / "run", quiet=True)
    assert (result.status, result.best.trial) == ("finished", 1)
    assert result.best.metrics["test/rows"] == 41
    assert "not again" in (tmp_path / "run" / "orchestrator.log").read_text()


@pytest.mark.ray
@pytest.mark.usefixtures("ray_cluster")
def test_a_file_that_the_model_opens_at_import_vanishes(project, tmp_path, capsys):
    (project.folder / "width").write_text("8")
    (project.folder / "opens.py").write_text(
        "import pathlib\nfrom net import Net\nFILE = pathlib.Path(__file__).with_name('width')\n"
        "WIDTH = int(FILE.read_text())\n\n"
        "def Opens(data):\n    FILE.unlink(missing_ok=True)\n    return Net(data, WIDTH)\n"
    )
    sweep = grid("optimizer.lr", [0.1, 0.2])
    experiment = project.experiment(model="opens.py:Opens", sweep=sweep, tracking=False)
    with pytest.raises(RunError, match="FileNotFoundError"):  # Nor can the winner be tested.
        orchestrator.sweep(experiment, tmp_path / "run")
    assert "FileNotFoundError" in orchestrator.status(tmp_path / "run").trials[1].error
    assert "imported twice" not in "".join(capsys.readouterr())
