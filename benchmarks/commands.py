"""Time each command and public function that needs no Ray, on a small and a large input.

    python benchmarks/commands.py [--rounds 1] [--rows 1000000] [--trials 240] [--runs 200]

The small input is a CSV of 1,000 rows and 20 columns, a sweep of 4 trials, and a folder of 2 such
sweeps. The options size the large one. Beside a command stands baselines/plain_table.py, where
pandas and torch can do its job. A command's time includes starting Python; a function's does not.
Jobs on Ray and the dashboard have benchmarks of their own.

Prints a Markdown table of the medians in seconds, and then one line of JSON.
"""

import argparse
import contextlib
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from baselines import plain_table

import orchestrator

SMALL_ROWS = 1000
REFUSALS = {
    "a misspelt key": "train.epoch=3",
    "a missing file": "data.train=absent.csv",
    "a missing column": "data.target=labels",
    "a misspelt argument of the model": "model.hiden_size=3",
}


@dataclass(frozen=True)
class Size:
    name: str
    rows: int
    trials: int
    runs: int


@dataclass(frozen=True)
class Case:
    name: str
    ours: Callable[[], Any]
    plain: Callable[[], Any] | None = None


def write_table(file: str, rows: int) -> None:
    """Write 17 columns of numbers, 2 of categories, and a label that depends on both."""
    random = np.random.default_rng(0)
    numbers = random.normal(size=(17, rows)).round(4)
    columns: dict[str, Any] = {f"x{index}": values for index, values in enumerate(numbers)}
    columns["region"] = random.choice(["north", "south", "east", "west"], rows)
    columns["plan"] = random.choice(["free", "pro", "team"], rows)
    score = numbers[0] * numbers[1] + (columns["plan"] == "pro") + random.normal(size=rows)
    columns[plain_table.TARGET] = np.where(score > 0, "stayed", "left")
    pyarrow.csv.write_csv(pa.table(columns), file)


def write_inputs(size: Size) -> None:
    write_table("rows.csv", size.rows)
    write_table("few.csv", SMALL_ROWS)
    training = {
        "model": {
            "name": "mlp",
            "hidden_size": plain_table.WIDTH,
            "num_layers": plain_table.LAYERS,
        },
        "data": {"train": "rows.csv", "target": plain_table.TARGET},
        "train": {"epochs": 1, "batch_size": plain_table.BATCH},
    }
    space = {"optimizer.lr": {"loguniform": [1e-4, 1e-1]}}
    sweep = {
        **training,
        "data": {"train": "few.csv", "target": plain_table.TARGET},
        "sweep": {"trials": size.trials, "search": "random", "space": space},
    }
    Path("train.yaml").write_text(json.dumps(training))
    Path("sweep.yaml").write_text(json.dumps(sweep))


def python(*words: str, status: int = 0) -> Callable[[], None]:
    def run() -> None:
        done = subprocess.run([sys.executable, *words], capture_output=True, text=True)
        if done.returncode != status:
            sys.exit(f"{' '.join(words)} ended with {done.returncode}:\n{done.stderr}")

    return run


def command(line: str, status: int = 0) -> Callable[[], None]:
    return python("-m", "orchestrator", *line.split(), status=status)


def script(job: str) -> Callable[[], None]:
    return python(plain_table.__file__, job, "rows.csv", "plain.pt")


def commands_on_data() -> Iterator[Case]:
    yield Case("`init`", command("init rows.csv --target label"), script("init"))
    yield Case("`check`", command("check train.yaml"), script("check"))
    train = command("train train.yaml --in-process --out run")
    yield Case("`train --in-process`, one epoch", train, script("train"))
    yield Case("`evaluate`", command("evaluate run rows.csv"), script("evaluate"))
    yield Case("`predict`", command("predict run rows.csv -o out.csv"), script("predict"))


def commands_on_runs(size: Size) -> Iterator[Case]:
    yield Case("`sweep --in-process`", command("sweep sweep.yaml --in-process --out sweep"))
    one_more = f"resume sweep --in-process sweep.trials={size.trials + 1}"
    yield Case("`resume`, for one more trial", command(one_more))
    without_models = shutil.ignore_patterns("trials")
    for number in range(size.runs):
        shutil.copytree("sweep", f"many/run-{number}", ignore=without_models)
    for name in ("status", "logs", "table", "report"):
        yield Case(f"`{name}`", command(f"{name} sweep"))
    yield Case("`compare`", command("compare sweep many/run-0 -o comparison.html"))
    yield Case("`runs`", command("runs many"))


