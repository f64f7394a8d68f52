"""Regret against epochs on LCBench's surrogate, for our searchers and for Optuna's.

    python benchmarks/search.py --data DIR [--tasks even|odd] [--seeds 3] [--plot FILE.svg]

DIR holds YAHPO Gym's `model.onnx` for LCBench. Ours run through the product's controller, on
its simulated backend. Prints one line of JSON last.
"""

import argparse
import contextlib
import json
import logging
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import optuna

from orchestrator import Experiment
from orchestrator.config.sweep import SweepConfig
from orchestrator.control.controller import Controller
from orchestrator.control.loop import Loop
from orchestrator.control.simulated_backend import SimulatedBackend, Workload
from orchestrator.runs.journal import FORMAT, Journal
from orchestrator.runs.state import JobState
from orchestrator.runs.trial_state import TrialState
from orchestrator.search.replay import Replay
from orchestrator.search.samplers import Observation, RandomSearch
from orchestrator.search.searchers import open_sampler
from orchestrator.storage import Folder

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
BUDGETS = (3, 5, 10, 30)
"""In the epochs of whole trainings."""
STOPPING = {"grace": 1, "promote": False}
PROMOTION = {"grace": 1, "promote": True}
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


def _name(key: str) -> str:
    return key.partition(".")[2]


class Spent(Exception):
    """The search has had all its epochs."""


def ours(task: Task, seed: int, search: str, asha: dict | bool, slots: int = 1) -> Scores:
    """The product's own controller, on simulated slots whose epochs all take the same time."""
    sweep = {"search": search, "asha": asha, "trials": 10**6, "metric": "accuracy"}
    sweep["space"] = {f"model.{_name(key)}": dimension for key, dimension in SPACE.items()}
    # As for our own loop, whose dismissed trials lose their checkpoints. No model is built.
    unused = {"model": "torch.nn.Module", "data": {"train": "builtin:digits"}}
    experiment = Experiment.from_dict({**unused, "seed": seed, "sweep": sweep})
    curves: dict[str, list[float]] = {}
    scores: list[float] = []

    def curve(trial: TrialState) -> list[float]:
        curves[trial.key] = task.curve({key: trial.draw[f"model.{_name(key)}"] for key in SPACE})
        return curves[trial.key]

    def spend_an_epoch(trial: TrialState) -> float:
        scores.append(curves[trial.key][trial.steps])
        if len(scores) == max(BUDGETS) * EPOCHS:
            raise Spent
        return 0.001

    state = JobState(format=FORMAT, kind="sweep", metric="accuracy", mode="max")
    state.objectives = {"accuracy": "max"}
    state.planned, replay = experiment.sweep.trials, Replay(state, [])
    backend = SimulatedBackend(experiment, state, Workload(curve, spend_an_epoch), slots)
    backend.open_scheduler(replay)
    controller = Controller(experiment, state, replay, backend.sizing)
    with tempfile.TemporaryDirectory() as run, contextlib.suppress(Spent):
        Loop(controller, backend, Journal(Folder.at(run), state), list).run()
    return iter(scores)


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


DEFAULT = "bayes, promotion"
SEARCHERS: dict[str, Callable[[Task, int], Scores]] = {
    "random, no ASHA": partial(ours, search="random", asha=False),
    "random, stopping": partial(ours, search="random", asha=STOPPING),
    "random, promotion": partial(ours, search="random", asha=PROMOTION),
    "tpe, stopping": partial(ours, search="tpe", asha=STOPPING),
    "bayes, stopping": partial(ours, search="bayes", asha=STOPPING),
    DEFAULT: partial(ours, search="bayes", asha=PROMOTION),
    "bayes, stopping, 8 at a time": partial(ours, search="bayes", asha=STOPPING, slots=8),
    "bayes, promotion, 8 at a time": partial(ours, search="bayes", asha=PROMOTION, slots=8),
    "Optuna, Hyperband": partial(
        optunas, pruner=partial(optuna.pruners.HyperbandPruner, 1, EPOCHS, 3)
    ),
    "Optuna, median": partial(optunas, pruner=optuna.pruners.MedianPruner),
}


def suggestion_ms(task: Task, trials: int = 1000) -> dict[str, float]:
    draws = [RandomSearch(DIMENSIONS, 0).suggest(number, ()) for number in range(trials)]
    history = [Observation(draw, (-max(task.curve(draw)),)) for draw in draws]
    sampler, times = open_sampler("bayes", DIMENSIONS, 0), []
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
        axes.plot(epochs, runs.mean(0)[epochs - 1], label=name, lw=2.5 if name == DEFAULT else 1.2)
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
