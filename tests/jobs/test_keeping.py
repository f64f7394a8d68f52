"""No job loses a file or mixes two versions of code, and a refused command changes nothing."""

import functools
import json
import os
import shutil
import stat
import struct
from pathlib import Path

import numpy as np
import pytest

import orchestrator
from orchestrator import Experiment, InputError
from orchestrator.cli.main import run
from orchestrator.jobs.best import fill_best
from orchestrator.runs.editable import write_editable
from orchestrator.runs.journal import read_state
from orchestrator.storage import Folder
from orchestrator.usercode.digests import digest_of
from tests.runs.record import begin_trial, end_trial, open_journal

NET = """
import os, torch
from orchestrator import Callback

class Net(torch.nn.Linear):
    def __init__(self, data):
        super().__init__(data.input_shape[0], data.output_size)

    def forward(self, inputs):
        return super().forward(inputs)

class Hook(Callback):
    def on_update(self, run, loss):
        if left := os.environ.get("FAIL_IN"):
            os.environ["FAIL_IN"] = str(int(left) - 1)
            assert int(left) > 1, "a bug"
"""
SCRIPT = """
import os
from orchestrator import trial
model = trial.folder / "model.pt"
model.write_text((model.read_text() if model.exists() else "") + "old code")
trial.report({"val/loss": 0.1})
assert not os.environ.get("FAIL")
"""
TRAIN = ["train", "e.yaml", "--out", "run", "--in-process", "--resume"]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = os.umask(0o022)
    yield
    os.umask(before)


def write_script(**settings):
    Path("fit.py").write_text(SCRIPT)
    Path("e.yaml").write_text(json.dumps({"run": "fit.py", "tracking": False} | settings))


def write_model(data=None, train=None, tracking=False):
    """With 5 updates an epoch, or 4 in each of two folds."""
    Path("net.py").write_text(NET)
    for name, count in {"rows.csv": 200, "test.csv": 50}.items():
        points = np.random.default_rng(count).normal(size=(count, 2))
        lines = [f"{a:.3f},{b:.3f},{'pq'[int(a > b)]}\n" for a, b in points]
        Path(name).write_text("".join(["a,b,y\n", *lines]))
    settings = {
        "model": "net.py:Net",
        "data": {"train": "rows.csv", "test": "test.csv", "target": "y"} | (data or {}),
        "train": {"epochs": 4, "save_every": "1ep", "callbacks": ["net.py:Hook"]} | (train or {}),
        "optimizer": {"lr": 0.2},
        "tracking": tracking,
    }
    Path("e.yaml").write_text(json.dumps(settings))


def edit(name, old, new):
    assert old in Path(name).read_text()
    Path(name).write_text(Path(name).read_text().replace(old, new))


def contents(place="run"):
    folder = Folder.at(place)
    return {name: folder.read(name) for name in folder.files()}


def test_resuming_a_finished_script_leaves_best_as_it_is():
    write_script()
    assert run(TRAIN) == 0
    Path("run/best/notes.txt").write_text("mine")
    Path("run/files/model.pt").write_text("cut")
    assert run(TRAIN) == 0
    Path("run/files/model.pt").unlink()
    edit("fit.py", "0.1", "0.9")
    assert run(TRAIN) == 0
    assert contents("run/best") == {"model.pt": b"old code", "notes.txt": b"mine"}
    assert orchestrator.status("run").best.metrics == {"val/loss": 0.1}


