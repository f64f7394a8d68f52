"""The queue's targets: how long a decision takes, how fair it is, and how soon it lets a job in.

    python benchmarks/sharing.py decisions [--jobs 200] [--slots 1000]
    python benchmarks/sharing.py jobs [--seconds 45] [--cpus 2]

`decisions` times the policy alone, on made-up claims. For `jobs` all is real: a second sweep joins
one that fills a Ray, the two run side by side, the second is killed, and an urgent `train` comes.
Prints one line of JSON.
"""

import argparse
import contextlib
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from orchestrator.cluster.private import private_ray
from orchestrator.cluster.resources import Node, Place, Shape
from orchestrator.control.queueing.claims import Claim, Demand, HeldSlot
from orchestrator.control.queueing.policy import decide
from orchestrator.runs.journal import holds_run, read_events
from orchestrator.storage import Folder

PER_NODE = 8
ONE_CPU = Shape(1, 1, 0)
MIXED = [ONE_CPU, ONE_CPU, Shape(1, 1, 0.5), Shape(1, 1, 1), Shape(1, 4, 1), Shape(16, 1, 1)]
REPEATS = 7
DIGITS = "model: mlp\ndata: {train: 'builtin:digits'}\ntracking: false\n"
ENDLESS = ["train.epochs=1000000", "sweep.asha=false", "sweep.trials=64"]


def waiting_claims(jobs: int, owners: int, shapes: list[Shape]) -> dict[str, Claim]:
    chance = random.Random(0)
    claims = {}
    for job in range(jobs):
        demand = Demand(chance.choice(shapes), 50, unchanged_for=chance.uniform(0, 100))
        claims[str(job)] = Claim(str(job % owners), 0, demand, {})
    return claims


def filled(claims: dict[str, Claim], nodes: dict[str, Node], holders: int) -> dict[str, Claim]:
    """The first jobs hold all CPUs between them, as if the others had only just come."""
    places = [Place(node) for node in nodes for _ in range(PER_NODE)]
    changed = dict(claims)
    for index, job in enumerate(list(claims)[:holders]):
        own = {number: [place] for number, place in enumerate(places[index::holders])}
        held = [HeldSlot(number, ONE_CPU, seconds=100) for number in own]
        demand = replace(claims[job].demand, shape=ONE_CPU, held=held)
        changed[job] = replace(claims[job], demand=demand, places=own)
    return changed


def milliseconds(claims: dict[str, Claim], nodes: dict[str, Node]) -> float:
    times = []
    for _ in range(REPEATS):
        began = time.process_time()
        decide(claims, nodes)
        times.append(time.process_time() - began)
    return 1000 * statistics.median(times)


def decisions(jobs: int, slots: int) -> dict[str, Any]:
    """For each scene, the slowest with one owner, ten, and one for each job."""
    node = {"CPU": PER_NODE, "GPU": PER_NODE}
    nodes: dict[str, Node] = {f"node{number}": node for number in range(slots // PER_NODE)}
    urgent = {"urgent": Claim("urgent", 1, Demand(ONE_CPU, slots), {})}
    slowest: dict[str, float] = {}
    for owners in (1, 10, jobs):
        alike, mixed = waiting_claims(jobs, owners, [ONE_CPU]), waiting_claims(jobs, owners, MIXED)
        scenes = {
            "empty": alike,
            "full": filled(alike, nodes, jobs),
            "urgent": filled(alike, nodes, jobs) | urgent,
            "mixed_empty": mixed,
            "mixed_full": filled(mixed, nodes, jobs // 4),
        }
        for name, claims in scenes.items():
            slowest[name] = max(slowest.get(name, 0), round(milliseconds(claims, nodes), 1))
    return {"jobs": jobs, "slots": slots, "ms": slowest, "slowest_ms": max(slowest.values())}


def events_of(run: Path, kind: str) -> list[dict[str, Any]]:
    folder = Folder.at(run)
    events = read_events(folder) if holds_run(folder) else []
    return [event for event in events if event["event"] == kind]


def slot_seconds(run: Path, began: float, ended: float) -> float:
    changes = events_of(run, "slots")
    ends = [change["time"] for change in changes[1:]] + [ended]
    total = 0.0
    for change, end in zip(changes, ends, strict=True):
        total += change["count"] * max(0.0, min(end, ended) - max(change["time"], began))
    return total


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 180
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("A job has not started.")
        time.sleep(0.5)


def real_jobs(seconds: float, cpus: int) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        head = stack.enter_context(private_ray(num_cpus=cpus, num_gpus=0))
        (folder / "digits.yaml").write_text(DIGITS)

        processes: dict[str, subprocess.Popen[bytes]] = {}

        def start(name: str, kind: str, *arguments: str) -> Path:
            command = [sys.executable, "-m", "orchestrator", kind, "digits.yaml", *arguments]
            command += ["scaling.cpus_per_worker=1", "--out", name, "--address", head.address]
            process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL)
            processes[name] = stack.enter_context(process)
            stack.callback(process.terminate)
            return folder / name

        first = start("first", "sweep", *ENDLESS)
        wait_until(lambda: len(events_of(first, "started")) >= cpus)
        second = start("second", "sweep", *ENDLESS)
        wait_until(lambda: events_of(second, "trial"))
        began = events_of(second, "trial")[0]["time"]
        time.sleep(seconds)
        held = [slot_seconds(run, began, time.time()) for run in (first, second)]

        starts_before, killed_at = len(events_of(first, "started")), time.time()
        processes["second"].kill()
        wait_until(lambda: events_of(first, "slots")[-1]["count"] == cpus)
        freed_at = events_of(first, "slots")[-1]["time"]
        wait_until(lambda: len(events_of(first, "started")) > starts_before)

        typed_at = time.time()
        urgent = start("urgent", "train", "--priority", "1")
        wait_until(lambda: events_of(urgent, "leased"))
        opened, slot, leased = (
            events_of(urgent, kind)[0]["time"] for kind in ("opened", "slots", "leased")
        )
    return {
        "shares": [round(each / sum(held), 3) for each in held],
        "killed_freed_s": round(freed_at - killed_at, 1),
        "urgent_slot_s": round(slot - opened, 1),
        "urgent_training_s": round(leased - opened, 1),
        "urgent_checks_s": round(opened - typed_at, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["decisions", "jobs"])
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--slots", type=int, default=1000)
    parser.add_argument("--seconds", type=float, default=45)
    parser.add_argument("--cpus", type=int, default=2)
    options = parser.parse_args()
    if options.what == "decisions":
        print(json.dumps(decisions(options.jobs, options.slots)))
    else:
        print(json.dumps(real_jobs(options.seconds, options.cpus)))


if __name__ == "__main__":
    main()
