"""How many results a second the Tuner, the journal and the MLflow writer can take.

    python benchmarks/driver.py [--slots 16] [--trials 600]

The job is the product's own, with its Tuner and relays, but each slot is a thread that trains
nothing and reports at once. A result is a validation with the five logged steps before it, as in an
epoch of the small MLP. Prints one line of JSON last.
"""

import argparse
import json
import random
import tempfile
import time
from typing import Any
from unittest import mock

import ray

import orchestrator
from orchestrator.cluster import pool
from orchestrator.cluster.channel import Channel
from orchestrator.cluster.connect import join
from orchestrator.cluster.messages import WorkerEvent, WorkerSetup
from orchestrator.cluster.private import private_ray
from orchestrator.runs.journal import read_events
from orchestrator.storage import Folder
from orchestrator.training.contract import Outcome

EPOCHS, EPOCH = 9, 50
TRAINING = ("loss", "accuracy", "lr", "grad_norm", "memory_mb", "rows_per_s")


@ray.remote(num_cpus=0, max_concurrency=1000)
class Slots:
    def serve(self, channel: Channel) -> None:
        channel.send(WorkerEvent(state="placed"))
        channel.send(WorkerEvent(state="ready"))
        while channel.next_request():
            quality, events = random.random(), [event("started", 0, total_steps=EPOCHS * EPOCH)]
            for step in range(EPOCH, (EPOCHS + 1) * EPOCH, EPOCH):
                training = {f"train/{name}": random.random() for name in TRAINING}
                events += [event("logged", step - n, metrics=training) for n in (40, 30, 20, 10, 0)]
                scores = {"val/loss": quality / step, "val/accuracy": 0.9, "val/rows": 360}
                events.append(event("validated", step, metrics=scores, best=True))
                proceeds, events = channel.send(WorkerEvent(events)).verdict == "continue", []
                if not proceeds:
                    break
            outcome = Outcome("completed" if proceeds else "stopped", step, step, scores)
            channel.send(WorkerEvent(state="done", result=outcome))


def event(name: str, step: int, **fields: Any) -> dict[str, Any]:
    return {"event": name, "step": step, **fields}


def measure(slots: int, trials: int, tracking: bool) -> dict[str, float]:
    host = Slots.remote()

    def simulated(setup: WorkerSetup, *shape: Any) -> Any:
        return host.serve.remote(Channel(setup.mailbox, setup.slot, 0)).future()

    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(pool, "start_slot", simulated),
        mock.patch("orchestrator.jobs.driver.Driver.test", tested),
    ):
        where = f"tracking.uri=sqlite:///{scratch}/mlflow.db" if tracking else "tracking=false"
        settings = [f"sweep.trials={trials}", f"sweep.concurrency={slots}", where]
        orchestrator.sweep(
            orchestrator.Experiment.from_file("mlp", settings), f"{scratch}/run", quiet=True
        )
        ended = time.time()
        events = list(read_events(Folder.at(f"{scratch}/run")))
    results = [entry["time"] for entry in events if entry["event"] == "validated"]
    later = results[len(results) // 2 :]  # by which time every relay has started
    found = {"results_per_s": len(later) / (later[-1] - later[0])}
    if tracking:
        opened = next(entry["time"] for entry in events if entry["event"] == "mlflow")
        found["mlflow_results_per_s"] = len(results) / (ended - opened)
        found["mlflow_trials_per_s"] = trials / (ended - opened)
    return found


def tested(driver: Any, winner: Any) -> None:
    driver._journal.record("tested", trial=winner.key, metrics={}, own_metrics=[])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slots", type=int, default=16)
    parser.add_argument("--trials", type=int, default=600)
    options = parser.parse_args()
    with private_ray(num_cpus=options.slots) as address:
        join(address)
        found = {
            name: measure(options.slots, options.trials, tracking)
            for name, tracking in (("journal_only", False), ("with_mlflow", True))
        }
        ray.shutdown()
    print(json.dumps({"slots": options.slots, **found}))


if __name__ == "__main__":
    main()
