"""Jobs without a terminal: `--detach`, `logs`, and a terminal that hangs up."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import orchestrator
from orchestrator.cli.main import run as run_command
from orchestrator.report.logs import log_tail, read_log
from orchestrator.runs import logfile
from orchestrator.runs.journal import read_state
from orchestrator.runs.lock import is_driven
from orchestrator.storage import Folder
from tests.jobs.project import grid
from tests.waiting import wait_for

COMMAND = [sys.executable, "-P", "-m", "orchestrator"]
SCRIPT = """
import os, time
from orchestrator import trial

print("script begins")
print("leads its session:", os.getsid(0) == os.getpid())
step = 0
while not os.path.exists(os.environ["GO"]) or step < 2:
    step += 1
    print("at", step, flush=True)
    trial.report({"val/loss": 1 / step}, step=step)
    time.sleep(0.05)
print("script ends")
"""
TALKER = """
class Talker(Net):
    def __init__(self, data, width=16):
        super().__init__(data, width)
        print(f"\\x1b[1m0%\\rwidth {width}\\x1b[0m from https://me:hunter2@host")
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    """A job that goes on until the file that this gives is made."""
    folder, go = tmp_path / "code", tmp_path / "go"
    folder.mkdir()
    (folder / "train.py").write_text(SCRIPT)
    (folder / "job.yaml").write_text("run: train.py\ntracking: false\n")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("GO", str(go))
    yield go
    go.touch()
    wait_for(lambda: not any(is_driven(Folder.at(run)) for run in folder.glob("runs/*")))


def command(*arguments):
    return subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, timeout=120)


def logs(capsys, *arguments, code=0):
    capsys.readouterr()
    assert run_command(["logs", *map(str, arguments)]) == code
    printed = capsys.readouterr()
    return printed.err if code else printed.out


def steps(folder):
    with contextlib.suppress(orchestrator.InputError, KeyError):
        return read_state(Folder.at(folder)).trials["0"].steps
    return 0


def test_a_detached_job_outlives_its_command_and_its_log_can_be_followed(script, capsys):
    started = command("train", "job.yaml", "--in-process", "--detach")
    [folder] = started.stdout.splitlines()
    assert started.returncode == 0 and Path(folder).parent == Path.cwd() / "runs"
    assert orchestrator.status(folder).status == "running"

    taken = command("resume", folder, "--in-process", "--detach")
    assert (taken.returncode, taken.stdout) == (2, "") and "already running" in taken.stderr

    pieces = read_log(Folder.at(folder), None, follow=True)
    followed = ""
    while "at 3\n" not in followed:
        followed += next(pieces)
    script.touch()
    followed += "".join(pieces)
    assert orchestrator.status(folder).status == "finished"
    whole = logs(capsys, folder)
    assert sorted(followed.splitlines()) == sorted(whole.splitlines())
    assert whole.count("script begins\n") == whole.count("script ends\n") == 1
    assert "leads its session: True" in whole, "So no terminal can hang up on it."
    assert "finished after" in whole and whole == logs(capsys, folder, "--trial", 0)

    again = command("resume", folder, "--in-process", "--detach", "--json")
    assert (again.returncode, json.loads(again.stdout)["folder"]) == (0, folder)


def test_a_refusal_reaches_the_terminal_and_leaves_no_folder(script):
    refused = command("train", "job.yaml", "sede=1", "--in-process", "--detach", "--out", "runs/a")
    assert (refused.returncode, refused.stdout) == (2, "") and "sede" in refused.stderr
    assert not Path("runs/a").exists()


ON_A_TERMINAL = """
import fcntl, os, signal, sys, termios
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
signal.signal(signal.SIGHUP, getattr(signal, sys.argv[1]))
os.execv(sys.argv[2], sys.argv[2:])
"""


@pytest.mark.parametrize("on_hang_up", ["SIG_DFL", "SIG_IGN"], ids=["plain", "nohup"])
def test_a_hang_up_interrupts_a_job_unless_that_is_ignored(script, on_hang_up):
    ours, its = pty.openpty()
    words = [*COMMAND, "train", "job.yaml", "--in-process", "--out", "runs/a"]
    job = subprocess.Popen(
        [sys.executable, "-c", ON_A_TERMINAL, on_hang_up, *words],
        stdin=its,
        stdout=its,
        stderr=its,
        start_new_session=True,
    )
    os.close(its)
    wait_for(lambda: steps("runs/a"))
    os.close(ours)
    os.killpg(job.pid, signal.SIGHUP)  # A shell sends one too.

    if on_hang_up == "SIG_IGN":
        before = steps("runs/a")
        wait_for(lambda: steps("runs/a") > before + 3, 60)
        script.touch()
    expected = (0, "finished") if on_hang_up == "SIG_IGN" else (129, "interrupted")
    code = job.wait(60)
    assert (code, json.loads(Path("runs/a/result.json").read_text())["status"]) == expected
    assert not read_state(Folder.at("runs/a")).trials["0"].error


@pytest.mark.parametrize("place", ["disk", "bucket"])
def test_each_trial_of_our_loop_has_its_own_log(project, tmp_path, capsys, request, place):
    out = tmp_path / "run"
    if place == "bucket":
        request.getfixturevalue("writable_bucket")
        out = "s3://bucket/run"
    source = project.folder / "net.py"
    source.write_text(source.read_text() + TALKER)
    sweep = grid("model.width", [4, 8])
    experiment = project.experiment(model="net.py:Talker", sweep=sweep, tracking=False)
    orchestrator.sweep(experiment, out, in_process=True, quiet=True)

    lines = logs(capsys, out, "--trial", 1, "--follow").splitlines()
    assert {line for line in lines if "width" in line} == {"width 8 from https://me:***@host"}
    assert [line.partition("  ")[0] for line in lines if "val/loss=" in line] == [
        f"step {step} of 15" for step in (5, 10, 15)
    ]
    assert lines[-1] == "Trial 1 completed at step 15."
    whole = logs(capsys, out)
    assert "width 4 from" in whole and "Trial 0 completed" in whole and "hunter2" not in whole
    run = Folder.at(out)
    assert log_tail(run, read_state(run), None, 10**6) == whole
    tail = log_tail(run, read_state(run), None, 300)
    assert 0 < len(tail) <= 300 and whole.endswith(f"\n{tail}")
    assert "no trial 2" in logs(capsys, out, "--trial", 2, code=2)
    assert "no trial ../1" in logs(capsys, out, "--trial", "../1", code=2)
    assert "no run" in logs(capsys, tmp_path / "nothing", code=2)


def test_a_log_in_an_object_store_is_seen_while_it_grows(writable_bucket, monkeypatch):
    monkeypatch.setattr(logfile, "_UPLOAD_SECONDS", 0.1)
    run = Folder.at("s3://bucket/run")
    run.write("orchestrator.log", b"earlier\n")
    with logfile.quiet_terminal(run, lambda: None):
        print("one")
        wait_for(lambda: run.read("orchestrator.log") == b"earlier\none\n", 30)
        print("two", end="")
    assert run.read("orchestrator.log") == b"earlier\none\ntwo\n"
