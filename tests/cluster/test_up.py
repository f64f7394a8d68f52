"""`orchestrator up` and `down`, as commands, with a Ray of their own."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest

from orchestrator.cluster.standby import Standby, folder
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


@pytest.fixture
def place(monkeypatch):
    with tempfile.TemporaryDirectory(prefix="u", dir="/tmp") as temp:
        monkeypatch.setenv("RAY_TMPDIR", temp)
        yield temp


def start(*arguments, cwd=None, **variables):
    line = [sys.executable, "-m", "orchestrator", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(line, cwd=cwd, env=os.environ | variables, **pipes)


def command(*arguments, code=0, **how):
    process = start(*arguments, **how)
    said = process.communicate()[0]
    assert process.returncode == code, said
    return said


def family():
    keeper = psutil.Process(Standby.running().pid)
    return [keeper, *keeper.children(recursive=True)]


def is_gone(process):
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


@pytest.mark.ray
def test_its_ray_serves_each_job_as_that_job_would_have_it(place, tmp_path, empty_mlflow_store):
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
        assert worker in family(), "It is a fork of the server that `up` keeps."
        job.kill()
        job.communicate()
        wait_for(lambda: is_gone(worker))

        # And under the next, Ray is.
        (project.folder / "paused").unlink()
        job = start("train", "exp.yaml", "--out", "stranded", cwd=project.folder)
        project.wait_for_pause()
        processes = family()
        for process in processes:
            if process.name() in ("raylet", "gcs_server"):
                process.kill()
        said = job.communicate(timeout=30)[0]
        assert job.returncode == 1
        assert "The Ray of `orchestrator up` has ended" in said and "orchestrator resume" in said
        wait_for(lambda: all(map(is_gone, processes)))
        assert "Nothing is up" in command("down")
    finally:
        project.let_go()
        command("down")


@pytest.mark.ray
def test_down_leaves_no_process(place):
    command("up")
    processes = family()
    assert "Stopped" in command("down")
    wait_for(lambda: all(map(is_gone, processes)))


def test_workers_that_would_differ_are_not_used(place, monkeypatch):
    Standby.of_this_process("host:1", "token", 1, None, dict(os.environ)).publish()
    monkeypatch.setenv("MOOD", "calm")
    for name in ("RANK", "KMP_INIT_AT_FORK", "TORCHINDUCTOR_CACHE_DIR"):
        monkeypatch.setenv(name, "7")
    found = Standby.running()
    assert "RANK" not in found.changes()
    assert (found.mismatch(), found.changes()["MOOD"]) == (None, "calm")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    assert "CUDA_VISIBLE_DEVICES" in found.mismatch()
    monkeypatch.setattr(sys, "prefix", "/elsewhere")
    assert "another Python" in found.mismatch()


def test_a_record_of_a_dead_keeper_or_in_an_open_folder_counts_for_nothing(place):
    record = Standby.of_this_process("host:1", "token", 1, None, {})
    Standby(**vars(record) | {"born": record.born - 100}).publish()
    assert Standby.running() is None
    record.publish()
    Path(folder()).chmod(0o777)
    assert Standby.running() is None
    with pytest.raises(RunError, match="open to other users"):
        folder()