def functions() -> Iterator[Case]:
    import torch

    frame = pd.read_csv("rows.csv")
    saved = torch.load("plain.pt", weights_only=False)
    model = orchestrator.load("run")  # The first call pays for the imports.
    result = orchestrator.status("sweep")
    yield Case("`Experiment.from_file()`", lambda: orchestrator.Experiment.from_file("train.yaml"))
    yield Case(
        "`load()`",
        lambda: orchestrator.load("run"),
        lambda: torch.load("plain.pt", weights_only=False),
    )
    yield Case(
        "`predict(frame)`", lambda: model.predict(frame), lambda: plain_table.predict(frame, saved)
    )
    yield Case(
        "`evaluate(frame)`",
        lambda: model.evaluate(frame),
        lambda: plain_table.evaluate(frame, saved),
    )
    yield Case("`status()`", lambda: orchestrator.status("sweep"))
    yield Case("`Result.to_pandas()`", result.to_pandas)
    yield Case("`Result.history()`", result.history)


def cases_of_one_size() -> Iterator[Case]:
    """Yield the cases whose time does not depend on the input, or that a command times too."""
    yield Case("`--help`", command("--help"))
    yield Case("`list`", command("list"))
    yield Case("`export --format mlflow`", command("export run --format mlflow -o model"))
    to_onnx = command("export run --format onnx -o model.onnx")
    yield Case("`export --format onnx`", to_onnx, script("export"))
    for mistake, override in REFUSALS.items():
        yield Case(f"Refusing {mistake}", command(f"sweep sweep.yaml {override}", status=2))

    training = orchestrator.Experiment.from_file("train.yaml")
    sweep = orchestrator.Experiment.from_file("sweep.yaml")
    options: dict[str, Any] = {"in_process": True, "quiet": True}
    orchestrator.train(training, "first", **options)  # The first call pays for the imports.
    yield Case(
        "`train()`",
        lambda: orchestrator.train(training, "second", **options),
        lambda: plain_table.train(pd.read_csv("rows.csv")),
    )
    yield Case("`sweep()`", lambda: orchestrator.sweep(sweep, "third", **options))
    yield Case("`export()` for MLflow", lambda: orchestrator.export("run", "mlflow", "again"))


def cases(size: Size) -> Iterator[Case]:
    """Yield the cases in an order in which each finds what those before it have written."""
    yield from commands_on_data()
    yield from commands_on_runs(size)
    yield from functions()
    if size.name == "small":
        yield from cases_of_one_size()


def seconds(work: Callable[[], Any]) -> float:
    began = time.perf_counter()
    with contextlib.redirect_stdout(sys.stderr):
        work()
    return time.perf_counter() - began


def measure(sizes: list[Size], rounds: int) -> dict[str, dict[str, float]]:
    """Return each case's median seconds, under keys such as `large_ours`."""
    times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for size in sizes * rounds:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            write_inputs(size)
            for case in cases(size):
                print(f"{size.name}: {case.name}", file=sys.stderr)
                times[case.name][f"{size.name}_ours"].append(seconds(case.ours))
                if case.plain:
                    times[case.name][f"{size.name}_plain"].append(seconds(case.plain))
    return {
        name: {column: round(statistics.median(values), 4) for column, values in columns.items()}
        for name, columns in times.items()
    }


def print_table(medians: dict[str, dict[str, float]]) -> None:
    print("| Seconds | Small | Plain script | Ratio | Large | Plain script | Ratio |")
    print("|---|---|---|---|---|---|---|")
    for name, columns in medians.items():
        cells = [name]
        for size in ("small", "large"):
            ours, plain = columns.get(f"{size}_ours"), columns.get(f"{size}_plain")
            cells += ["" if value is None else f"{value:.3g}" for value in (ours, plain)]
            cells.append(f"{ours / plain:.1f}x" if ours and plain else "")
        print(f"| {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--trials", type=int, default=240)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--only", choices=["small", "large"])
    options = parser.parse_args()
    sizes = [
        Size("small", SMALL_ROWS, trials=4, runs=2),
        Size("large", options.rows, options.trials, options.runs),
    ]
    medians = measure([size for size in sizes if options.only in (None, size.name)], options.rounds)
    print_table(medians)
    print(json.dumps(medians))


if __name__ == "__main__":
    main()
