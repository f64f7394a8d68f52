"""One attempt at a trial, without Ray."""

import contextlib
import json
import sys
from dataclasses import dataclass, field

import psutil
import pytest

from orchestrator import InputError, trial
from orchestrator.failure import Failure
from orchestrator.forking.owner import Forker
from orchestrator.programs.child import ProcessFailed
from orchestrator.programs.contract import Killed, Program, Supervisor
from orchestrator.programs.reports import Reports
from orchestrator.programs.running import run_program
from orchestrator.storage import Folder
from orchestrator.worker.runners import program_of

LOSS = {"val/loss": r"loss (\S+)"}


@dataclass
class Judge(Supervisor):
    stop_at: int | None = None
    heard: dict = field(default_factory=dict)
    logs: list = field(default_factory=list)
    notices: list = field(default_factory=list)

    def validated(self, step, metrics, best):
        self.heard[step] = metrics["val/loss"]
        return "stop" if step == self.stop_at else "continue"

    def logged(self, step, metrics):
        self.logs.append((step, metrics))

    def notice(self, text):
        self.notices.append(text)


@pytest.fixture(scope="module")
def server():
    with contextlib.closing(Forker()) as server:
        yield server


@pytest.fixture
def attempt(server, tmp_path):
    def attempt(experiment, earlier=(), folder=None, **judging):
        program = program_of(experiment, folder or Folder.at(tmp_path / "trial"), earlier)
        return run_program(program, judge := Judge(forker=server, **judging)), judge

    attempt.folder = tmp_path / "trial"
    return attempt


REPORTING = """
from orchestrator import trial

def main(scale=1):
    try:
        for loss in (5, 3, 4, 1):
            try:
                trial.report({"train/loss": 0.5})
                trial.report({"val/loss": loss * trial.params["scale"], "val/other": 2 * loss})
            except Exception:
                pass
    finally:
        (trial.folder / "left").write_text(str(loss))

if __name__ == "__main__":
    main()
"""
KINDS = {"function": "code.py:main", "script": "code.py", "command": [sys.executable, "code.py"]}


@pytest.mark.parametrize("kind", KINDS)
def test_a_report_raises_past_except_exception_when_the_trial_is_to_stop(write, attempt, kind):
    outcome, judge = attempt(write(REPORTING, KINDS[kind], params={"scale": 10}), stop_at=3)
    assert judge.heard == {1: 50, 2: 30, 3: 40}
    assert [step for step, _ in judge.logs] == [1, 2, 3]
    assert (outcome.status, outcome.steps, outcome.best_step) == ("stopped", 3, 2)
    assert outcome.metrics == {"val/loss": 30, "val/other": 6, "train/loss": 0.5}
    assert (attempt.folder / "files/left").read_text() == "4"


PRINTING = """
import sys

def main():
    print("\\x1b[32mloss 0.9,\\x1b[0m acc 0.1")
    print("1/3 loss 8\\r2/3 loss 8\\rloss tensor(0.5)", file=sys.stderr, end="\\r\\n")
    print("loss 0.7 and loss 0.1, the least loss so far")
    print("loss 0.05", end="")

if __name__ == "__main__":
    main()
"""


@pytest.mark.parametrize("kind", KINDS)
def test_matches_are_judged_in_order_and_those_after_a_stop_are_dropped(write, attempt, kind):
    experiment = write(PRINTING, KINDS[kind], metrics=LOSS | {"val/accuracy": r"acc (\S+)"})
    outcome, judge = attempt(experiment)
    assert list(judge.heard.values()) == [0.9, 0.5, 0.7, 0.1, 0.05]
    logged = (attempt.folder / "output.log").read_text().splitlines()
    if kind != "function":
        assert logged.pop(0).startswith("Command: ")
    assert logged[:2] == ["loss 0.9, acc 0.1", "loss tensor(0.5)"]
    outcome, judge = attempt(experiment, stop_at=1)
    assert judge.heard == {1: 0.9}
    assert (outcome.status, outcome.metrics) == ("stopped", {"val/loss": 0.9, "val/accuracy": 0.1})


@pytest.mark.parametrize("returned", ["np.float32(0.5)", "{'val/loss': 0.5, 'name': 'a'}"])
def test_what_a_function_returns_is_its_last_report(write, attempt, returned):
    source = f"import numpy as np\ndef main(): return {returned}"
    outcome, _ = attempt(write(source, "code.py:main"), stop_at=1)
    assert (outcome.status, outcome.metrics) == ("completed", {"val/loss": 0.5})


def test_a_score_that_is_not_finite_ends_the_trial_as_diverged(write, attempt):
    outcome, judge = attempt(write("print('loss 1\\nloss nan\\nloss 0')", metrics=LOSS))
    assert (outcome.status, judge.heard) == ("diverged", {1: 1})


