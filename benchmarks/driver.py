"""How many results a second the driver, the journal and the MLflow writer can take.

    python benchmarks/driver.py [--slots 64] [--trials 600]

The job is the product's own, with its mailbox, but each slot is a coroutine that trains nothing
and reports at once. A result is a validation with the five logged steps before it, as in an
epoch of the small MLP. Prints one line of JSON last.
"""

import argparse
import json
import pickle
import random
import tempfile
import time
from typing import Any
from unittest import mock

import ray

import orchestrator
from orchestrator.cluster import pool
from orchestrator.cluster.internals import loopback_only
from orchestrator.cluster.messages import Letter, WorkerSetup
from orchestrator.runs.journal import read_events
from orchestrator.storage import Folder
from orchestrator.training.contract import Outcome

EPOCHS, EPOCH = 9, 50
TRAINING = ("loss", "accuracy", "lr", "grad_norm", "memory_mb", "rows_per_s")


@ray.remote(num_cpus=0, max_concurrency=10_000)
class Slots:
    async def serve(self, mailbox: Any, slot: int) -> None:
        async def send(letter: Letter) -> Any:
            return pickle.loads(await mailbox.send.remote(slot, 0, pickle.dumps(letter)))

        await send(Letter(end="ready"))
        while True:
            await mailbox.next_order.remote(slot, 0)
            quality, events = random.random(), [event("started", 0, total_steps=EPOCHS * EPOCH)]
            for step in range(EPOCH, (EPOCHS + 1) * EPOCH, EPOCH):
                training = {f"train/{name}": random.random() for name in TRAINING}
                events += [event("logged", step - n, metrics=training) for n in (40, 30, 20, 10, 0)]
                scores = {"val/loss": quality / step, "val/accuracy": 0.9, "val/rows": 360}
                events.append(event("validated", step, metrics=scores, best=True))
                answer, events = await send(Letter(events)), []
                if not answer.proceed:
                    break
            outcome = Outcome("completed" if answer.proceed else "stopped", step, step, scores)
            await send(Letter(end="done", result=outcome))


def event(name: str, step: int, **fields: Any) -> dict[str, Any]:
    return {"event": name, "step": step, **fields}


def measure(slots: int, trials: int, tracking: bool) -> dict[str, float]:
    host = Slots.remote()

    def simulated(setup: WorkerSetup, *shape: Any) -> Any:
        serving = host.serve.remote(setup.mailbox, setup.slot)
        return mock.Mock(ended=serving, cancel=lambda: ray.cancel(serving))

    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(pool, "SlotTrainer", simulated),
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
    found = {"results_per_s": len(results) / (results[-1] - results[0])}
    if tracking:
        opened = next(entry["time"] for entry in events if entry["event"] == "mlflow")
        found["mlflow_results_per_s"] = len(results) / (ended - opened)
        found["mlflow_trials_per_s"] = trials / (ended - opened)
    return found


def tested(driver: Any, winner: Any) -> None:
    driver._journal.record("tested", trial=winner.key, metrics={})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--slots", type=int, default=64)
    parser.add_argument("--trials", type=int, default=600)
    options = parser.parse_args()
    with loopback_only():
        ray.init("local", num_cpus=options.slots, include_dashboard=False, logging_level="ERROR",
                 _system_config={"enable_worker_prestart": False})  # fmt: skip
        found = {
            name: measure(options.slots, options.trials, tracking)
            for name, tracking in (("journal_only", False), ("with_mlflow", True))
        }
        ray.shutdown()
    print(json.dumps({"slots": options.slots, **found}))


if __name__ == "__main__":
    main()
