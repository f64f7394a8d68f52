"""Time the dashboard in headless Chromium: opening its pages, and showing a new score.

Prints one line of JSON. The targets are 1 s to open a folder of 200 runs, 1 s to open a sweep of
2,000 trials, and 2 s until a new score is on the page. Each page is opened on a new server, as soon
as that has printed its address.
"""

import argparse
import contextlib
import json
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from playwright.sync_api import Page, sync_playwright

from orchestrator import Experiment
from orchestrator.runs import layout, lock
from orchestrator.runs.journal import FORMAT, Journal
from orchestrator.runs.result import result_of
from orchestrator.runs.state import JobState
from orchestrator.storage import Folder

TARGETS = {"open_folder_s": 1, "open_sweep_s": 1, "new_score_s": 2}
VALIDATIONS = 9
SLOTS = 8
SPACE = {"optimizer.lr": {"loguniform": [1e-4, 1]}, "model.dropout": {"uniform": [0, 0.5]}}
PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"


def begin_sweep(run: Folder, trials: int) -> Journal:
    sweep = {"trials": trials, "space": SPACE}
    experiment = Experiment.from_dict(
        {"model": "mlp", "data": {"train": "builtin:digits"}, "sweep": sweep}
    )
    journal = Journal(run, JobState())
    ranking = {"metric": "val/loss", "mode": "min", "objectives": [["val/loss", "min"]]}
    empty = {"written_choices": {}, "provenance": {}, "python_arguments": {}, "code_digests": {}}
    journal.record("job", format=FORMAT, id=uuid.uuid4().hex, kind="sweep", **ranking, **empty)
    opening = {"name": run.name, "values": {}, "check_digits": {}, "folder": str(run)}
    journal.record(
        "opened", settings=experiment._json(), planned=trials, tracking_uri=None, **opening
    )
    return journal


def begin_trial(journal: Journal, number: int) -> None:
    draw = {"optimizer.lr": 10 ** random.uniform(-4, 0), "model.dropout": random.uniform(0, 0.5)}
    journal.record("trial", number=number, repeat=0, draw=draw, params=draw)
    journal.record("leased", trial=str(number), slot=number % SLOTS)
    journal.record("started", trial=str(number), step=0, total_steps=VALIDATIONS)


def validate(journal: Journal, number: int, step: int, loss: float) -> dict[str, float]:
    metrics = {"val/loss": loss, "val/accuracy": 1 / (1 + loss), "val/rows": 360.0}
    training = {"train/loss": loss * 0.9, "train/lr": 0.01}
    journal.record("logged", trial=str(number), step=step, metrics=training)
    journal.record(
        "validated", trial=str(number), step=step, metrics=metrics, proceed=True, best=True
    )
    return metrics


def run_trials(journal: Journal, count: int) -> None:
    """None is stopped early, which makes the longest journal."""
    for number in range(count):
        begin_trial(journal, number)
        floor = random.uniform(1, 2)
        for step in range(1, VALIDATIONS + 1):
            metrics = validate(journal, number, step, floor + 1 / step)
        outcome = {"steps": VALIDATIONS, "best_step": VALIDATIONS, "metrics": metrics}
        journal.record("ended", trial=str(number), status="completed", reason=None, **outcome)
    journal.sync()


def write_finished_sweep(run: Folder, trials: int) -> None:
    journal = begin_sweep(run, trials)
    run_trials(journal, trials)
    journal.record("closed", status="finished", error=None)
    journal.close()
    run.write_json(layout.RESULT, result_of(journal.state, run).to_dict())


@contextlib.contextmanager
def dashboard(root: Path) -> Iterator[str]:
    command = [sys.executable, "-m", "orchestrator", "dashboard", str(root), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().strip()
        finally:
            server.terminate()


def address_of(run: str, address: str) -> str:
    return address.replace("/?", f"/run?run={run}&")


def seconds_to_open(page: Page, address: str, last_part: str) -> float:
    began = time.perf_counter()
    page.goto(address)
    page.evaluate(PAINTED)
    seconds = time.perf_counter() - began
    assert page.locator(last_part).count() == 1
    page.goto("about:blank")
    return seconds


def seconds_to_show_scores(page: Page, root: Path, trials: int, scores: int) -> list[float]:
    """Time each from its line in the journal of a running sweep, which has as many trials."""
    run = Folder.at(root / "live")
    with lock.drive(run), contextlib.closing(begin_sweep(run, trials + 1)) as journal:
        run_trials(journal, trials)
        begin_trial(journal, trials)
        journal.sync()
        with dashboard(root) as address:
            page.goto(address_of("live", address))
            times = []
            for step in range(1, scores + 1):
                time.sleep(random.uniform(0, 0.5))
                loss = round(0.9 - step / 100, 2)
                validate(journal, trials, step, loss)
                journal.sync()
                began = time.perf_counter()
                page.wait_for_function(
                    "loss => document.querySelector('#best dd').textContent == loss", arg=str(loss)
                )
                page.evaluate(PAINTED)
                times.append(time.perf_counter() - began)
            return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"runs": 200, "trials": 2000, "rounds": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    random.seed(0)

    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        many, large = Path(scratch, "many"), Path(scratch, "large")
        write_finished_sweep(Folder.at(many / "run-0"), 24)
        for number in range(1, arguments.runs):
            shutil.copytree(many / "run-0", many / f"run-{number}")
        write_finished_sweep(Folder.at(large / "sweep"), arguments.trials)

        page = playwright.chromium.launch(executable_path=chromium).new_page()
        folder, sweep = [], []
        for _ in range(arguments.rounds):
            with dashboard(many) as address:
                folder.append(seconds_to_open(page, address, "#runs table"))
            with dashboard(large) as address:
                sweep.append(seconds_to_open(page, address_of("sweep", address), "#leaderboard"))
        scores = seconds_to_show_scores(page, large, arguments.trials, 3 * arguments.rounds)

    figures = {
        "open_folder_s": round(statistics.median(folder), 2),
        "open_sweep_s": round(statistics.median(sweep), 2),
        "new_score_s": round(max(scores), 2),
    }
    print(json.dumps({**vars(arguments), **figures, "targets": TARGETS}))


if __name__ == "__main__":
    main()
