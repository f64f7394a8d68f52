"""Jobs that are killed or signalled end where unbroken ones do."""

import contextlib
import json
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

import orchestrator
from orchestrator.cluster import local_ray
from tests.jobs.project import Project, assert_nothing_left, weights
from tests.waiting import free_port

HARD = {
    "train": {"epochs": 6, "precision": "bf16", "ema_decay": 0.9, "log_every": 1},
    "optimizer": {"lr": 0.02},
    "schedule": {"name": "cosine", "warmup_steps": 4},
    "scaling": {"workers": 2},
}
WORKER_DIES_AT, ALL_DIE_AT = random.Random(0).sample(range(6, 29), 2)


@pytest.fixture(scope="module")
def unbroken(ray_cluster, tmp_path_factory, empty_mlflow_store):
    project = Project(tmp_path_factory.mktemp("unbroken"), empty_mlflow_store)
    result = orchestrator.train(project.experiment(**HARD), project.folder / "run", quiet=True)
    return project.folder / "run", project.curve(result.mlflow["run_id"], "train/loss")


def assert_same_as_unbroken(project, folder, unbroken):
    for name in ("last", "best"):
        assert weights(folder / name) == weights(unbroken[0] / name)
    [run] = project.runs()
    assert run.info.status == "FINISHED"
    assert project.curve(run.info.run_id, "train/loss") == unbroken[1]
    assert [step for step, _ in project.curve(run.info.run_id, "train/rows_per_s")] == [
        *range(1, 31)
    ]


