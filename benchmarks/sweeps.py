"""Whole sweeps of an MLP on the digits, as commands, beside plain Ray Tune and Optuna.

    python benchmarks/sweeps.py small [--rounds 3]
    python benchmarks/sweeps.py promotion [--trials 1000]

The product has its defaults: MLflow, checkpoints and the report. Each command starts in a new
folder, with no MLflow store and no prepared data. Prints one line of JSON last.
"""

import argparse
import contextlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from orchestrator.runs.journal import read_events
from orchestrator.storage import Folder

BASELINES = Path(__file__).resolve().with_name("baselines")
SPACE = {
    "optimizer.lr": {"loguniform": [1e-4, 1e-1]},
    "schedule": {"choice": ["constant", "cosine", "one_cycle"]},
    "train.precision": {"choice": ["fp32", "bf16"]},
}
OURS = {"cold": [], "after_up": [], "in_process": ["--in-process"]}
PEERS = {
    "tune": ["plain_tune.py"],
    "optuna": ["optuna_sweep.py"],
    "optuna_two": ["optuna_sweep.py", "2"],
}
SLOTS = 2
Figures = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    trials: int
    width: int = 128
    epochs: int = 9


def write_digits(folder: Path) -> int:
    """Returns the updates in an epoch."""
    table = np.column_stack(load_digits(return_X_y=True))
    parts = train_test_split(table, test_size=0.2, random_state=0, stratify=table[:, -1])
    header = ",".join([*(f"pixel{n}" for n in range(64)), "digit"])
    for name, rows in zip(("train", "validation"), parts, strict=True):
        np.savetxt(folder / f"{name}.csv", rows, "%d", ",", header=header, comments="")
    return math.ceil(len(parts[0]) / 32)


def timed(command: list[Any], folder: Path) -> tuple[float, str]:
    """Its seconds, and its output."""
    began = time.perf_counter()
    ended = subprocess.run([sys.executable, *command], cwd=folder, capture_output=True, text=True)
    seconds = time.perf_counter() - began
    if ended.returncode:
        sys.exit(f"{command} failed:\n{ended.stderr[-3000:]}")
    return seconds, ended.stdout


@contextlib.contextmanager
def ray_that_stays(folder: Path) -> Iterator[None]:
    timed(["-m", "orchestrator", "up"], folder)
    try:
        yield
    finally:
        timed(["-m", "orchestrator", "down"], folder)


def experiment_of(workload: Workload, promote: bool = False) -> dict[str, Any]:
    return {
        "model": {"name": "mlp", "hidden_size": workload.width},
        "data": {"train": "train.csv", "validation": "validation.csv", "target": "digit"},
        "train": {"epochs": workload.epochs},
        "sweep": {
            "trials": workload.trials,
            "space": SPACE,
            # The search and the rungs that the peers have.
            "search": "random",
            "asha": {"grace": 1, "promote": promote},
        },
    }


def run_ours(workload: Workload, way: str) -> tuple[Figures, list[Figures]]:
    """Its figures, and the hyperparameters of its trials."""
    experiment = experiment_of(workload)
    words = ["-m", "orchestrator", "sweep", "digits.yaml", "--json", *OURS[way]]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        epoch = write_digits(folder)
        (folder / "digits.yaml").write_text(json.dumps(experiment))
        with ray_that_stays(folder) if way == "after_up" else contextlib.nullcontext():
            seconds, printed = timed(words, folder)
    result = json.loads(printed)
    figures = {
        "seconds": seconds,
        "best_loss": result["best"]["metrics"]["val/loss"],
        "epochs": sum(trial["steps"] for trial in result["trials"]) // epoch,
    }
    return figures, [trial["params"] for trial in result["trials"]]