def test_a_new_winner_takes_the_place_of_the_old_one_and_nothing_is_lost():
    write_script()
    journal, folder = open_journal("run", Experiment.from_file("e.yaml")), Folder.at("run")
    for number in range(2):
        begin_trial(journal, number)
        end_trial(journal, number)
    first = {"model.pt": b"0", "logs/0.txt": b"log", "only.pt": b"last copy", "c.txt": b"c"}
    (folder / "trials/0/files").write_together(first)
    (folder / "trials/1/files").write_together({"model.pt": b"1", "logs": b"1", "plot": b"1"})
    (folder.local / "trials/1/files/last.pt").symlink_to("model.pt")
    fill_best(journal.state.trials["0"], folder, journal)
    for name in ("model.pt", "only.pt"):
        folder.remove(f"trials/0/files/{name}")
    (folder / "best").write_together({"notes.txt": b"mine", "plot": b"my plot", "c.txt": b"edit"})
    fill_best(journal.state.trials["1"], folder, journal)
    journal.close()
    new = dict.fromkeys(["model.pt", "last.pt", "logs", "plot"], b"1")
    assert contents("run/best") == new | {"notes.txt": b"mine"}
    assert Path("run/best/last.pt").is_symlink()
    kept = {"model.pt": b"0", "only.pt": b"last copy", "plot": b"my plot", "c.txt": b"edit"}
    assert contents("run/set-aside/1/best") == kept


def test_an_edited_winner_file_stays_until_there_is_a_new_winner():
    folder = Folder.at("run")
    for content in (b"first", b"second"):
        write_editable(folder, "winner.yaml", content)
    folder.write("winner.yaml", b"mine")
    write_editable(folder, "winner.yaml", b"second")
    assert folder.read("winner.yaml") == b"mine" and not folder.exists("set-aside")
    write_editable(folder, "winner.yaml", b"third")
    assert folder.read("winner.yaml") == b"third"
    assert contents("run/set-aside") == {"1/winner.yaml": b"mine"}


@pytest.mark.parametrize("checkpoints", [2, 0])
def test_a_folds_damaged_model_is_restored_or_the_job_fails(monkeypatch, capsys, checkpoints):
    train = {"keep_checkpoints": checkpoints, "save_every": "1ep" if checkpoints else None}
    write_model({"folds": 2}, train)
    with monkeypatch.context() as patch:
        patch.setenv("FAIL_IN", "22")
        assert run(TRAIN) == 1
    weights = Path("run/folds/fold1/best/model.safetensors")
    whole = weights.read_bytes()
    weights.write_bytes(whole[:50])
    if checkpoints:
        assert run(TRAIN) == 0
        assert Path("run/best/fold1/model.safetensors").read_bytes() == whole
    else:
        assert run(TRAIN) == 1 and "fold1/best is damaged" in capsys.readouterr().err
        shutil.rmtree("run/folds/fold1")
        assert run(TRAIN) == 0
        assert Path("run/best/fold1/model.safetensors").read_bytes() == whole


def test_a_finished_runs_damaged_model_is_restored_or_the_job_fails():
    write_model()
    assert run(TRAIN) == 0
    Path("run/best/notes.txt").write_text("mine")
    before, result = contents("run/best"), orchestrator.status("run")
    Path("run/best/model.safetensors").write_bytes(b"cut")
    assert run(TRAIN) == 0
    assert contents("run/best") == before and orchestrator.status("run").best == result.best
    Path("run/best/model.safetensors").write_bytes(b"cut")
    shutil.rmtree("run/checkpoints")
    assert run(TRAIN) == 1


def test_a_run_without_checkpoints_keeps_its_model_when_it_starts_again(monkeypatch):
    write_model(train={"keep_checkpoints": 0, "save_every": None})
    monkeypatch.setenv("FAIL_IN", "12")
    assert run(TRAIN) == 1
    trained = contents("run/best")
    monkeypatch.setenv("FAIL_IN", "1")
    assert run(TRAIN) == 1
    assert contents("run/set-aside/1/best") == trained