def test_a_script_is_main_with_torch_loaded_and_ends_as_under_python(write, attempt):
    source = """
    import atexit, os, signal, sys, threading
    assert __name__ == "__main__" and threading.current_thread() is threading.main_thread()
    assert not sys.modules["torch"].cuda.is_initialized() and "RANK" not in os.environ
    signal.signal(signal.SIGTERM, print)
    import torch
    unclosed = open("said", "w")
    unclosed.write("hello")
    import tempfile, time
    os.kept = open("kept", "w"), tempfile.TemporaryDirectory(prefix="left", dir=".")
    threading.Thread(target=lambda: (time.sleep(0.2), os.kept[0].write("late"))).start()
    atexit.register(print, "loss", torch.rand(1).item())
    """
    scores = [attempt(write(source, metrics=LOSS, seed=seed))[1].heard[1] for seed in (0, 1, 0)]
    assert scores[0] == scores[2] != scores[1]
    assert (attempt.folder / "written/said").read_text() == "hello"
    assert (attempt.folder / "written/kept").read_text() == "late"
    assert not list(attempt.folder.glob("written/left*"))


HOSTILE = ['it\'s "$(touch pwned)" `x`; & | * {text}', "-1e-3", "", "two\nlines", "a.py:b"]


@pytest.mark.parametrize("text", HOSTILE)
def test_a_parameter_is_one_argument_whatever_it_holds(write, attempt, text):
    write("#!/bin/sh\nprintf '%s:%s' $# \"$1\" > said; echo loss 1 > /dev/stdout\n", "./fit")
    source = """
    import argparse, pathlib
    parser = argparse.ArgumentParser()
    parser.add_argument("--text")
    pathlib.Path("said").write_text("1:" + parser.parse_args().text)
    print("loss 1")
    """
    for run in (["./fit", "{text}"], "code.py"):
        attempt(write(source, run, params={"text": text}, metrics=LOSS))
        assert (attempt.folder / "written/said").read_text() == f"1:{text}"
        (attempt.folder / "written/said").unlink()


@pytest.mark.parametrize("on", [True, False])
def test_a_script_gets_its_options_as_it_declares_them(write, attempt, on):
    source = """
    import argparse, json
    parser = argparse.ArgumentParser()
    parser.add_argument("data")
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--sizes", type=int, nargs="+")
    parser.add_argument("--flag", action="store_true")
    parser.add_argument("--either", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--typed", type=bool, default=True)
    parser.add_argument("--left", default=7)
    parser.add_argument("--augment", action="store_false")
    parser.add_argument("--no-bias", action="store_false", dest="bias")
    parser.add_argument("--learning-rate", type=float, dest="lr")
    parser.add_argument("--more", type=json.loads)
    json.dump(vars(parser.parse_args()), open("said", "w"))
    print("loss 1")
    """
    params = {"sizes": [1, 2], "data": "d", "batch_size": 8, "flag": on, "either": on, "typed": on}
    params |= {"augment": on, "bias": on, "lr": 0.1, "more": {"a": [1]}}
    attempt(write(source, params=params, metrics=LOSS))
    assert json.loads((attempt.folder / "written/said").read_text()) == params | {"left": 7}


def test_a_stopped_command_leaves_no_process(write, attempt, monkeypatch):
    monkeypatch.setattr("orchestrator.programs.listener.GRACE_SECONDS", 0.2)
    source = "#!/bin/sh\ntrap '' TERM\n(setsid sleep 600 & echo $! > pids)\necho $$ >> pids\n"
    outcome, _ = attempt(write(source + "echo loss 1\nsleep 600", "./fit", metrics=LOSS), stop_at=1)
    pids = [int(pid) for pid in (attempt.folder / "written/pids").read_text().split()]
    assert outcome.status == "stopped" and len(pids) == 2
    assert not any(map(psutil.pid_exists, pids))


def test_a_failure_shows_the_end_of_the_output_and_a_kill_may_be_tried_again(write, attempt):
    with pytest.raises(ProcessFailed) as raised:
        attempt(write("print(*range(100), sep='\\n')\n1 / 0"))
    shown = str(Failure.of(raised.value))
    assert "\n99\n" in shown and "\n50\n" not in shown and "runpy" not in shown
    assert shown.endswith("ZeroDivisionError: division by zero\ncode.py exited with code 1.")
    with pytest.raises(Killed):
        attempt(write("import os\nos.kill(os.getpid(), 9)"))


