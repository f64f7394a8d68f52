"""Regret against epochs on LCBench's surrogate, for our searchers and for Optuna's.

    python benchmarks/search.py --data DIR [--tasks even|odd] [--seeds 3] [--plot FILE.svg]

DIR holds YAHPO Gym's `model.onnx` for LCBench. Ours are the product's own samplers and the ASHA
that a sweep builds. Prints one line of JSON last.
"""

import argparse
import json
import logging
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import optuna

from orchestrator.config.sweep import SweepConfig
from orchestrator.search.components import build_components
from orchestrator.search.planner import open_search
from orchestrator.search.samplers import Observation, RandomSearch

SPACE = {
    "train.batch_size": {"lograndint": [16, 512]},
    "optimizer.lr": {"loguniform": [1e-4, 1e-1]},
    "optimizer.momentum": {"uniform": [0.1, 0.99]},
    "optimizer.weight_decay": {"uniform": [1e-5, 0.1]},
    "model.layers": {"randint": [1, 5]},
    "model.units": {"lograndint": [64, 1024]},
    "model.dropout": {"uniform": [0.0, 1.0]},
}
DIMENSIONS = SweepConfig.model_validate({"space": SPACE}).space
EPOCHS = 51
"""The surrogate's first is the untrained model."""
BUDGETS = (5, 10, 30)
Scores = Iterator[float]
"""The accuracy after each epoch that a search spends."""


class Task:
    def __init__(self, session: onnxruntime.InferenceSession, number: int) -> None:
        self._session, self.number = session, number
        draws = RandomSearch(DIMENSIONS, seed=10_000 + number)
        scores = [max(self.curve(draws.suggest(n, ()))) for n in range(600)]
        self._best, self._median = max(scores), statistics.median(scores)

    def curve(self, draw: dict[str, float]) -> list[float]:
        rows = np.array([[2 + e, *(draw[key] for key in SPACE)] for e in range(EPOCHS)], np.float32)
        inputs = {"x_cat": np.full((EPOCHS, 1), self.number, np.int32), "x_cont": rows}
        return list(self._session.run(None, inputs)[0][:, 1].tolist())

    def regret(self, scores: Scores) -> np.ndarray:
        found = np.maximum.accumulate(np.fromiter(scores, float, max(BUDGETS) * EPOCHS))
        return (self._best - found) / (self._best - self._median)


@dataclass
class Trial:
    trial_id: str
    draw: dict[str, float]
    curve: list[float]
    epochs: int = 0

    def observed(self, status: str) -> Observation:
        return Observation(self.draw, (-max(self.curve[: self.epochs]),), status)


def ours(task: Task, seed: int, search: str, asha: bool = True, slots: int = 1) -> Scores:
    """The slots take an epoch each, in turn."""
    sweep = SweepConfig.model_validate({"space": SPACE, "asha": asha})
    scheduler: Any = build_components(sweep, seed, {"accuracy": "max"}).scheduler
    scheduler.set_search_properties("accuracy", "max")
    sampler, running, history = open_search(search, DIMENSIONS, seed), [], []
    while True:
        if len(running) < slots:
            number = len(history) + len(running)
            known = history + [trial.observed("running") for trial in running if trial.epochs]
            draw = sampler.suggest(number, known, [trial.draw for trial in running])
            running.append(Trial(str(number), draw, task.curve(draw)))
            scheduler.on_trial_add(None, running[-1])
            continue
        trial = running.pop(0)
        yield (score := trial.curve[trial.epochs])
        trial.epochs += 1
        result = {"accuracy": score, "training_iteration": trial.epochs}
        stopped = scheduler.on_trial_result(None, trial, result) == scheduler.STOP
        if stopped or trial.epochs == EPOCHS:
            history.append(trial.observed("stopped" if stopped else "completed"))
        else:
            running.append(trial)


def optunas(task: Task, seed: int, pruner: Callable[[], optuna.pruners.BasePruner]) -> Scores:
    # Hyperband assigns its brackets by the study's name.
    study = optuna.create_study(
        study_name=f"{task.number}-{seed}",
        direction="maximize",
        sampler=optuna.samplers.TPESampler(seed=seed),
        pruner=pruner(),
    )
    while True:
        trial = study.ask()
        draw = {
            key: (trial.suggest_int if d.is_whole else trial.suggest_float)(
                key, *d.bounds, log=d.is_log
            )
            for key, d in DIMENSIONS.items()
        }
        for epoch, score in enumerate(curve := task.curve(draw), 1):
            yield score
            trial.report(score, epoch)
            if epoch < EPOCHS and trial.should_prune():
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
                break
        else:
            study.tell(trial, max(curve))


SEARCHERS: dict[str, Callable[[Task, int], Scores]] = {
    "random, no ASHA": partial(ours, search="random", asha=False),
    "random": partial(ours, search="random"),
    "tpe": partial(ours, search="tpe"),
    "bayes": partial(ours, search="bayes"),
    "bayes, 8 at a time": partial(ours, search="bayes", slots=8),
    "Optuna, Hyperband": partial(
        optunas, pruner=partial(optuna.pruners.HyperbandPruner, 1, EPOCHS, 3)
    ),
    "Optuna, median": partial(optunas, pruner=optuna.pruners.MedianPruner),
}


def suggestion_ms(task: Task, trials: int = 1000) -> dict[str, float]:
    draws = [RandomSearch(DIMENSIONS, 0).suggest(number, ()) for number in range(trials)]
    history = [Observation(draw, (-max(task.curve(draw)),)) for draw in draws]
    sampler, times = open_search("bayes", DIMENSIONS, 0), []
    for number in range(trials, trials + 101):
        began = time.perf_counter()
        sampler.suggest(number, history)
        times.append(1000 * (time.perf_counter() - began))
    return {"mean": statistics.mean(times[1:]), "longest": max(times[1:])}


def plot(regrets: dict[str, np.ndarray], file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, runs in regrets.items():
        epochs = np.arange(EPOCHS, runs.shape[1] + 1, 10)
        axes.plot(epochs, runs.mean(0)[epochs - 1], label=name, lw=2.5 if name == "bayes" else 1.2)
    axes.set(xscale="log", xlabel=f"epochs (a whole training has {EPOCHS})", ylabel="mean regret")
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--tasks", choices=("even", "odd"), default="even", help="tune on odd ones")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=SEARCHERS, default=list(SEARCHERS))
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    optuna.logging.set_verbosity(logging.ERROR)
    single = onnxruntime.SessionOptions()
    single.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(options.data / "model.onnx", single)
    tasks = [Task(session, number) for number in range(1 + (options.tasks == "even"), 35, 2)]
    regrets, figures = {}, {"suggestion_ms": suggestion_ms(tasks[0])}
    for name in options.only:
        runs = [t.regret(SEARCHERS[name](t, seed)) for t in tasks for seed in range(options.seeds)]
        at = (regrets.setdefault(name, np.array(runs)))[:, [b * EPOCHS - 1 for b in BUDGETS]]
        errors = at.std(0, ddof=1) / np.sqrt(len(runs))
        figures[name] = {"regret": at.mean(0).round(3).tolist(), "error": errors.round(3).tolist()}
        print(name, figures[name], flush=True)
    if options.plot:
        plot(regrets, options.plot)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
