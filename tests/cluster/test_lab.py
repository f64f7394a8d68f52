"""A small lab on one real Ray of 2 CPUs: two sweeps, a short train, a kill and an urgent job."""

import contextlib
import json
import os
import subprocess
import sys

import psutil
import pytest

import orchestrator
from orchestrator.cluster import local_ray
from orchestrator.runs.journal import current_state
from orchestrator.storage import Folder
from tests.jobs.project import Project, grid, weights
from tests.waiting import wait_for

pytestmark = pytest.mark.ray

# No table and no MLflow, since baselines and tracking each cost a job one more process.
LEAN = {
    "model": "net.py:Reader",
    "data": {"train": "net.py:Sentences", "target": None},
    "tracking": False,
}
# A trial's 400 updates would take 800 s, which no machine needs for the scene.
SLOW = """
import os, time
from pathlib import Path
import orchestrator

class Slow(orchestrator.Callback):
    def __init__(self, folder):
        self.folder = Path(folder)

    def on_start(self, run):
        (self.folder / f"worker-{os.getpid()}").touch()

    def on_update(self, run, loss):
        if not (self.folder / "hurry").exists():
            time.sleep(run.step / 100)
"""


class Lab:
    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack

    def start(self, owner, name, *arguments):
        command = [sys.executable, "-m", "orchestrator", *map(str, arguments)]
        command += ["--out", str(self.folder / name)]
        log = self.stack.enter_context((self.folder / f"{name}.log").open("w"))
        environment = os.environ | {"ORCHESTRATOR_OWNER": owner}
        process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        result = self.folder / name / "result.json"
        wait_for(lambda: result.exists() or process.poll() is not None)
        assert result.exists(), self.said(name)
        return process

    def said(self, name):
        return (self.folder / f"{name}.log").read_text()

    def state(self, name):
        return current_state(Folder.at(self.folder / name))

    def wait_for_training(self, **slots):
        def is_training(name, count):
            state = self.state(name)
            running = [trial for trial in state.searched if trial.status == "running"]
            return state.slots == len(running) == count

        wait_for(lambda: all(is_training(*each) for each in slots.items()), 120)

    def queue(self):
        command = [sys.executable, "-m", "orchestrator", "queue", "--json"]
        printed = subprocess.check_output(command, timeout=120)
        names = ("status", "owner", "priority", "slots")
        return [(job["folder"], *(job[name] for name in names)) for job in json.loads(printed)]


def test_a_lab_shares_one_ray(tmp_path, empty_mlflow_store, monkeypatch):
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", json.dumps({"CPU": 2, "GPU": 0}))
    slow, quick = (Project(tmp_path / name, empty_mlflow_store) for name in ("slow", "quick"))
    (slow.folder / "slow.py").write_text(SLOW)
    callbacks = [{"name": "slow.py:Slow", "folder": str(slow.folder)}]
    sweep = slow.write(
        train={"epochs": 20, "batch_size": 8, "callbacks": callbacks, "compile": False},
        sweep=grid("optimizer.lr", [0.01, 0.02], concurrency="auto"),
        **LEAN,
    )
    with contextlib.ExitStack() as stack:
        lab = Lab(tmp_path, stack)
        first = lab.start("a", "first", "sweep", sweep)
        lab.wait_for_training(first=2)
        second = lab.start("b", "second", "sweep", sweep)
        lab.wait_for_training(first=1, second=1)

        # A short train comes through, although both sweeps have minutes to go.
        short = lab.start("b", "short", "train", quick.write(**LEAN))
        assert short.wait(120) == 0, lab.said("short")
        assert lab.state("short").owner == "b"
        lab.wait_for_training(first=1, second=1)

        # The first job began Ray, which outlives it, and the queue, which is killed with it.
        first.kill()
        lab.wait_for_training(second=2)

        wide = quick.write(pause_at=2, scaling={"workers": 2}, **LEAN)
        urgent = lab.start("a", "urgent", "train", wide, "--priority", 1)
        quick.wait_for_pause()
        assert lab.queue() == [
            (str(tmp_path / "urgent"), "running", "a", 1, 1),
            (str(tmp_path / "second"), "waiting", "b", 0, 0),
        ]
        stored = json.loads((tmp_path / "second" / "result.json").read_text())
        assert stored["status"] == "waiting" and "higher priority" in stored["reason"]
        assert stored["reason"] in " ".join(lab.said("second").split())
        workers = [int(file.name.partition("-")[2]) for file in slow.folder.glob("worker-*")]
        assert len(workers) >= 4
        wait_for(lambda: not any(map(psutil.pid_exists, workers)), 60)

        quick.let_go()
        (slow.folder / "hurry").touch()
        assert urgent.wait(120) == 0, lab.said("urgent")
        assert second.wait(120) == 0, lab.said("second")

    wait_for(lambda: not local_ray.running(), 60)
    assert all(trial.attempts > 1 for trial in lab.state("second").searched)
    experiment = orchestrator.Experiment.from_file(sweep)
    orchestrator.sweep(experiment, tmp_path / "alone", in_process=True, quiet=True)
    for trial in ("0", "1"):
        shared, alone = (
            tmp_path / name / "trials" / trial / "last" for name in ("second", "alone")
        )
        assert weights(shared) == weights(alone)
