"""`stop`, `--resume`, and the report of a job that is still running."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import orchestrator
from orchestrator import Experiment, InputError
from orchestrator.cli.main import run
from orchestrator.jobs import stopping
from orchestrator.jobs.stopping import stop_job, stop_trial
from orchestrator.runs import lock, stop_requests
from orchestrator.runs.journal import has_begun, read_state
from orchestrator.storage import Folder
from tests.jobs.project import weights
from tests.runs.record import begin_trial, end_trial, experiment_of, open_journal
from tests.search.offline import Killed, Offline
from tests.waiting import wait_for

SCRIPT = """
import argparse, os, time
parser = argparse.ArgumentParser()
parser.add_argument("--x", type=float)
x = parser.parse_args().x
print("loss", x, flush=True)
while x < 2 and os.path.exists("hold"):
    print("waiting", flush=True)
    time.sleep(0.05)
print("loss", x / 2, flush=True)
"""


@pytest.fixture
def script(tmp_path, monkeypatch):
    """e.yaml runs a script. With x under 2 it waits after its first report while `hold` exists."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "fit.py").write_text(SCRIPT)
    settings = {"run": "fit.py", "params": {"x": 1}, "metrics": {"val/loss": r"loss (\S+)"}}
    (tmp_path / "e.yaml").write_text(json.dumps(settings | {"tracking": False}))
    return tmp_path


@pytest.fixture
def meanwhile(tmp_path):
    """Does something in a thread once trial 0 of `run` has a score."""

    def has_score(folder):
        return has_begun(folder) and read_state(folder).ranked()

    def act(action, folder):
        try:
            wait_for(lambda: over.is_set() or has_score(folder))
            return over.is_set() or action(folder)
        finally:
            (tmp_path / "hold").unlink()

    over = threading.Event()
    with ThreadPoolExecutor(1) as thread:
        (tmp_path / "hold").touch()
        yield lambda action, out="run": thread.submit(act, action, Folder.at(out))
        over.set()


def train(*words, out="run"):
    return run(["train", "e.yaml", "--in-process", "--out", out, *words])


@pytest.mark.parametrize("out", ["run", "s3://bucket/run"])
def test_a_job_is_interrupted_and_the_same_command_finishes_it(
    script, writable_bucket, meanwhile, monkeypatch, capsys, out
):
    def look_and_stop(folder):
        wait_for(lambda: folder.exists("report.html") and b"so far" in folder.read("report.html"))
        return stop_job(folder)

    monkeypatch.setattr("orchestrator.jobs.job._REPORT_SECONDS", 0.05)
    monkeypatch.setattr("orchestrator.jobs.job._REPORT_SHARE", 1)
    monkeypatch.setattr(stopping, "_poll_seconds", lambda _: 0.01)
    said = meanwhile(look_and_stop, out)
    assert train("--resume", out=out) == 130
    assert "is interrupted" in said.result()
    assert orchestrator.status(out).status == "interrupted"

    for stale in (None, "0"):
        stop_requests.ask(Folder.at(out), stale)
    (script / "fit.py").write_text("raise SystemExit('the run has its own copy')")
    assert train("--resume", out=out) == 0
    result = orchestrator.status(out)
    assert (result.trials[0].status, result.best.metrics) == ("completed", {"val/loss": 0.5})
    assert not [text for text in read_state(Folder.at(out)).notices if "Stopping" in text]
    assert b'badge finished">' in Folder.at(out).read("report.html")


def test_a_stopped_run_keeps_its_best_model_and_stays_stopped(project, tmp_path, meanwhile):
    settings = {"train": {"epochs": 100_000}, "data": {"test": "test.csv"}, "tracking": False}
    out = tmp_path / "run"
    said = meanwhile(lambda folder: stop_trial(folder, 0), out)
    result = orchestrator.train(project.experiment(**settings), out, quiet=True, in_process=True)
    assert (result.status, result.trials[0].status) == ("finished", "stopped")
    assert said.result() == f"Trial 0 is stopped, at step {result.trials[0].steps}."
    scores = orchestrator.load(out).evaluate(project.folder / "test.csv")
    assert scores["loss"] == pytest.approx(result.best.metrics["test/loss"])
    before = weights(out / "best")
    assert orchestrator.resume(out, quiet=True, in_process=True) == result
    assert weights(out / "best") == before


def test_a_sweep_goes_on_without_the_stopped_trial(script, meanwhile):
    said = meanwhile(lambda folder: stop_trial(folder, 0))
    sweep = "sweep={search: grid, asha: false, concurrency: 1, space: {params.x: {choice: [1, 4]}}}"
    for _ in range(2):  # The second finds the job finished.
        assert run(["sweep", "e.yaml", sweep, "--out", "run", "--resume", "--in-process"]) == 0
        trials = orchestrator.status("run").trials
        assert [(t.status, t.steps) for t in trials] == [("stopped", 1), ("completed", 2)]
    assert said.result() == "Trial 0 is stopped, at step 1."