def test_edited_code_starts_a_failed_run_over(monkeypatch, tmp_path, empty_mlflow_store):
    from mlflow import MlflowClient

    shutil.copy(empty_mlflow_store, "mlflow.db")
    write_model(tracking={"uri": (uri := f"sqlite:///{tmp_path}/mlflow.db")})
    with monkeypatch.context() as patch:
        patch.setenv("FAIL_IN", "17")
        assert run(TRAIN) == 1
    failed = orchestrator.status("run")
    old_score = orchestrator.load("run").evaluate("test.csv")["accuracy"]
    edit("net.py", "return super()", "return -super()")

    rows, before = Path("rows.csv").read_text(), contents()
    Path("rows.csv").write_text(rows + "1,2,p\n")
    assert run(["resume", "run", "--in-process"]) == 2
    assert contents() == before
    Path("rows.csv").write_text(rows)

    assert run(["resume", "run", "--in-process"]) == 0
    assert run(["train", "e.yaml", "tracking=false", "--out", "fresh", "--in-process"]) == 0
    result = orchestrator.status("run")
    assert result.best == orchestrator.status("fresh").best
    assert contents("run/best") == contents("fresh/best")
    score = orchestrator.load("run").evaluate("test.csv")["accuracy"]
    assert score == result.best.metrics["test/accuracy"] > 0.9
    assert orchestrator.load("run/set-aside/1").evaluate("test.csv")["accuracy"] == old_score > 0.9

    client, points = MlflowClient(uri), read_state(Folder.at("fresh")).trials["0"].points
    logged = client.get_metric_history(result.mlflow["run_id"], "val/loss")
    assert [p.value for p in logged] == [p.value for p in points if p.metric == "val/loss"]
    assert client.get_run(failed.mlflow["run_id"]).info.status == "FAILED"


def test_an_edited_script_gets_neither_the_files_nor_the_scores_of_the_old_one(monkeypatch):
    write_script()
    with monkeypatch.context() as patch:
        patch.setenv("FAIL", "1")
        assert run(TRAIN) == 1
    edit("fit.py", "0.1", "0.9")
    edit("fit.py", "old code", "new code")
    code = contents("run/code")
    Path("run/experiment.yaml").write_text(mine := Path("run/experiment.yaml").read_text() + "# x")

    assert run(["resume", "run", "--address", "ray://typo"]) == 2
    assert contents("run/code") == code and Path("run/experiment.yaml").read_text() == mine
    assert not Path("run/set-aside").exists()

    assert run(TRAIN) == 0
    assert orchestrator.status("run").best.metrics == {"val/loss": 0.9}
    assert contents("run/best") == {"model.pt": b"new code"}
    assert contents("run/set-aside/1/files") == {"model.pt": b"old code"}
    assert contents("run/set-aside/1/code") == code


def test_a_run_is_not_made_longer_at_a_rate_of_zero(capsys):
    write_model(train={"epochs": 2})
    assert run([*TRAIN, "schedule={name: cosine, total_steps: 2ep}"]) == 0
    before = contents()
    assert run(["resume", "run", "train.epochs=4", "--in-process"]) == 2
    assert "change no weight" in capsys.readouterr().err and contents() == before


def defined(source, name="fit"):
    """As a notebook's cell defines it."""
    exec(source, names := {"__name__": "__main__"})
    return names[name]


FIT = "def half(): return 0.5\ndef fit(): return half()"


def test_another_function_is_refused_under_any_name():
    experiment = Experiment.from_dict({"run": defined(FIT), "tracking": False})
    result = orchestrator.train(experiment, "run", in_process=True, quiet=True)
    before = contents()
    others = [defined(FIT, "half"), defined(FIT.replace("0.5", "0.1")), defined("def fit(): 1")]
    for other in others:
        with pytest.raises(InputError, match="not the code that this job began with"):
            orchestrator.resume("run", run=other, in_process=True)
    with pytest.raises(InputError, match="model= would have no effect"):
        orchestrator.resume("run", model=dict)
    assert contents() == before
    same = defined(f"# a comment\n\n{FIT}")
    assert orchestrator.resume("run", run=same, in_process=True, quiet=True) == result


