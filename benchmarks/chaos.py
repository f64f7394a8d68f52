"""Kill a 2-worker run at seeded moments, and compare what it ends with to an unbroken run's.

    python benchmarks/chaos.py [--kills 20] [--seed 0]

The run has dropout, an EMA and bf16. A worker kill is the job's own to mend. Every other kill is
a SIGKILL of the whole process tree, followed by `orchestrator resume`. Prints one JSON line last.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
from mlflow import MlflowClient

STEPS = 600
KINDS = ("worker", "driver", "checkpoint", "preparation")

# Runs in the workers. It holds rank 0 still at the moment that `trap.json` names.
TRAP = """
import json, os, pathlib, time
import orchestrator

HERE = pathlib.Path(os.environ["CHAOS_FOLDER"])
write_bytes = pathlib.Path.write_bytes


def hold():
    (HERE / "trap.json").unlink()
    write_bytes(HERE / "held", b"")
    time.sleep(3600)


def write_half(path, content):
    if "checkpoints" in path.parts:
        write_bytes(path, content[: len(content) // 2])
        hold()
    return write_bytes(path, content)


class Trap(orchestrator.Callback):
    def on_start(self, run):
        (HERE / f"rank{run.rank}").write_text(str(os.getpid()))

    def on_update(self, run, loss):
        if run.rank == 0 and (HERE / "trap.json").exists():
            trap = json.loads((HERE / "trap.json").read_text())
            if run.step >= trap["step"] and trap["kind"] == "checkpoint":
                pathlib.Path.write_bytes = write_half
            elif run.step >= trap["step"]:
                hold()
"""

EXPERIMENT = f"""
model: {{name: mlp, dropout: 0.2}}
data: {{train: rows.csv, target: y, validation: 0.01}}
train:
  max_steps: {STEPS}
  precision: bf16
  ema_decay: 0.99
  eval_every: 40
  save_every: 7
  log_every: 1
  callbacks: [trap.py:Trap]
schedule: {{name: cosine, warmup_steps: 30}}
scaling: {{workers: 2, max_failures: 100}}
tracking: {{uri: "sqlite:///mlflow.db"}}
"""


class Job:
    """One run folder, and the process that drives it."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.run = folder, folder / name / "run"
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        if self.process and self.process.poll() is None:
            return
        begun = (self.run / "journal").exists()
        words = ["resume", self.run] if begun else ["train", "chaos.yaml", "--out", self.run]
        self.process = subprocess.Popen(
            [sys.executable, "-m", "orchestrator", *words, "--address", "local"],
            cwd=self.folder,
            env=os.environ | {"CHAOS_FOLDER": str(self.folder)},
            stdout=subprocess.DEVNULL,
        )

    def wait_for(self, folder: Path, pattern: str) -> None:
        assert self.process
        while not any(folder.glob(pattern)):
            if self.process.poll() is not None:
                sys.exit(f"The job ended with {self.process.returncode} before its next kill.")
            time.sleep(0.005)

    def kill(self) -> None:
        assert self.process
        root = psutil.Process(self.process.pid)
        for process in [root, *root.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    def finish(self) -> dict[str, object]:
        self.start()
        assert self.process
        if self.process.wait():
            sys.exit(f"The job ended with {self.process.returncode}.")
        record = json.loads((self.run / "result.json").read_text())["mlflow"]
        client = MlflowClient(record["tracking_uri"])
        points = client.get_metric_history(record["run_id"], "train/loss")
        last = max((self.run / "checkpoints").iterdir(), key=lambda p: int(p.name.split("-")[1]))
        return {
            "best": (self.run / "best/model.safetensors").read_bytes(),
            "last": (self.run / "last/model.safetensors").read_bytes(),
            "checkpoint": (last / "state.safetensors").read_bytes(),
            "curve": sorted((point.step, point.value) for point in points),
            "status": client.get_run(record["run_id"]).info.status,
        }


def strike(job: Job, kind: str, step: int, chance: random.Random) -> None:
    if kind == "preparation":
        cache = job.run.parent / ".orchestrator-cache"
        shutil.rmtree(cache, ignore_errors=True)
        job.start()
        job.wait_for(cache, "**/*.parquet")
        job.kill()
        if any(cache.glob("*/manifest*")):
            sys.exit("The kill came after the data was prepared.")
        return
    (job.folder / "trap.json").write_text(json.dumps({"kind": kind, "step": step}))
    job.start()
    job.wait_for(job.folder, "held")
    (job.folder / "held").unlink()
    if kind == "worker":
        psutil.Process(int((job.folder / f"rank{chance.randrange(2)}").read_text())).kill()
    else:
        job.kill()


def plan(kills: int, chance: random.Random) -> list[tuple[str, int]]:
    """Data is prepared only as a job starts, so such a kill never follows that of a worker."""
    kinds = [KINDS[number % len(KINDS)] for number in range(kills)]
    chance.shuffle(kinds)
    while ("worker", "preparation") in itertools.pairwise(kinds):
        chance.shuffle(kinds)
    return list(zip(kinds, sorted(chance.sample(range(1, STEPS - 20), kills)), strict=True))


def write_project(folder: Path) -> None:
    rows = np.random.default_rng(0).normal(size=(60_000, 16))
    table = np.column_stack([rows, rows[:, :4].argmax(1)])
    header = ",".join([*(f"x{i}" for i in range(16)), "y"])
    np.savetxt(folder / "rows.csv", table, "%.5g", ",", header=header, comments="")
    (folder / "trap.py").write_text(TRAP)
    (folder / "chaos.yaml").write_text(EXPERIMENT)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance = random.Random(options.seed)
    kills = plan(options.kills, chance)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_project(folder)
        unbroken, job = Job(folder, "unbroken").finish(), Job(folder, "broken")
        for kind, step in kills:
            strike(job, kind, step, chance)
            print(f"killed: {kind}", "" if kind == "preparation" else f"at {step}", flush=True)
        broken = job.finish()
    differing = [name for name in unbroken if broken[name] != unbroken[name]]
    counts = Counter(kind for kind, _ in kills)
    print(json.dumps({"kills": len(kills), **counts, "steps": STEPS, "differing": differing}))
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()