@pytest.mark.parametrize(
    ("source", "settings", "words"),
    [
        ("print('Loss 1')", {"metrics": LOSS}, "metrics.val/loss: .* matched no line"),
        ("print('loss is')", {"metrics": LOSS}, "captured 'is', which is no number"),
        ("from orchestrator import trial\ntrial.report({'val_loss': 1})", {}, "mean 'val_loss'"),
    ],
)
def test_a_score_that_never_comes_gets_one_line(write, attempt, source, settings, words):
    with pytest.raises(InputError, match=words) as raised:
        attempt(write(source, **settings))
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("files", "printed", "steps"),
    [
        (False, [9, 8], [1, 2]),
        (True, [3, 1, 2], [1, 2, 3]),
        (True, [2, 4], [3, 4]),
        (True, [3, 2], [1, 3]),
    ],
)
def test_steps_start_again_or_go_on_as_the_code_does(write, attempt, files, printed, steps):
    Folder.at(attempt.folder).write("files/state" if files else "other", b"")
    source = f"for loss in {printed}: print('loss', loss)"
    earlier = [(1, {"val/loss": 3.0}), (2, {"val/loss": 1.0})]
    outcome, judge = attempt(write(source, metrics=LOSS), earlier)
    assert list(judge.heard) == steps
    assert outcome.metrics == {"val/loss": 1 if files else 8}


def test_of_ranks_that_the_code_starts_itself_the_first_reports(write, attempt):
    source = """
    import os
    from orchestrator import trial
    rank = int(not os.fork())
    os.environ["RANK"] = str(rank)
    for loss in (3, 2):
        trial.report(loss - rank)
    rank or os.wait()
    """
    assert attempt(write(source))[1].heard == {1: 3, 2: 2}


def test_the_size_of_a_model_may_come_last_and_never_picks_the_best_report(write, attempt):
    source = """
    from orchestrator import trial
    for loss in (3, 1, 2):
        trial.report({"val/loss": loss})
    trial.report({"model/parameters": 7})
    """
    outcome, _ = attempt(write(source, sweep={"metric": ["model/parameters", "val/loss"]}))
    assert outcome.metrics == {"val/loss": 1, "model/parameters": 7}


LIGHTNING = """
import lightning, torch

class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def training_step(self, batch):
        return self.layer(batch).sum()
    def validation_step(self, batch):
        self.log("val/loss", batch.sum())
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

net, rows = Net(), lambda value: torch.utils.data.DataLoader(torch.full((1, 1), value))
for validation in (None, rows(2.0)):
    trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False)
    trainer.fit(net, rows(1.0), validation)
    trainer.validate(net, rows(3.0))
"""


def test_lightnings_validate_counts_only_after_a_fit_without_validation(write, attempt):
    assert list(attempt(write(LIGHTNING))[1].heard.values()) == [3, 2]


def test_the_folder_comes_back_from_an_object_store(write, attempt, bucket):
    source = """
    from orchestrator import trial

    def main():
        count = len(list(trial.folder.rglob("*.txt")))
        (trial.folder / "deep").mkdir(exist_ok=True)
        (trial.folder / f"deep/{count}.txt").write_text("x")
        print("attempt", count)
        return count
    """
    (bucket / "trial/files/deep").mkdir(parents=True)  # A real store needs no folders.
    experiment, folder = write(source, "code.py:main"), Folder.at("s3://bucket/trial")
    assert [attempt(experiment, folder=folder)[1].heard[1] for _ in range(3)] == [0, 1, 2]
    assert folder.read("output.log") == b"attempt 0\nattempt 1\nattempt 2\n"


def test_a_secret_is_kept_out_of_the_log(write, attempt):
    source = "def main(password):\n    print(password)\n    return len(password)"
    _, judge = attempt(write(source, "code.py:main", params={"password": "swordfish"}))
    assert judge.heard == {1: 9} and (attempt.folder / "output.log").read_text() == "***\n"


def test_outside_a_job_the_code_still_runs(tmp_path, monkeypatch):
    from orchestrator.integrations.lightning import callbacks

    monkeypatch.chdir(tmp_path)
    assert (trial.report({"val/loss": 1}), trial.params, trial.folder) == (None, {}, tmp_path)
    assert callbacks() == []


def test_each_report_takes_as_few_comparisons_as_the_first(tmp_path):
    class Counted(float):
        comparisons = 0

        def __lt__(self, other):
            Counted.comparisons += 1
            return float(self) < other

    program = Program(None, {}, {}, None, 0, "val/loss", "min", Folder.at(tmp_path))
    reports = Reports(program, Supervisor(), kept_files=False)
    for step in range(1, 2001):
        reports.add({"val/loss": Counted(abs(step - 1500))})
    assert (reports.outcome().best_step, Counted.comparisons) == (1500, 1999)


def test_a_script_finds_its_own_module_before_one_that_the_server_has_imported(write, attempt):
    experiment = write("import statistics\nprint('loss', statistics.LOSS)", metrics=LOSS)
    (write.folder / "statistics.py").write_text("LOSS = 7")
    assert attempt(experiment)[1].heard == {1: 7}