def test_another_class_is_refused_for_a_model_from_a_file():
    write_model()
    assert run(TRAIN) == 0
    source = Path("net.py").read_text()
    with pytest.raises(InputError, match="not the code that this job began with"):
        orchestrator.resume("run", model=defined(source.replace("return s", "return -s"), "Net"))
    assert orchestrator.resume("run", model=defined(source, "Net"), quiet=True).status == "finished"


def test_what_counts_as_the_same_code():
    def scaled(factor):
        calls = 0

        def fit():
            nonlocal calls
            calls += 1
            return factor

        return fit

    (called := scaled(1))()
    assert digest_of(called) == digest_of(scaled(1)) != digest_of(scaled(2))
    assert digest_of(functools.partial(scaled, 1)) != digest_of(functools.partial(scaled, 2))
    net = "class Base:\n def f(self, k=1): return 1\nclass Net(Base):\n width = 3"
    variants = [net, net.replace("k=1", "k=2"), net.replace("n 1", "n 2"), net.replace("3", "4")]
    assert len({digest_of(defined(source, "Net")) for source in variants * 2}) == 4


def test_a_variable_with_another_value_is_refused_unless_it_names_a_place(monkeypatch, capsys):
    params = {"act": "${env:ACT}", "db": "${env:DB}", "cache": "${env:SLURM_TMPDIR}/x"}
    write_script(params=params)
    for name, value in {"ACT": "relu", "DB": "mysql://me:one@db", "SLURM_TMPDIR": "/a"}.items():
        monkeypatch.setenv(name, value)
    assert run(TRAIN) == 0
    monkeypatch.setenv("DB", "mysql://me:two@db")
    monkeypatch.setenv("SLURM_TMPDIR", "/b")
    assert run(TRAIN) == 0
    # One value in 4,096 has the same check digits.
    for value in ("gelu", "tanh", "silu"):
        monkeypatch.setenv("ACT", value)
        if code := run(TRAIN):
            break
    assert code == 2 and "cannot change params.act" in capsys.readouterr().err
    assert run(["resume", "run", "params.act=${env:ACT}"]) == 0


@pytest.mark.parametrize("name", ["artifacts/plot.png", "journal/2024-01.jsonl", "showcase.json"])
def test_an_out_whose_files_a_job_might_replace_is_refused(name, capsys):
    write_model()
    Folder.at("run").write(name, b"mine")
    assert run(TRAIN) == 2 and name.partition("/")[0] in capsys.readouterr().err
    assert contents() == {name: b"mine"}


def mode(name):
    return stat.S_IMODE(Path(name).stat().st_mode)


def test_a_job_that_is_refused_late_leaves_no_trace():
    write_script()
    Path("empty").mkdir()
    for out in ("empty", "new"):
        assert run(["train", "e.yaml", "--out", out, "--address", "ray://typo"]) == 2
    assert not Path("new").exists() and not any(Path("empty").iterdir()) and mode("empty") == 0o755


def test_a_run_and_its_cache_are_closed_to_others_but_not_to_the_group():
    write_model(train={"epochs": 1})
    Path().chmod(0o2775)
    os.umask(0o002)
    assert run(TRAIN) == 0
    assert (mode("."), mode("run"), mode(".orchestrator-cache")) == (0o2775, 0o2770, 0o2770)


def test_a_default_acl_is_kept():
    write_script()
    user, group, named_group, mask, others, nobody = 1, 4, 8, 16, 32, 2**32 - 1
    entries = [(user, 7, nobody), (group, 5, nobody), (named_group, 7, 4321), (mask, 7, nobody)]
    packed = [struct.pack("<HHI", *entry) for entry in [*entries, (others, 5, nobody)]]
    acl = b"".join([struct.pack("<I", 2), *packed])
    try:
        os.setxattr(".", "system.posix_acl_default", acl)
    except (AttributeError, OSError):
        pytest.skip("This file system has no ACLs.")
    assert run(TRAIN) == 0
    assert mode("run") == 0o770 and os.getxattr("run", "system.posix_acl_default") == acl
    assert packed[2] in os.getxattr("run/result.json", "system.posix_acl_access")


