"""What many slots cost: the results a second that a driver takes, and the memory of each slot.

    python benchmarks/slots.py results [--slots 64] [--trials 3000]
    python benchmarks/slots.py memory [--slots 32]

For `results` the job is the product's own, with its Tuner, relays and journal, but each slot is a
thread that trains nothing and reports at once. A result is a validation with the five logged steps
before it, as in an epoch of the small MLP. For `memory` all is real. Prints one line of JSON last.
"""

import argparse
import contextlib
import json
import random
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import ray

import orchestrator
from orchestrator.cluster import pool
from orchestrator.cluster.channel import Placed, RayChannel, WorkerSetup
from orchestrator.cluster.connect import joined
from orchestrator.cluster.private import fork_server, private_ray
from orchestrator.runs.journal import read_events
from orchestrator.storage import Folder
from orchestrator.training.contract import Outcome
from orchestrator.worker.protocol import WorkerMessage
from orchestrator.worker.reporter import Reporter

EPOCHS, EPOCH = 9, 50
TRAINING = ("loss", "accuracy", "lr", "grad_norm", "memory_mb", "rows_per_s")
FEW_SLOTS = 2
EVERY_RESULT = {"time_budget": "24h"}
"""With a budget, every result goes through the Tuner, and not only those at a rung."""
CHEAP_SEARCH = {"search": "random", "asha": {"grace": 1}}
"""The time is to go to results, and not to a searcher's suggestions."""

# Each trial trains for an epoch, and then waits until the memory has been read.
WAITING = """
import pathlib, time
import orchestrator

class Wait(orchestrator.Callback):
    def on_update(self, run, loss):
        if run.step == 50:
            folder = pathlib.Path({folder!r})
            (folder / f"waiting-{{time.time_ns()}}").touch()
            while not (folder / "measured").exists():
                time.sleep(0.5)
"""


@contextlib.contextmanager
def cluster(cpus: int) -> Iterator[None]:
    """A private Ray that claims to have so many."""
    with (
        fork_server() as server,
        private_ray(num_cpus=cpus) as head,
        joined(head.address, server.token),
    ):
        yield


@ray.remote(num_cpus=0, max_concurrency=1000)
class SimulatedSlots:
    def serve(self, setup: WorkerSetup) -> None:
        channel = RayChannel(setup.mailbox, setup.slot, 0)
        channel.send(Placed(ray.get_runtime_context().current_actor))
        channel.send(WorkerMessage(state="ready"))
        while delivery := channel.next_request():
            reporter = Reporter(channel)
            reporter.begin(delivery.request())
            reporter.end(state="done", result=pretend_to_train(reporter))


def pretend_to_train(reporter: Reporter) -> Outcome:
    quality = random.random()
    reporter.started(0, EPOCHS * EPOCH)
    for step in range(EPOCH, (EPOCHS + 1) * EPOCH, EPOCH):
        for earlier in (40, 30, 20, 10, 0):
            reporter.logged(step - earlier, {f"train/{name}": random.random() for name in TRAINING})
        scores = {"val/loss": quality / step, "val/accuracy": 0.9, "val/rows": 360}
        if reporter.validated(step, scores, best=True) == "stop":
            return Outcome("stopped", step, step, scores)
    return Outcome("completed", step, step, scores)


def never_called(quality: float = 0.0) -> None:
    raise AssertionError("The slots are simulated.")


def results_per_second(slots: int, trials: int, tracking: bool) -> float:
    host = SimulatedSlots.remote()

    def start_slot(setup: WorkerSetup, *_: Any) -> Future[str]:
        ended = Future[str]()
        serving = host.serve.remote(setup).future()
        serving.add_done_callback(lambda _: ended.set_result("Its workers returned."))
        return ended

    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.object(pool, "start_slot", start_slot),
    ):
        space = {"params.quality": {"uniform": [0, 1]}}
        sweep = {"trials": trials, "concurrency": slots, "space": space}
        settings = {
            "run": never_called,
            "sweep": sweep | EVERY_RESULT | CHEAP_SEARCH,
            "tracking": {"uri": f"sqlite:///{scratch}/mlflow.db"} if tracking else False,
        }
        with contextlib.chdir(scratch):
            orchestrator.sweep(orchestrator.Experiment.from_dict(settings), "run", quiet=True)
        events = read_events(Folder.at(f"{scratch}/run"))
        times = [entry["time"] for entry in events if entry["event"] == "validated"]
    later = times[len(times) // 2 :]  # by which time every relay has started
    return len(later) / (later[-1] - later[0])


def results(slots: int, trials: int) -> dict[str, float]:
    with cluster(slots):
        return {
            "slots": slots,
            "results_per_s": results_per_second(slots, trials, tracking=False),
            "results_per_s_with_mlflow": results_per_second(slots, trials, tracking=True),
        }


def megabytes_in_use() -> float:
    """The proportional set size of this process and all below it, so a shared page counts once."""
    total, itself = 0, psutil.Process()
    for process in (itself, *itself.children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 2**20


def megabytes_with(slots: int) -> float:
    """While each slot is in the middle of a trial."""
    found: list[float] = []

    def measure(folder: Path) -> None:
        while len(list(folder.glob("waiting-*"))) < slots:
            time.sleep(0.5)
        time.sleep(10)  # for the last relays to start
        found.append(megabytes_in_use())
        (folder / "measured").touch()

    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch), cluster(slots):
        Path("waiting.py").write_text(WAITING.format(folder=scratch))
        settings = [f"sweep.trials={slots}", f"sweep.concurrency={slots}", "sweep.asha=false"]
        settings += ["train.epochs=2", "train.batch_size=32", "train.callbacks=[waiting.py:Wait]"]
        threading.Thread(target=measure, args=[Path(scratch)], daemon=True).start()
        result = orchestrator.sweep(orchestrator.Experiment.from_file("mlp", settings), quiet=True)
    assert [trial.status for trial in result.trials] == ["completed"] * slots
    return found[0]


def memory(slots: int) -> dict[str, float]:
    few, many = megabytes_with(FEW_SLOTS), megabytes_with(slots)
    one_more = (many - few) / (slots - FEW_SLOTS)
    return {f"mb_with_{FEW_SLOTS}": few, f"mb_with_{slots}": many, "mb_for_one_more": one_more}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=("results", "memory"))
    parser.add_argument("--slots", type=int)
    parser.add_argument("--trials", type=int, default=3000)
    options = parser.parse_args()
    if options.name == "results":
        print(json.dumps(results(options.slots or 64, options.trials)))
    else:
        print(json.dumps(memory(options.slots or 32)))


if __name__ == "__main__":
    main()