@contextlib.contextmanager
def command(*arguments, launcher=(), **environment):
    """The installed command with a private Ray, and a way to list its processes."""
    process = subprocess.Popen(
        [*launcher, str(Path(sys.executable).with_name("orchestrator")), *map(str, arguments)],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
    root = psutil.Process(process.pid)

    def tree():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(os, "environ", os.environ | environment)
            keepers = [psutil.Process(ray.keeper) for ray in local_ray.running()]
        return [each for top in (root, *keepers) for each in (top, *top.children(recursive=True))]

    try:
        yield process, tree
    finally:
        if process.poll() is None:
            kill([root, *root.children(recursive=True)])
        process.communicate()


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.mark.ray
@pytest.mark.usefixtures("ray_cluster")
def test_a_killed_worker_is_replaced(project, tmp_path, unbroken, capsys):
    def strike():
        project.wait_for_pause()
        os.kill(next(s["pid"] for s in project.starts() if s["rank"] == 0), signal.SIGKILL)

    threading.Thread(target=strike).start()
    orchestrator.train(project.experiment(pause_at=WORKER_DIES_AT, **HARD), tmp_path / "run")
    assert "a worker died" in capsys.readouterr().out
    assert project.starts()[-1]["step"] == (WORKER_DIES_AT - 1) // 5 * 5
    assert_same_as_unbroken(project, tmp_path / "run", unbroken)
    assert_nothing_left()


@pytest.mark.ray
@pytest.mark.usefixtures("ray_cluster")
def test_a_killed_fsdp_worker_is_replaced_and_the_weights_are_the_same(project, tmp_path):
    def strike():
        project.wait_for_pause()
        os.kill(next(s["pid"] for s in project.starts()[::-1] if s["rank"] == 0), signal.SIGKILL)

    sharded = HARD | {"scaling": {"workers": 2, "strategy": "fsdp"}, "tracking": False}
    sharded |= {"train": {"precision": "bf16", "grad_accum_steps": 2}, "data": {"test": "test.csv"}}
    whole = orchestrator.train(project.experiment(**sharded), tmp_path / "whole", quiet=True)
    threading.Thread(target=strike).start()
    broken = orchestrator.train(project.experiment(pause_at=8, **sharded), tmp_path / "run")
    assert project.starts()[-1]["step"] == 5
    assert weights(tmp_path / "run" / "last") == weights(tmp_path / "whole" / "last")
    assert broken.best.metrics == whole.best.metrics
    assert len(orchestrator.load(tmp_path / "run").predict(project.folder / "test.csv")) == 41


@pytest.mark.ray
@pytest.mark.usefixtures("ray_cluster")
def test_what_a_kill_leaves_is_moved_and_resumed(project, tmp_path, unbroken):
    """A kill leaves the folder and the store as they are at that moment."""
    moved, seen, kept = (
        tmp_path / "else" / "where",
        [],
        sqlite3.connect(":memory:", check_same_thread=False),
    )

    def copy_all():
        project.wait_for_pause()
        seen.append(orchestrator.status(tmp_path / "run").status)
        with contextlib.closing(sqlite3.connect(project.folder / "mlflow.db")) as store:
            store.backup(kept)
        shutil.copytree(tmp_path / "run", moved, ignore=shutil.ignore_patterns(".*.tmp"))
        project.let_go()

    threading.Thread(target=copy_all).start()
    orchestrator.train(
        project.experiment(pause_at=ALL_DIE_AT, **HARD), tmp_path / "run", quiet=True
    )
    shutil.rmtree(tmp_path / "run")
    with contextlib.closing(sqlite3.connect(project.folder / "mlflow.db")) as store:
        kept.backup(store)
    assert seen == ["running"]
    assert orchestrator.status(moved).status == "interrupted"
    data = project.folder / "train.csv"
    copy = shutil.copy(data, tmp_path / "copy.csv")
    data.write_text(data.read_text().replace("x\n", "y\n", 1))
    with pytest.raises(orchestrator.InputError, match=r"data has changed.*train\.csv"):
        orchestrator.resume(moved)
    # The job keeps to the code that it began with.
    source = project.folder / "net.py"
    source.write_text(source.read_text().replace("nn.ReLU()", "nn.Tanh()"))

    result = orchestrator.resume(moved, [f"data.train={copy}"], quiet=True)

    assert (result.status, result.trials[0].steps) == ("finished", 30)
    assert project.starts()[-1]["step"] == (ALL_DIE_AT - 1) // 5 * 5
    assert_same_as_unbroken(project, moved, unbroken)
    assert len(orchestrator.load(moved).predict(project.folder / "test.csv")) == 41


@pytest.mark.ray
@pytest.mark.usefixtures("ray_cluster")
def test_a_private_ray_is_quiet_local_and_checkpoints_on_sigint(project, tmp_path):
    temp = tmp_path / ("deep" * 20)
    (temp / "ray").mkdir(parents=True)
    (temp / "ray" / "ray_current_cluster").write_text(f"127.0.0.1:{free_port()}")
    # No dropout, so that the number of workers does not matter.
    settings = {"model": "mlp", "optimizer": {"name": "sgd", "lr": 0.1}}
    file = project.write(pause_at=7, scaling={"workers": 2}, **settings)
    uv = [str(Path(sys.executable).with_name("uv")), "run", "--offline", "--no-project", "--active"]
    arguments = ["train", file, "--out", tmp_path / "run", "--json"]
    environment = {"RAY_TMPDIR": str(temp), "VIRTUAL_ENV": sys.prefix}

    with command(*arguments, launcher=uv, **environment) as (process, tree):
        project.wait_for_pause()
        processes = tree()
        sockets = [c for p in processes if p.is_running() for c in p.net_connections("tcp")]
        hosts = {c.laddr.ip.removeprefix("::ffff:") for c in sockets if c.status == "LISTEN"}
        processes[1].send_signal(signal.SIGINT)
        project.let_go()
        out, err = process.communicate(timeout=120)

    assert hosts == {"127.0.0.1"}
    assert {start["python"] for start in project.starts()} == {sys.prefix}
    assert process.returncode == 130
    result = json.loads(out)
    assert (result["status"], result["trials"][0]["status"]) == ("interrupted", "pending")
    assert "no longer answers" in err and "private Ray" in err and "orchestrator resume" in err
    assert not any(noise in err for noise in ["\x1b", "INFO", "WARNING", "Traceback", "pid="])
    assert [run.info.status for run in project.runs()] == ["KILLED"]
    _, alive = psutil.wait_procs(processes, timeout=30)
    assert [p for p in alive if p.status() != "zombie"] == []

    orchestrator.resume(tmp_path / "run", ["scaling.workers=1"], quiet=True)

    assert project.starts()[-1]["step"] in (7, 8)
    orchestrator.train(project.experiment(**settings), tmp_path / "whole", quiet=True)
    resumed, whole = (load_file(tmp_path / f"{n}/last/model.safetensors") for n in ("run", "whole"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=1e-5)


@pytest.mark.ray
@pytest.mark.usefixtures("ray_cluster")
def test_a_killed_serial_sweep_ends_as_an_unbroken_one(project, tmp_path):
    space = {"optimizer.lr": {"loguniform": [1e-4, 0.3]}}
    sweep = {"trials": 10, "concurrency": 1, "search": "tpe", "space": space}
    settings = {"sweep": sweep, "train": {"epochs": 4}}
    whole = orchestrator.sweep(project.experiment(**settings), tmp_path / "whole", quiet=True)
    halfway = next(t.trial for t in whole.trials[2:] if t.status == "completed")
    (project.folder / "starts").unlink()
    file = project.write(pause_at=12, pause_in=halfway, **settings)

    with command("sweep", file, "--out", tmp_path / "run") as (_, tree):
        project.wait_for_pause()
        kill(tree())
    resumed = orchestrator.resume(tmp_path / "run", quiet=True)

    def story(result):
        return [(t.params, t.status, t.steps, t.metrics) for t in result.trials], result.best

    assert story(resumed) == story(whole)
    assert {trial.status for trial in whole.trials} == {"completed", "stopped"}
    assert [start["step"] for start in project.starts()] == [0] * (halfway + 1) + [10] + [0] * (
        9 - halfway
    )
    assert len(project.runs()) == 22
    assert "RUNNING" not in {run.info.status for run in project.runs()}


@pytest.mark.ray
@pytest.mark.usefixtures("ray_cluster")
def test_a_dataset_of_ids_and_masks_resumes_exactly_after_sigterm(project, tmp_path):
    def interrupt():
        project.wait_for_pause()
        os.kill(os.getpid(), signal.SIGTERM)
        project.let_go()

    data = {"train": "net.py:Sentences", "target": None}
    settings = HARD | {"model": "net.py:Reader", "data": data, "tracking": False}
    experiment = project.experiment(pause_at=12, **settings)
    threading.Thread(target=interrupt).start()
    with pytest.raises(KeyboardInterrupt) as raised:
        orchestrator.train(experiment, tmp_path / "run", quiet=True)
    assert raised.value.result.trials[0].steps in (12, 13)
    resumed = orchestrator.resume(tmp_path / "run", quiet=True)
    orchestrator.train(experiment, tmp_path / "whole", quiet=True)
    assert weights(tmp_path / "run" / "last") == weights(tmp_path / "whole" / "last")
    assert resumed.best.metrics["val/accuracy"] > 0.9


def test_a_second_signal_does_not_wait():
    script = """
import os, signal, time
from orchestrator.jobs.signals import Signals
with Signals() as signals:
    os.kill(os.getpid(), signal.SIGTERM)
    print(signals.received, flush=True)
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(1000)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (done.stdout, done.returncode) == (b"15\n", 130)


def test_the_memory_cap_leaves_a_checkpoint_to_resume_from(project, tmp_path):
    experiment = project.experiment(train={"max_memory_mb": 1, "memory_check_every": 3})
    with pytest.raises(orchestrator.RunError) as raised:
        orchestrator.train(experiment, tmp_path / "run", quiet=True, in_process=True)
    assert (raised.value.result.status, raised.value.result.trials[0].steps) == ("interrupted", 3)
    result = orchestrator.resume(
        tmp_path / "run", ["train.max_memory_mb=1e6"], quiet=True, in_process=True
    )
    assert (result.status, [start["step"] for start in project.starts()]) == ("finished", [0, 3])
