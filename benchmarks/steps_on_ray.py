"""`steps.py` again, but with the trainer in a whole job: on Ray, with MLflow and the defaults.

The hand-written loop runs before and after it, on one thread or all, whichever is
faster. Prints one line of JSON last.
"""

import json
import math
import os
import statistics
import tempfile
from pathlib import Path

import torch
from steps import WARM_UP, by_hand, endless, hand_steps

import orchestrator
from orchestrator.cluster.connect import connect
from orchestrator.data.prepare.cache import prepare
from orchestrator.runs.journal import read_events
from orchestrator.storage import Folder

COMPILED, EAGER = ("mlp", "fastgrnn", "ssm"), ("trm", "dragon")
SECONDS = 8


def measure(name: str, folder: Path) -> dict[str, float]:
    experiment = endless(name, "cpu", "fp32", "false" if name in EAGER else "true")
    data = prepare(experiment, Folder.at(folder / "cache"), engine="local").open()
    steps = hand_steps(experiment, data, SECONDS)
    total, run = steps + WARM_UP, Folder.at(folder / name)
    settings = {"train.max_steps": total, "train.eval_every": total}
    settings["tracking.uri"] = f"sqlite:///{folder}/mlflow.db"

    def hand_written() -> list[float]:
        """Seconds for an update, with one thread and with all."""
        times = []
        for threads in (1, os.cpu_count() or 1):
            torch.set_num_threads(threads)
            times.append(by_hand(experiment, data, steps // 5) / (steps // 5))
        return times

    before = hand_written()
    orchestrator.train(experiment._with(settings), run.location, quiet=True)
    after = hand_written()

    logs = [event for event in read_events(run) if event["event"] == "logged"]
    # A graph is compiled for the full batch, and one for the short batch that ends the first epoch.
    epoch = math.ceil(len(data.train) / experiment.train.batch_size)
    logs = logs[1:] if name in EAGER else [log for log in logs if log["step"] > epoch + WARM_UP]
    rate = statistics.harmonic_mean([log["metrics"]["train/rows_per_s"] for log in logs])
    rows = len(data.train) / epoch
    rates = [rows / statistics.fmean(pair) for pair in zip(before, after, strict=True)]
    return {"rows_per_s": rate, "beside_fused": rate / max(rates)}


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, connect("local", lambda text: None):
        found = {name: measure(name, Path(scratch)) for name in (*COMPILED, *EAGER)}
    print(json.dumps(found))


if __name__ == "__main__":
    main()
