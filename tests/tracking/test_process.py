"""The process that writes to MLflow: what it is given, what it survives, and when it ends."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import orchestrator
from orchestrator.runs.journal import read_state
from orchestrator.storage import Folder
from orchestrator.tracking.mirror import take_process
from tests.runs.record import begin_trial, end_trial, log
from tests.tracking.test_mlflow import mirrored, runs_of, steps_of
from tests.waiting import wait_for

SCRIPT = """
import os, time
from orchestrator import trial
for step in range(1, int(os.environ.get("STEPS", 2))):
    trial.report({"val/loss": 1 / step}, step=step)
    time.sleep(0.05)
"""


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "job.yaml").write_text("name: job\nrun: train.py\n")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def train(out):
    experiment = orchestrator.Experiment.from_file("job.yaml")
    return orchestrator.train(experiment, out, in_process=True, quiet=True)


def in_the_writer(expression):
    process = take_process()
    try:
        return process.submit(eval, expression, {"os": os, "sys": sys}).result()
    finally:
        process.release()


@contextlib.contextmanager
def command():
    """A job that goes on until it is ended, and its processes, once it has an MLflow store."""
    words = [sys.executable, "-P", "-m", "orchestrator", "train", "job.yaml", "--in-process"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    environment = os.environ | {"STEPS": "100000"}
    with subprocess.Popen(
        [*words, "--out", "runs/a"], env=environment, start_new_session=True, **pipes
    ) as driver:
        try:
            wait_for(lambda: any(file.stat().st_size for file in Path().glob("runs/mlflow.db")))
            yield driver, psutil.Process(driver.pid).children(recursive=True)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(driver.pid, signal.SIGKILL)


def have_ended(processes):
    def has_ended(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return all(map(has_ended, processes))


def test_it_outlives_ctrl_c_and_the_command_leaves_nothing(project):
    with command() as (driver, children):
        mapped = [region.path for region in psutil.Process(driver.pid).memory_maps()]
        os.killpg(driver.pid, signal.SIGINT)
        said = driver.communicate(timeout=100)[0]
        wait_for(lambda: have_ended(children), 10)
    assert not [path for path in mapped if "sqlalchemy" in path or "_sqlite3" in path]
    assert driver.returncode == 130 and "leaked" not in said and "MLflow's" not in said
    uri = f"sqlite:///{project}/runs/mlflow.db"
    [run] = runs_of(uri, "job").values()
    points = read_state(Folder.at("runs/a")).trials["0"].points
    assert run.info.status == "KILLED"
    assert steps_of(uri, run, "val/loss") == [point.step for point in points]
    assert json.loads((project / "runs/a/result.json").read_text())["mlflow"]["run_id"]


def test_it_ends_with_a_driver_that_is_killed_and_a_resume_ends_the_run(project):
    with command() as (driver, children):
        assert any("loky.backend.popen" in " ".join(child.cmdline()) for child in children)
        driver.kill()
        wait_for(lambda: have_ended(children), 10)
        assert "leaked" not in driver.communicate(timeout=10)[0]
    logged = (project / "runs/a/orchestrator.log").read_text().splitlines()
    assert all(line.startswith("step ") for line in logged)  # the job's own progress
    orchestrator.resume("runs/a", in_process=True, quiet=True)
    runs = runs_of(f"sqlite:///{project}/runs/mlflow.db", "job")
    assert [run.info.status for run in runs.values()] == ["FINISHED"]


def test_it_serves_the_next_job_even_if_the_store_was_deleted(project):
    (project / "mlflow.py").write_text("raise SystemExit('not the library')")
    train("runs/a")
    first = in_the_writer("os.getpid()")
    shutil.rmtree("runs")
    result = train("runs/b")
    shutil.copy("runs/mlflow.db", "copy.db")
    [run] = runs_of(f"sqlite:///{project}/copy.db", "job").values()
    assert (run.info.run_name, run.info.run_id) == ("b", result.trials[0].mlflow_run_id)
    assert in_the_writer("os.getpid(), os.getcwd()") == (first, str(project))
    assert in_the_writer("{'torch', 'ray', 'pytest', 'mlflow'} & {*sys.modules}") == {"mlflow"}


def test_another_environment_gets_another_process(monkeypatch):
    def seen():
        process = take_process()
        answer = process.submit(os.getpid).result(), process.submit(os.getenv, "TOKEN").result()
        process.release()
        return answer

    monkeypatch.setenv("TOKEN", "one")
    first = seen()
    assert seen() == first
    monkeypatch.delenv("TOKEN")
    assert seen()[1] is None and not psutil.pid_exists(first[0])


def test_a_writer_that_dies_is_replaced_and_nothing_is_doubled(tmp_path):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    writer = in_the_writer("os.getpid()")
    with mirrored(tmp_path / "job", uri) as journal:
        begin_trial(journal, 0)
        log(journal, 0, [1, 2])
        end_trial(journal, 0)
        wait_for(lambda: journal.tick() or journal.state.trials["0"].mlflow_run_id)
        os.kill(writer, signal.SIGKILL)
        wait_for(lambda: journal.tick() or journal.state.notices)
        begin_trial(journal, 1)
        end_trial(journal, 1)
    runs = runs_of(uri)
    assert journal.problem is None and "sent later" in journal.state.notices[0]
    assert [run.info.status for run in runs.values()] == ["FINISHED"] * 3
    assert steps_of(uri, runs["trial-0"]) == [1, 2]


def test_what_it_logs_is_in_the_runs_log_without_secrets(project):
    (project / "job.yaml").write_text("run: train.py\ntracking: {uri: 'nosuch://me:hunter22@db'}")
    train("runs/a")
    logged = (project / "runs/a/orchestrator.log").read_text()
    assert "MLflow could not be reached" in logged and "Traceback" in logged
    assert "hunter22" not in logged