def test_a_folder_with_the_users_files_stays_open_and_ours_in_it_are_closed():
    write_script()
    Folder.at("run").write("index.html", b"shared")
    assert run(TRAIN) == 0
    assert mode("run") == 0o755
    assert [path.name for path in Path("run").iterdir() if mode(path) & 0o007] == ["index.html"]
    assert os.umask(0o022) == 0o022


def test_new_bytes_are_on_the_disk_before_a_model_or_a_checkpoint_goes(monkeypatch):
    write_model(train={"keep_checkpoints": 1})
    synced, gone = set(), []
    fsync, replace, rmtree = os.fsync, os.replace, shutil.rmtree

    def identity(status):
        return status.st_ino, status.st_mtime_ns

    def noting_fsync(descriptor):
        synced.add(identity(os.fstat(descriptor)))
        fsync(descriptor)

    def checking_replace(source, target):
        if Path(target).match("best/*") and Path(target).exists():
            gone.append(("model", identity(Path(source).stat()) in synced))
        replace(source, target)

    def checking_rmtree(path, **options):
        if Path(path).match("step-*"):
            newest = max(Path(path).parent.iterdir())
            needed = [newest.parent, newest, *newest.iterdir()]
            gone.append(("checkpoint", all(identity(each.stat()) in synced for each in needed)))
        rmtree(path, **options)

    monkeypatch.setattr(os, "fsync", noting_fsync)
    monkeypatch.setattr(os, "replace", checking_replace)
    monkeypatch.setattr(shutil, "rmtree", checking_rmtree)
    assert run(TRAIN) == 0
    assert set(gone) == {("model", True), ("checkpoint", True)}


SWEPT = """
import os
from orchestrator import trial

def fit(x, wandb_key):
    print("key", wandb_key)
    (trial.folder / f"model-{x}.pt").write_text("old code")
    trial.report({"val/loss": 0.125 - x})
    raise ValueError("a bug")
"""


def test_a_sweep_starts_over_and_is_extended_with_its_swept_keys_masked(empty_mlflow_store):
    keys = ["0f3a9c1d5e7b2a4c", "6d8e0f1a3b5c7d9e"]
    space = {"params.x": {"choice": [1, 2]}, "params.wandb_key": {"choice": keys}}
    sweep = {"search": "grid", "asha": False, "concurrency": 1, "trials": 1, "space": space}
    shutil.copy(empty_mlflow_store, "mlflow.db")
    write_script(run="fit.py:fit", sweep=sweep, tracking={"uri": "sqlite:///mlflow.db"})
    Path("fit.py").write_text(SWEPT)
    command = ["sweep", "e.yaml", "--out", "run", "--resume", "--in-process"]
    assert run(command) == 1
    edit("fit.py", 'raise ValueError("a bug")', "")
    edit("fit.py", "0.125", "8")
    edit("fit.py", "old code", "new code")
    assert run(command) == 0
    assert contents("run/best") == {"model-1.pt": b"new code"}
    assert contents("run/set-aside/1/trials/0/files") == {"model-1.pt": b"old code"}
    Path("run/best/notes.txt").write_text("mine")
    again = f"sweep.space.params.wandb_key={{choice: {keys}}}"
    assert run(["resume", "run", "sweep.trials=4", again, "--in-process"]) == 0
    scores = [trial.metrics["val/loss"] for trial in orchestrator.status("run").trials]
    assert sorted(scores) == [6, 6, 7, 7]
    assert contents("run/best") == {"model-2.pt": b"new code", "notes.txt": b"mine"}
    assert Folder.at("run/set-aside").names() == ["1"]
    stored = contents(".")
    assert [name for name in stored if any(k.encode() in stored[name] for k in keys)] == ["e.yaml"]
