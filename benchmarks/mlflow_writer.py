"""How fast the MLflow writer takes a finished sweep into SQLite, and how much of that is MLflow.

A result is a validation with the five logged steps before it, and a trial has two, as under ASHA.
It needs no Ray. Prints one line of JSON last.
"""

import json
import logging
import random
import tempfile
import time
from typing import Any, ClassVar
from unittest import mock

from mlflow import MlflowClient

from orchestrator import Experiment
from orchestrator.runs.journal import FORMAT, Journal
from orchestrator.runs.state import JobState
from orchestrator.storage import Folder
from orchestrator.tracking.writer import Writer

TRIALS, RESULTS = 200, 2
TRAINING = ("loss", "accuracy", "lr", "grad_norm", "memory_mb", "rows_per_s")
CALLS = ("create_run", "log_batch", "set_terminated")


def finished_sweep(run: Folder, uri: str) -> Journal:
    journal = Journal(run, JobState(kind="sweep"))
    job = {"id": "job", "kind": "sweep", "metric": "val/loss", "mode": "min", "provenance": {}}
    empty: dict[str, Any] = {"written_choices": {}, "python_arguments": {}, "code_digests": {}}
    journal.record("job", format=FORMAT, objectives=[["val/loss", "min"]], **empty, **job)
    settings = Experiment.from_file("mlp")._json()
    opening = {"name": "mlp", "folder": str(run), "planned": TRIALS, "tracking_uri": uri}
    journal.record("opened", settings=settings, values={}, check_digits={}, **opening)
    for key in map(str, range(TRIALS)):
        params = {"optimizer.lr": random.random()}
        journal.record("trial", trial=key, number=int(key), repeat=0, draw=params, params=params)
        journal.record("started", trial=key, step=0, total_steps=450)
        for step in range(10, 50 * RESULTS + 1, 10):
            metrics = {f"train/{name}": random.random() for name in TRAINING}
            journal.record("logged", trial=key, step=step, metrics=metrics)
            scores = {"val/loss": random.random(), "val/accuracy": 0.9, "val/rows": 360}
            if step % 50 == 0:
                journal.record(
                    "validated", trial=key, step=step, metrics=scores, best=True, proceed=True
                )
        ending = {"steps": step, "best_step": step, "metrics": scores, "reason": None}
        journal.record("ended", trial=key, status="stopped", **ending)
    return journal


class TimedClient(MlflowClient):
    spent: ClassVar[dict[str, float]] = dict.fromkeys(CALLS, 0.0)

    def __getattribute__(self, name: str) -> Any:
        found = super().__getattribute__(name)
        if name not in CALLS:
            return found

        def timed(*arguments: Any, **keywords: Any) -> Any:
            began = time.perf_counter()
            result = found(*arguments, **keywords)
            TimedClient.spent[name] += time.perf_counter() - began
            return result

        return timed


def main() -> None:
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as scratch:
        uri, run = f"sqlite:///{scratch}/mlflow.db", Folder.at(scratch) / "run"
        MlflowClient(uri).search_experiments()
        finished_sweep(run, uri).close()
        with mock.patch("orchestrator.tracking.store.MlflowClient", TimedClient):
            began, cpu = time.perf_counter(), time.process_time()
            assert Writer(uri, run).send(last=True).problem is None
            seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    shares = {f"share_in_{name}": TimedClient.spent[name] / seconds for name in CALLS}
    speeds = {"results_per_s": TRIALS * RESULTS / seconds, "cpu_ms_per_trial": 1000 * cpu / TRIALS}
    print(json.dumps(speeds | shares))


if __name__ == "__main__":
    main()
