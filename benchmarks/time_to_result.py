"""How soon our default sweep reaches the validation loss that Optuna finds in 4 minutes.

    python benchmarks/time_to_result.py DATA --results FOLDER [--plot FILE.png] [--tasks adult ...]

Optuna has TPE, a pruner, two processes and a plain loop. Ours is the command from cold, with a
`time_budget`, and is stopped once it is there. The target is half the time, as the median of 3
seeds. Each run is stored in FOLDER, and is not made again. Nothing is tuned on the three default
tasks: `usps` is for that. Prints one line of JSON last.
"""

import argparse
import dataclasses
import json
import math
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from real_tasks import Run, Settings, adult, etth1, fashion, run_optuna, run_ours, usps

TASKS = {"adult": adult, "fashion": fashion, "etth1": etth1, "usps": usps}
ENOUGH_TRIALS = 10_000


class Pair(NamedTuple):
    ours: Run
    optuna: Run

    @property
    def seconds(self) -> float:
        """Until ours reached Optuna's best."""
        return first_reached(self.ours, self.optuna.best)


def first_reached(run: Run, loss: float) -> float:
    return min((at for at, own in run.validations if own <= loss), default=math.inf)


def stored(file: Path) -> Run | None:
    return Run(**json.loads(file.read_text())) if file.exists() else None


def store(run: Run, file: Path) -> Run:
    file.write_text(json.dumps(dataclasses.asdict(run)))
    print(f"{file.stem}: {run.best:.5f} in {run.seconds:.0f} s", file=sys.stderr, flush=True)
    return run


def optunas_run(task: str, settings: Settings, seed: int, options: argparse.Namespace) -> Run:
    file = options.results / f"{task}-optuna-{options.pruner}-{options.seconds}s-seed{seed}.json"
    if run := stored(file):
        return run
    settings = settings | {"seed": seed}
    return store(run_optuna(settings, "tpe", options.pruner, math.inf, options.seconds), file)


def our_run(
    task: str, settings: Settings, seed: int, target: float, options: argparse.Namespace
) -> Run:
    """A stored run will not do if it was stopped at an easier target than this one."""
    budget = options.our_seconds or options.seconds
    file = options.results / f"{task}-ours-{budget}s-seed{seed}.json"
    run = stored(file)
    if run and (run.best <= target or not run.was_stopped):
        return run
    sweep = settings["sweep"] | {"trials": ENOUGH_TRIALS, "time_budget": budget}
    return store(run_ours(settings | {"seed": seed, "sweep": sweep}, target), file)


def compare(task: str, options: argparse.Namespace) -> list[Pair]:
    """Each of our seeds meets Optuna's of the same number, or else those that there are in turn."""
    with tempfile.TemporaryDirectory() as scratch:
        settings = TASKS[task](options.data.resolve(), Path(scratch))
        settings["data"]["seed"] = 0  # One split for all seeds.
        pairs = []
        for seed in range(options.seeds):
            optuna = optunas_run(task, settings, seed % options.peer_seeds, options)
            pairs.append(Pair(our_run(task, settings, seed, optuna.best, options), optuna))
    return pairs


def figures(pairs: list[Pair]) -> dict[str, Any]:
    """A time is null where ours did not get there."""

    def rounded(seconds: float) -> float | None:
        return round(seconds, 1) if math.isfinite(seconds) else None

    seeds = [
        {
            "seconds": rounded(pair.seconds),
            "best_loss": pair.ours.best,
            "optuna_best_loss": pair.optuna.best,
            "optuna_found_it_at": rounded(first_reached(pair.optuna, pair.optuna.best)),
            "optuna_epochs": len(pair.optuna.validations),
        }
        for pair in pairs
    ]
    return {"seconds": rounded(statistics.median(pair.seconds for pair in pairs)), "seeds": seeds}


def plot(tasks: dict[str, list[Pair]], seconds: float, file: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(4 * len(tasks), 3.6), layout="constrained")
    (panels,) = figure.subplots(1, len(tasks), squeeze=False)
    for axes, (task, pairs) in zip(panels, tasks.items(), strict=True):
        early = []
        for seed, pair in enumerate(pairs):
            for name, run, colour in (("Optuna", pair.optuna, "C1"), ("ours", pair.ours, "C0")):
                times, losses = np.array(sorted(run.validations)).T
                best = np.minimum.accumulate(losses)
                axes.step(times, best, colour, where="post", label=None if seed else name)
                early.append(best[len(best) // 10])
            if math.isfinite(pair.seconds):
                axes.plot(pair.seconds, pair.optuna.best, "oC0")
        lowest = min(run.best for pair in pairs for run in pair)
        span = max(statistics.median(early) - lowest, 0.01 * lowest)
        axes.set(title=task, xlabel="seconds", xlim=(0, seconds))
        axes.set_ylim(lowest - 0.1 * span, lowest + 2 * span)
        axes.axvline(seconds / 2, color="grey", linestyle=":")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("best validation loss")
    panels[0].legend(frameon=False)
    figure.savefig(file, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--results", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=["adult", "fashion", "etth1"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--peer-seeds", type=int, default=3)
    parser.add_argument("--seconds", type=int, default=240, help="that Optuna gets")
    parser.add_argument("--our-seconds", type=int, help="our time budget; by default the same")
    parser.add_argument(
        "--pruner",
        choices=("median", "hyperband"),
        default="median",
        help="median is the better one at this budget in search.py",
    )
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    tasks = {task: compare(task, options) for task in options.tasks}
    if options.plot:
        plot(tasks, options.seconds, options.plot)
    print(json.dumps({task: figures(pairs) for task, pairs in tasks.items()}))


if __name__ == "__main__":
    main()
