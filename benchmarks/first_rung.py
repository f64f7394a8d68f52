"""Whether early judging throws away the true winner, on recorded curves of the default space.

    python benchmarks/first_rung.py --data DIR --curves FOLDER [--tasks mlp] [--grace auto 1 2]

Every point of a grid of rate, schedule and precision is trained to its end once, and the curves
are kept in FOLDER. Default sweeps then run on them through the product's controller, on its
simulated backend. A trial gets the curve of the nearest rate. Prints one line of JSON last.
"""

import argparse
import json
import math
import statistics
import tempfile
from pathlib import Path

import numpy as np

import orchestrator
from orchestrator import Experiment
from orchestrator.config.sweep import DEFAULT_SPACE
from orchestrator.control.controller import Controller
from orchestrator.control.loop import Loop
from orchestrator.control.simulated_backend import SimulatedBackend, Workload
from orchestrator.runs.journal import FORMAT, Journal, read_state
from orchestrator.runs.state import JobState
from orchestrator.search.replay import Replay
from orchestrator.storage import Folder

RATES = np.geomspace(*DEFAULT_SPACE["optimizer.lr"]["loguniform"], 19)
TASKS = ("mlp", "mlp_long", "tabm", "fastgrnn")
"""The default was chosen on the first three. `fastgrnn` is held out: tune nothing on it."""
USPS_ROWS = {"train": 1280, "test": 640}
METRIC = "val/loss"

Point = tuple[int, int, int]
"""The indices of a rate, a schedule and a precision."""
Curves = dict[Point, list[float | None]]
"""None stands for the epoch in which a training diverged."""


def settings_of(task: str, data: Path, scratch: Path) -> dict:
    """Return the model and the data of a task. All else is the default, such as 10 epochs."""
    if task in ("mlp", "mlp_long"):
        return {
            "model": {"name": "mlp", "hidden_size": 128},
            "data": {"train": "builtin:digits"},
            "train": {"epochs": 30} if task == "mlp_long" else {},
        }
    if task == "tabm":
        wine = str(data / "tables" / "winequality-red.csv")
        return {
            "model": {"name": "tabm", "members": 4, "hidden_size": 64},
            "data": {"train": wine, "target": "quality", "problem": "regression"},
        }
    for split, rows in USPS_ROWS.items():
        whole = np.load(data / "usps" / f"{split}.npz")
        np.savez(scratch / f"{split}.npz", **{name: whole[name][:rows] for name in whole})
    return {
        "model": {"name": "fastgrnn", "hidden_size": 32},
        "data": {"train": str(scratch / "train.npz"), "validation": str(scratch / "test.npz")},
    }


def recorded_curves(task: str, data: Path, folder: Path) -> Curves:
    """Train the task's grid, unless the folder has it already."""
    run = folder / task
    if not run.exists():
        space = {**DEFAULT_SPACE, "optimizer.lr": {"choice": RATES.tolist()}}
        settings = settings_of(task, data, folder)
        settings |= {"tracking": False, "sweep": {"search": "grid", "asha": False, "space": space}}
        unsaved = ["train.keep_checkpoints=0", "train.log_every=1ep"]
        orchestrator.sweep(
            Experiment.from_dict(settings, unsaved), run, quiet=True, in_process=True
        )
    elif orchestrator.status(run).status != "finished":
        orchestrator.resume(run, quiet=True, in_process=True)
    curves: Curves = {}
    for trial in read_state(Folder.at(run)).searched:
        curve = [metrics[METRIC] for _, metrics in trial.validations(METRIC)]
        point = tuple(trial.draw[key] for key in DEFAULT_SPACE)
        curves[point] = [*curve, None] if trial.status == "diverged" else curve
    return curves


def nearest_point(draw: dict[str, float]) -> Point:
    rate = np.abs(np.log(RATES / draw["optimizer.lr"])).argmin()
    return int(rate), int(draw["schedule"]), int(draw["train.precision"])


def default_sweep(curves: Curves, seed: int, grace: str, slots: int) -> tuple[Point, int]:
    """Return the sweep's pick, and the number of epochs that it has trained."""
    epochs = max(len(curve) for curve in curves.values())
    settings = {"model": "mlp", "data": {"train": "builtin:digits"}, "train": {"epochs": epochs}}
    changes = [f"seed={seed}", f"sweep.asha.grace={grace}"]
    experiment = Experiment.from_dict(settings, changes)
    state = JobState(kind="sweep", format=FORMAT, planned=experiment.sweep.trials)
    workload = Workload(lambda trial: curves[nearest_point(trial.draw)], lambda trial: 0.001)
    backend, replay = SimulatedBackend(experiment, state, workload, slots), Replay(state, [])
    backend.open_scheduler(replay)
    controller = Controller(experiment, state, replay, backend.sizing)
    with tempfile.TemporaryDirectory() as run:
        Loop(controller, backend, Journal(Folder.at(run), state), list).run()
    return nearest_point(state.best.draw), workload.epochs_trained


def measure(curves: Curves, seeds: int, grace: str, slots: int) -> dict:
    """A pick's rank is that of its whole training, among all points of the grid."""
    scores = {point: math.inf if None in curve else min(curve) for point, curve in curves.items()}
    ranks, epochs = [], []
    for seed in range(seeds):
        pick, trained = default_sweep(curves, seed, grace, slots)
        ranks.append(1 + sum(score < scores[pick] for score in scores.values()))
        epochs.append(trained)
    return {
        "in_best_tenth": sum(rank <= len(curves) / 10 for rank in ranks),
        "seeds": seeds,
        "median_rank": statistics.median(ranks),
        "worst_rank": max(ranks),
        "epochs": round(statistics.mean(epochs)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--curves", type=Path, required=True, help="where to keep the curves")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=TASKS)
    parser.add_argument("--grace", nargs="+", default=["auto", "1"])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--slots", type=int, default=1, help="trials at a time")
    options = parser.parse_args()
    options.curves.mkdir(parents=True, exist_ok=True)
    figures: dict[str, dict] = {}
    for task in options.tasks:
        curves = recorded_curves(task, options.data.resolve(), options.curves.resolve())
        figures[task] = {}
        for grace in options.grace:
            figures[task][grace] = measure(curves, options.seeds, grace, options.slots)
            print(task, grace, figures[task][grace], flush=True)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
