"""Stores runs made by a release, and its answers, in fixtures/<version>/. Run it once for each:

    RELEASE/bin/python tests/released/make_fixtures.py

Runs hold absolute paths, so they are made in /project, which this creates and removes.
"""

import importlib
import importlib.util
import itertools
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import observations
import pandas as pd
import psutil

import orchestrator

HERE = Path(__file__).resolve().parent
PROJECT = Path("/project")
RUNS, SCRATCH = PROJECT / "runs", PROJECT / "scratch"
MARGIN = 2e-4
"""Twice the tests' tolerance: scores that are this far apart cannot change places."""

FAMILIES = {
    "mlp": ({"hidden_size": 8, "num_layers": 2}, {"train": "customers.csv", "target": "bill"}),
    "fastgrnn": ({"hidden_size": 6, "u_rank": 2, "sparsity": 0.25}, {"train": "sequences.npz"}),
    "ssm": (
        {"hidden_size": 8, "num_layers": 1, "state_dim": 4, "num_heads": 2, "patch_size": 4},
        {"train": "loads.csv", "window": 12, "horizon": 3},
    ),
    "trm": (
        {"hidden_size": 8, "heads": 2, "layers": 1, "h_cycles": 2, "l_cycles": 1, "max_steps": 2},
        {"train": "words.csv", "kind": "tokens", "features": "word", "target": "reversed"},
    ),
    "dragon": (
        {"hidden_size": 16, "latent_size": 8, "patch_size": 4, "steps": 2},
        {"train": "images.npz", "kind": "images"},
    ),
}


def write_data(prefix, rows):
    random = np.random.default_rng(rows)
    age, plan = random.normal(40, 10, rows).round(1), random.choice(["basic", "plus", "pro"], rows)
    leaves = age + 10 * (plan == "plus") + random.normal(0, 3, rows) > 44
    customers = {
        "age": np.where(np.arange(rows) % 11 == 5, np.nan, age),
        "plan": plan,
        "joined": np.datetime64("2020-01-01") + random.integers(1000, size=rows),
        "bill": (20 * age + random.normal(0, 150, rows)).round(2),
        "churn": np.where(leaves, "left", "stayed"),
    }
    hours = np.arange(rows + 12)
    loads = {"time": pd.date_range("2024-01-01", periods=len(hours), freq="h")} | {
        name: (np.sin(hours / period) + random.normal(5, 0.1, len(hours))).round(3)
        for name, period in {"north": 2, "south": 3}.items()
    }
    words = ["".join(letters) for letters in random.choice(list("abcd"), (rows, 5))]
    reversals = {"word": words, "reversed": [word[::-1] for word in words]}
    for name, table in {"customers": customers, "loads": loads, "words": reversals}.items():
        pd.DataFrame(table).to_csv(f"{prefix}{name}.csv", index=False)
    labels = np.arange(rows) % 3
    steps = (random.normal(size=(rows, 5, 2)) + labels[:, None, None]).astype(np.float32)
    lengths = random.integers(2, 6, rows)
    np.savez(f"{prefix}sequences.npz", inputs=steps, labels=labels, lengths=lengths)
    pixels = random.integers(4, size=(rows, 8, 8)) * 30 + 60 * labels[:, None, None]
    np.savez(f"{prefix}images.npz", inputs=pixels.astype(np.uint8), labels=labels)


def run_unbroken_jobs():
    """Returns how the finished sweep ends when it is extended, and the others when not killed."""
    import ray

    def experiment(name, *overrides):
        return orchestrator.Experiment.from_file(f"{name}.yaml", overrides)

    ray.init("local", num_cpus=2, include_dashboard=False)
    try:
        orchestrator.sweep(experiment("finished_sweep"), RUNS / "finished_sweep")
        shutil.copytree(RUNS / "finished_sweep", SCRATCH / "finished_sweep")
        orchestrator.resume(SCRATCH / "finished_sweep", ["sweep.trials=10", "tracking=false"])
        orchestrator.sweep(experiment("killed_sweep", "tracking=false"), SCRATCH / "killed_sweep")
        orchestrator.train(experiment("killed_run", "tracking=false"), SCRATCH / "killed_run")
        names = ("finished_sweep", "killed_sweep", "killed_run")
        outcomes = {name: observations.outcome(SCRATCH / name) for name in names}
        for name, outcome in outcomes.items():
            refuse_close_calls(name, outcome)
        for name, (arguments, data) in FAMILIES.items():
            settings = {"name": name, "model": {"name": name, **arguments}, "data": data}
            overrides = ["train.epochs=3", "train.keep_checkpoints=0", "optimizer.lr=0.02"]
            untracked = orchestrator.Experiment.from_dict(settings, [*overrides, "tracking=false"])
            orchestrator.train(untracked, RUNS / name)
    finally:
        ray.shutdown()
    return outcomes