def run_peer(workload: Workload, peer: str, trials: list[Figures]) -> Figures:
    """On the same trials and the same split."""
    script, *arguments = PEERS[peer]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_digits(folder)
        hidden = [workload.width]
        plan = {"folder": scratch, "epochs": workload.epochs, "hidden": hidden, "trials": trials}
        (folder / "plan.json").write_text(json.dumps(plan))
        seconds, printed = timed([BASELINES / script, "plan.json", *arguments], folder)
    return {"seconds": seconds, **json.loads(printed.splitlines()[-1])}


def compare(workload: Workload, rounds: int, ways: list[str]) -> dict[str, Figures]:
    """The medians, for each of our ways and each peer. They take turns."""
    runs: dict[str, list[Figures]] = {name: [] for name in (*ways, *PEERS)}
    for _ in range(rounds):
        for way in ways:
            figures, trials = run_ours(workload, way)
            runs[way].append(figures)
        for peer in PEERS:
            runs[peer].append(run_peer(workload, peer, trials))
    print(workload, json.dumps(runs), file=sys.stderr, flush=True)
    return {
        name: {key: statistics.median(run[key] for run in found) for key in found[0]}
        for name, found in runs.items()
    }


def ratios(runs: dict[str, Figures], ours: str, peer: str) -> Figures:
    return {key: runs[ours][key] / runs[peer][key] for key in ("seconds", "epochs")}


def small(rounds: int) -> Figures:
    """The targets are times of 1 and 1.25 beside Tune, and 2 in process, with 0.8 of the epochs."""
    few, many = (compare(Workload(count), rounds, list(OURS)) for count in (24, 240))
    extra_seconds = {name: many[name]["seconds"] - few[name]["seconds"] for name in few}
    return {
        "24": few,
        "240": many,
        "one_more_trial_s": {name: seconds / (240 - 24) for name, seconds in extra_seconds.items()},
        "24_beside_tune": ratios(few, "cold", "tune"),
        "240_beside_tune": ratios(many, "cold", "tune"),
        "24_in_process_beside_optuna": ratios(few, "in_process", "optuna"),
    }


def cost_of_trials(trials: int, promote: bool) -> Figures:
    """From the first validation to the last, so without the job's start and end."""
    experiment = experiment_of(Workload(trials), promote)
    experiment["sweep"]["concurrency"] = SLOTS
    experiment["train"]["compile"] = False  # Its one cost would hide that of the trials.
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_digits(folder)
        (folder / "digits.yaml").write_text(json.dumps(experiment))
        timed(["-m", "orchestrator", "sweep", "digits.yaml", "--out", "run"], folder)
        events = list(read_events(Folder.at(folder / "run")))
    validations = [event for event in events if event["event"] == "validated"]
    return {
        "trial_s": (validations[-1]["time"] - validations[0]["time"]) / trials,
        # An epoch that is trained again is a cost of promotion, and counts once.
        "epochs": len({(event["trial"], event["step"]) for event in validations}) / trials,
        "epoch_s": statistics.median(event["seconds"] for event in validations),
    }


def promotion(trials: int) -> Figures:
    """The target is that a trial costs at most 1.25 times one under stopping, at like epochs."""
    stopping, promoting = cost_of_trials(trials, False), cost_of_trials(trials, True)
    further_epochs = promoting["epochs"] - stopping["epochs"]
    at_like_epochs = promoting["trial_s"] - further_epochs * stopping["epoch_s"] / SLOTS
    return {
        "stopping": stopping,
        "promotion": promoting,
        "ratio": promoting["trial_s"] / stopping["trial_s"],
        "ratio_at_like_epochs": at_like_epochs / stopping["trial_s"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=("small", "promotion"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--trials", type=int, default=1000, help="of `promotion`")
    options = parser.parse_args()
    # A folder of its own, so that no job joins a Ray that was running before.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        os.environ["RAY_TMPDIR"] = folder
        found = small(options.rounds) if options.name == "small" else promotion(options.trials)
    print(json.dumps(found))


if __name__ == "__main__":
    main()
