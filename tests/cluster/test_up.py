"""The Ray that a user's jobs share, with and without `orchestrator up`."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from importlib.metadata import version

import psutil
import pytest

from orchestrator.cluster import connect, local_ray
from orchestrator.cluster.private import is_running
from orchestrator.errors import RunError
from tests.jobs.project import Project, grid
from tests.waiting import wait_for

# Its tasks need a CPU, of which the slots may hold all, and the job's directory and variables.
ROWS = """
import os

import ray


def make():
    def row(given):
        assert os.environ["MOOD"] == "calm" and os.path.exists("rows.py")
        return {"a": given["id"] % 7, "kind": "xy"[given["id"] % 2]}

    return ray.data.range(60, override_num_blocks=1).map(row)
"""
PROGRAM = """
import os, orchestrator
os.umask(0o077)
orchestrator.train(orchestrator.Experiment.from_file("exp.yaml"), "run")
"""


@pytest.fixture(autouse=True)
def place(monkeypatch):
    with tempfile.TemporaryDirectory(prefix="u", dir="/tmp", ignore_cleanup_errors=True) as temp:
        monkeypatch.setenv("RAY_TMPDIR", temp)
        yield temp


def python(*arguments, cwd=None, **variables):
    line = [sys.executable, *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(line, cwd=cwd, env=os.environ | variables, **pipes)


def start(*arguments, **how):
    return python("-m", "orchestrator", *arguments, **how)


def command(*arguments, code=0, **how):
    process = start(*arguments, **how)
    said = process.communicate()[0]
    assert process.returncode == code, said
    return said


def family():
    [ray] = local_ray.running()
    keeper = psutil.Process(ray.keeper)
    return [keeper, *keeper.children(recursive=True)]


def wait_for_end(processes):
    wait_for(lambda: not any(map(is_running, processes)), 30)


@pytest.mark.ray
def test_jobs_share_a_ray_that_outlives_the_first_and_ends_with_the_last(
    tmp_path, empty_mlflow_store
):
    first, second = (Project(tmp_path / name, empty_mlflow_store) for name in ("a", "b"))
    for project in (first, second):
        project.write(pause_at=7, tracking=False)
        source = project.folder / "net.py"
        source.write_text(source.read_text() + "\nprint('in', os.getcwd())\n")
    jobs = [start("train", "exp.yaml", "--out", "run", cwd=first.folder, MOOD="calm")]
    try:
        wait_for(lambda: list(local_ray.folder().glob("*.log")))  # So the keeper is the first's.
        jobs.append(python("-c", PROGRAM, cwd=second.folder))
        first.wait_for_pause()
        second.wait_for_pause()
        [ray] = local_ray.running()
        assert sorted(ray.jobs) == sorted(job.pid for job in jobs) and not ray.kept
        assert [project.starts()[0]["mood"] for project in (first, second)] == ["calm", None]
        processes = family()

        root, worker = psutil.Process(jobs[0].pid), psutil.Process(first.starts()[0]["pid"])
        for process in (*root.children(recursive=True), root):
            process.kill()
        wait_for_end([worker])
        second.let_go()
        said = jobs[1].communicate(timeout=120)[0]
    finally:
        for job in jobs:
            job.kill()
            job.communicate()

    assert jobs[1].returncode == 0, said
    assert len(second.starts()) == 1, "Its worker was never replaced."
    run = second.folder / "run"
    assert f") in {second.folder}\n" in command("logs", run)
    assert {file.stat().st_mode & 0o077 for file in second.folder.rglob("*.safetensors")} == {0}
    assert (second.folder / "starts").stat().st_mode & 0o077 == 0
    wait_for_end(processes)
    assert list(local_ray.folder().iterdir()) == []


@pytest.mark.ray
def test_the_ray_of_up_serves_each_job_as_that_job_would_have_it(tmp_path, empty_mlflow_store):
    project = Project(tmp_path / "project", empty_mlflow_store)
    assert "Ray is up" in command("up", "--slots", 1)
    try:
        assert "already" in command("up")
        ports = {c.laddr.port for process in family() for c in process.net_connections("tcp")}
        assert 52365 not in ports, "A later `ray start` needs it for its agent."
        source = project.folder / "net.py"
        source.write_text(source.read_text() + "\nprint('in', os.getcwd(), os.getpid())\n")
        (project.folder / "rows.py").write_text(ROWS)
        data = {"train": "rows.py:make"}
        sweep = grid("optimizer.lr", [0.1, 0.01], concurrency="auto")
        project.write(sweep=sweep, data=data, tracking=False)
        said = command("sweep", "exp.yaml", "--out", "run", cwd=project.folder, MOOD="calm")
        (first,) = {(seen["pid"], seen["mood"]) for seen in project.starts()}
        assert "orchestrator up" in said and first[1] == "calm"
        log = (project.folder / "run" / "orchestrator.log").read_text()
        assert f"in {project.folder} {first[0]}" in log
        assert json.loads((project.folder / "run" / "result.json").read_text())["best"]

        # The next job is killed.
        project.write(pause_at=7, tracking=False)
        job = start("train", "exp.yaml", "--out", "killed", cwd=project.folder)
        project.wait_for_pause()
        second = project.starts()[-1]
        assert (second["pid"] != first[0], second["mood"]) == (True, None)
        assert f"in process {job.pid}" in command("down", code=1)
        worker = psutil.Process(second["pid"])
        assert "forking/server.py" in " ".join(worker.parent().cmdline())
        if not version("ray").startswith(("2.59.", "2.60.")):  # Their RAY_AUTH_MODE needs another.
            assert worker in family(), "It is a fork of the server that `up` keeps."
        job.kill()
        job.communicate()
        wait_for_end([worker])

        # And under the next, the keeper alone is.
        (project.folder / "paused").unlink()
        job = start("train", "exp.yaml", "--out", "stranded", cwd=project.folder)
        project.wait_for_pause()
        processes = family()
        processes[0].send_signal(signal.SIGKILL)
        said = job.communicate(timeout=30)[0]
        assert job.returncode == 1
        assert "The Ray of `orchestrator up` has ended" in said and "orchestrator resume" in said
        wait_for_end(processes)
        assert "Nothing is up" in command("down")
    finally:
        project.let_go()
        command("down")


@pytest.mark.ray
def test_down_or_the_death_of_ray_leaves_no_process():
    command("up")
    processes = family()
    assert "Stopped" in command("down")
    wait_for_end(processes)

    command("up")
    processes = family()
    next(process for process in processes if process.name() == "gcs_server").kill()
    wait_for_end(processes)
    assert "Nothing is up" in command("down")


def test_jobs_that_begin_at_once_get_one_keeper_which_ends_with_them(place):
    def keepers():
        folder = str(local_ray.folder())
        processes = psutil.process_iter(["cmdline"])
        return [each for each in processes if (each.info["cmdline"] or [""])[-1] == folder]

    def one_is_serving():
        with suppress(psutil.NoSuchProcess):  # A keeper that has lost the race is just ending.
            return [len(keeper.children()) for keeper in keepers()] == [1]

    with ExitStack() as jobs, ThreadPoolExecutor(4) as threads:
        list(threads.map(jobs.enter_context, [local_ray.early_fork_server(None) for _ in range(4)]))
        wait_for(one_is_serving)
        [keeper] = keepers()
        [server] = keeper.children()
        assert keeper not in psutil.Process().children(recursive=True)
        assert local_ray.running() == [], "Ray starts only once a job has passed its checks."
    wait_for_end([keeper, server])
    assert list(local_ray.folder().iterdir()) == []


def test_only_jobs_whose_workers_would_be_alike_share(monkeypatch, tmp_path):
    ray = local_ray.LocalRay("", 1, 2, [], "", "", False, None, local_ray.traits(), {**os.environ})
    path = local_ray.socket_path()
    for name in ("MOOD", "RANK", "KMP_INIT_AT_FORK", "TORCHINDUCTOR_CACHE_DIR", "LC_TIME"):
        monkeypatch.setenv(name, "7")
    monkeypatch.chdir(tmp_path)
    assert (ray.mismatch(), local_ray.socket_path()) == (None, path)
    assert ray.changes()["MOOD"] == "7" and "RANK" not in ray.changes()

    for name in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS", "AWS_PROFILE", "RAY_AUTH_MODE"):
        with monkeypatch.context() as patch:
            patch.setenv(name, "")
            assert name in ray.mismatch() and local_ray.socket_path() != path
    with monkeypatch.context() as patch:
        patch.setenv("PYTHONPATH", "src")
        here = local_ray.socket_path()
        patch.chdir("/")
        assert local_ray.socket_path() != here
    if sys.platform == "linux":
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {999})
        assert "CPU affinity" in ray.mismatch()
    monkeypatch.setattr(sys, "prefix", "/elsewhere")
    assert "another Python" in ray.mismatch()


@pytest.mark.parametrize("why", ["slurm", "local", "open folder", "another user's folder"])
def test_a_job_that_may_not_share_gets_a_ray_of_its_own(monkeypatch, why):
    class Private(Exception):
        pass

    def start_private():
        raise Private

    monkeypatch.setattr(connect, "fork_server", start_private)
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    if why == "slurm":
        monkeypatch.setenv("SLURM_JOB_ID", "7")
        assert "Nothing was started" in local_ray.up(None)
    elif why == "another user's folder":
        stranger = os.getuid() + 1
        monkeypatch.setattr(os, "getuid", lambda: stranger)
    elif why == "open folder":
        local_ray.folder().mkdir()
        local_ray.folder().chmod(0o777)
    said = []

    address = "local" if why == "local" else None
    with pytest.raises(Private), connect.connect_job(address, said.append, lambda: None):
        pass

    assert list(local_ray.folder().glob("*")) == []
    if "folder" in why:
        assert "open to other users" in said[-1]
        with pytest.raises(RunError, match="open to other users"):
            local_ray.up(None)
