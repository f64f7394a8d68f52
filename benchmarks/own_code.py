"""Sweeping a script beside starting it again and again, and `--in-process` beside a plain script.

    python benchmarks/own_code.py [--rounds 3]

Whole commands, taken in turn, each in a new folder. Prints one line of JSON last.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

EXAMPLE = Path(__file__).resolve().parents[1] / "examples/script"
PLAIN = Path(__file__).resolve().with_name("baselines") / "plain_digits.py"
OURS = ["-m", "orchestrator"]


def seconds(*commands: list[Any], threads: dict[str, str] | None = None) -> float:
    """For all of them, two at a time."""
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(2) as pool:

        def run(words: list[Any]) -> None:
            environment = os.environ | (threads or {})
            command = [sys.executable, *map(str, words)]
            subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True)

        began = time.perf_counter()
        list(pool.map(run, commands))
        return time.perf_counter() - began


def compare(rounds: int, ours: Callable[[], float], plain: Callable[[], float]) -> dict[str, float]:
    pairs = [(ours(), plain()) for _ in range(rounds)]
    own, other = map(statistics.median, zip(*pairs, strict=True))
    return {"seconds": own, "plain_seconds": other, "ratio": own / other}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    # Without ASHA, so that both do the same work.
    sweep = [*OURS, "sweep", EXAMPLE / "experiment.yaml", "sweep.trials=24", "sweep.asha=false"]
    starts = [[EXAMPLE / "train.py", "--save-to", f"{number}.pt"] for number in range(24)]
    train = [*OURS, "train", "mlp", "train.epochs=10", "train.batch_size=32", "--in-process"]
    found = {
        "in_process": compare(rounds, lambda: seconds(train), lambda: seconds([PLAIN])),
        "script_sweep": compare(
            rounds,
            lambda: seconds([*sweep, "--address=local"]),
            lambda: seconds(*starts, threads={"OMP_NUM_THREADS": "1"}),
        ),
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main()