def test_a_request_that_the_job_took_outlives_a_kill(tmp_path):
    space = {"optimizer.lr": {"choice": [0.1, 0.2]}}
    experiment = experiment_of(sweep={"search": "grid", "asha": False, "space": space})
    journal, folder = open_journal(tmp_path, experiment), Folder.at(tmp_path)
    with pytest.raises(Killed):
        Offline(experiment, journal, folder, lambda _: [3, 2, 1], die_after=1).run()
    journal.record("paused", trial="0", reason=None, lost=False, steps=1)
    journal.record("stop_requested", trial="0")
    journal.close()
    job = Offline(experiment, open_journal(tmp_path, experiment), folder, lambda _: [3, 2, 1])
    job.run()
    job.journal.close()
    assert [(t.status, t.steps) for t in job.state.searched] == [("stopped", 1), ("completed", 3)]
    assert not len(job.controller.trials)


def test_stop_says_why_it_does_nothing(tmp_path, monkeypatch, capsys):
    def stop(*words):
        return run(["stop", str(tmp_path), *words]), "".join(capsys.readouterr())

    def refusal(*words):
        code, said = stop(*words)
        return code == 2 and said

    monkeypatch.setattr(stopping, "PATIENCE_SECONDS", 0)
    assert "no run in" in refusal()
    journal, folder = open_journal(tmp_path, experiment_of(), "train"), Folder.at(tmp_path)
    begin_trial(journal, 0)
    journal.sync()
    assert stop() == (0, "Nothing to stop: the job is interrupted.\n")
    assert "Resume it first" in refusal("--trial", "0")
    assert not stop_requests.pending(folder)
    with lock.drive(folder):
        assert "there is no trial 7" in refusal("--trial", "7")
        assert "no model to keep" in refusal("--trial", "0")
        assert "has not read the request yet" in stop()[1]
    end_trial(journal, 0)
    journal.record("closed", status="finished", error=None)
    journal.close()
    assert stop() == (0, "Nothing to stop: the job is finished.\n")
    assert stop("--trial", "0") == (0, "Nothing to stop: trial 0 has ended already (completed).\n")


def test_resume_never_ignores_what_differs(script, monkeypatch, capsys):
    def refusal(code):
        return code == 2 and capsys.readouterr().err

    monkeypatch.setenv("X", "3")
    given = ["--resume", "params.x=${env:X}", "params.password=hunter2"]
    (script / "fit.py").write_text(
        SCRIPT.replace("\nx = ", '\nparser.add_argument("--password")\nx = ')
    )
    assert train(*given) == 0
    capsys.readouterr()
    assert train(*given, "scaling.max_failures=7") == 0
    out = capsys.readouterr().out
    assert "finished" in out and "loss 3" not in out
    assert read_state(Folder.at("run")).settings["scaling"] == {"max_failures": 7}

    assert "seed from 0 to 1" in refusal(train(*given, "seed=1"))
    assert "sweep.mode from 'min' to 'max'" in refusal(train(*given, "sweep.mode=max"))
    assert "started by `train`" in refusal(run(["sweep", "e.yaml", "--out", "run", "--resume"]))
    assert "needs --out" in refusal(run(["train", "e.yaml", "--resume"]))
    assert "already holds a run" in refusal(train())
    monkeypatch.setenv("X", "4")
    assert "params.x from 3 to 4" in refusal(train(*given))
    stored = script / "run/experiment.yaml"
    assert "hunter2" not in stored.read_text()
    stored.write_text(stored.read_text().replace("max_failures: 7", "max_failures: 8"))
    assert "scaling.max_failures was edited" in refusal(train(*given))


@pytest.mark.parametrize(
    "left",
    [
        {".lock": b"", "code/project-0123abcd/fit.py": b"half"},
        {"code/index.json": b"{", "experiment.yaml": b"", "journal/00000001.jsonl": b'{"eve'},
    ],
)
def test_what_a_kill_in_the_first_moments_left_is_started_again(script, left):
    Folder.at("run").write_together(left)
    assert train("--resume") == 0
    assert orchestrator.status("run").status == "finished"
    assert not (script / "run/code/project-0123abcd").exists()


@pytest.mark.parametrize(
    "own",
    [
        {".lock": b"", "code/mine.py": b"mine"},
        {".lock": b"", "experiment.yaml": b"mine"},
        {"journal/2024.jsonl": b'{"event": "job"}\n'},
        {"journal/00000001.jsonl": b"\0\0", "best/model.json": b"trained"},
    ],
)
def test_nothing_else_is_taken_for_that(script, own):
    (folder := Folder.at("run")).write_together(own)
    with pytest.raises(InputError, match="another --out"):
        orchestrator.train(Experiment.from_file("e.yaml"), "run", in_process=True)
    assert {name: folder.read(name) for name in folder.files()} == own