def refuse_close_calls(name, outcome):
    """Rounding must not be able to change a best step, a ranking or a verdict of ASHA."""
    losses = [[loss for _, loss in trial["curves"]["val/loss"]] for trial in outcome["trials"]]
    gaps = [*np.diff(sorted(map(min, losses)))]
    gaps += [np.diff(sorted(curve))[0] for curve in losses if len(curve) > 1]
    for rung in (1, 2):
        seen = [curve[rung - 1] for curve in losses if len(curve) >= rung]
        gaps += [abs(seen[n] - np.median(seen[:n])) for n in range(1, len(seen))]
    assert min(gaps) > MARGIN, f"{name} has scores only {min(gaps)} apart. Choose another seed."


def run_and_kill(action, name, trial, step):
    signs = Path(tempfile.mkdtemp())
    hold = {"HOLD": f"{trial},{step}", "HOLD_FOLDER": str(signs)}
    arguments = [action, f"{name}.yaml", "--out", RUNS / name]
    job = psutil.Popen([sys.executable, "-m", "orchestrator", *arguments], env=os.environ | hold)
    while not (signs / "holding").exists():
        assert job.poll() is None, f"{name} ended before it could be killed."
        time.sleep(0.2)
    time.sleep(20)  # for MLflow to hear of the trial
    processes = [job, *job.children(recursive=True)]
    subprocess.run(["kill", "-KILL", *(str(process.pid) for process in processes)])
    job.wait()


def record_draws():
    moved = importlib.util.find_spec("orchestrator.search")  # since 0.1.0
    module = importlib.import_module(
        f"orchestrator.{'search.samplers' if moved else 'tuning.search'}"
    )
    seeds = {"random": [0, 1, 2**32 - 1], "grid": [0, 1], "tpe": [0, 1, 2**32 - 1]}
    return {
        f"{search} {seed}": observations.draws(module.open_search, search, seed)
        for search in seeds
        for seed in seeds[search]
    }


def pack(archive):
    """Without the logs, which name the interpreter's folder, or the sources, which runs copy."""
    host = re.compile(rb"(?<![\w+/])%b(?![\w+/])" % re.escape(socket.gethostname().encode()))

    def anonymous(member):
        path = Path(member.name)
        if path.name in ("scratch", "__pycache__", "orchestrator.log"):
            return None
        if member.isfile() and path.suffix in (".json", ".jsonl", ".yaml", ".html", ".db", ""):
            assert not host.search((PROJECT / path).read_bytes()), f"{path} names this machine."
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tarfile.open(archive, "w:xz") as tar:
        for path in sorted(PROJECT.iterdir()):
            if path.suffix != ".py":
                tar.add(path, path.name, filter=anonymous)


def make(target):
    write_data("", 200)
    write_data("new_", 12)
    unbroken = run_unbroken_jobs()
    # Between two rungs, and before a trial that ASHA stops only if it recalls the earlier scores.
    pairs = itertools.pairwise(unbroken["killed_sweep"]["trials"])
    victim = [trial for trial, after in pairs if trial["steps"] > after["steps"] == 5][-1]
    run_and_kill("sweep", "killed_sweep", victim["trial"], step=7)
    run_and_kill("train", "killed_run", 0, step=14)
    orchestrator.export(RUNS / "killed_run", "mlflow", "exported")
    runs, models = [*unbroken, *FAMILIES], observations.NEW_DATA
    answers = {
        "unbroken": unbroken,
        "status": {name: orchestrator.status(RUNS / name).to_dict() for name in runs},
        "models": {name: observations.model_answers(PROJECT, name) for name in models},
        "draws": record_draws(),
        "interface": {
            "names": orchestrator.__all__,
            "flags": observations.flags(),
            "settings": list(observations.setting_keys()),
        },
    }
    target.mkdir(parents=True, exist_ok=True)
    for name, entries in answers.items():
        lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
        (target / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    pack(target / "project.tar.xz")


if __name__ == "__main__":
    print(f"Recording {Path(orchestrator.__file__).parent}")
    shutil.copytree(HERE / "project", PROJECT)
    try:
        os.chdir(PROJECT)
        SCRATCH.mkdir()
        tempfile.tempdir = str(
            SCRATCH
        )  # An exported model names the folder it was put together in.
        make(HERE / "fixtures" / orchestrator.__version__)
    finally:
        shutil.rmtree(PROJECT)
