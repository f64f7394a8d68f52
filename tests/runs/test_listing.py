"""`runs`, and `status --watch`."""

import io
import json
import shutil
import subprocess
import sys
import threading

import pytest
from rich.console import Console

from orchestrator.cli.main import run
from orchestrator.report.console import follow
from orchestrator.runs import lock
from orchestrator.runs.result import result_of
from orchestrator.storage import Folder
from tests.runs.record import begin_trial, end_trial, experiment_of, open_journal
from tests.waiting import wait_for


def record(location, loss=0.5, status="finished"):
    """With the status None the job is killed, after its last result.json."""
    journal, folder = open_journal(location, experiment_of()), Folder.at(location)
    folder.write("orchestrator.log", b"")
    folder.write_json("result.json", result_of(journal.state, folder).to_dict())
    begin_trial(journal, 0)
    end_trial(journal, 0, loss=loss)
    if status:
        journal.record("closed", status=status, error=None)
        journal.record("mlflow", trial=None, run_id="1")
        folder.write_json("result.json", result_of(journal.state, folder).to_dict())
    journal.close()


@pytest.fixture
def listed(capsys):
    def listed(*folder):
        assert run(["runs", *map(str, folder), "--json"]) == 0
        found = json.loads(capsys.readouterr().out)
        return {e["folder"].rpartition("runs/")[2]: (e["status"], e["score"]) for e in found}

    return listed


@pytest.mark.usefixtures("writable_bucket")
@pytest.mark.parametrize("in_store", [False, True])
def test_each_run_is_listed_as_it_stands(bucket, listed, in_store):
    root = "s3://bucket/runs" if in_store else bucket / "runs"
    for name in ("done", "group/deep", "reopened", "no-result", "garbled", "no-journal", ".hidden"):
        record(f"{root}/{name}")
    record(f"{root}/killed", 0.25, status=None)
    open_journal(f"{root}/reopened", experiment_of()).close()  # and killed at once
    (bucket / "runs/no-result/result.json").write_text("{")
    [segment] = (bucket / "runs/garbled/journal").iterdir()
    segment.write_text(segment.read_text().replace('"leased"', "leased"))
    shutil.rmtree(bucket / "runs/no-journal/journal")
    Folder.at(f"{root}/foreign/journal").write("1.jsonl", b"[]\n")
    Folder.at(f"{root}/mlartifacts/1").write("result.json", b"{}")
    assert listed(root) == {
        "done": ("finished", 0.5),
        "foreign": ("damaged", None),
        "garbled": ("damaged", None),
        "group/deep": ("finished", 0.5),
        "killed": ("interrupted", 0.25),
        "no-journal": ("damaged", None),
        "no-result": ("finished", 0.5),
        "reopened": ("interrupted", 0.5),
    }


def test_the_default_folder_a_running_job_and_a_link(tmp_path, monkeypatch, listed, capsys):
    monkeypatch.chdir(tmp_path)
    assert listed() == {}
    assert run(["runs", "absent"]) == 2 and "no folder" in capsys.readouterr().err
    record("runs/[red]a\x1b", status=None)
    (tmp_path / "runs/latest").symlink_to("[red]a\x1b")
    with lock.drive(Folder.at("runs/latest")):
        assert run(["runs"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[1:] == [["runs/[red]a", "running", "val/loss", "0.5"]]


@pytest.mark.usefixtures("writable_bucket")
def test_a_finished_run_is_listed_without_its_whole_journal(bucket, monkeypatch, listed):
    record("s3://bucket/runs/a")
    record(bucket / "runs/b")
    monkeypatch.setattr("orchestrator.runs.listing._END_BYTES", 200)
    monkeypatch.delattr("orchestrator.runs.segments.read")
    expected = dict.fromkeys("ab", ("finished", 0.5))
    assert listed("s3://bucket/runs") == listed(bucket / "runs") == expected


def test_looking_at_runs_loads_no_heavy_library(tmp_path):
    record(tmp_path / "a")
    record(tmp_path / "b", status=None)
    code = """if True:
        import sys
        from orchestrator.cli.main import run
        for words in ("runs .", "compare a b -o c.html", "stop a", "status b --watch"):
            assert run(words.split()) == 0
        assert not sys.modules.keys() & {"torch", "ray", "pandas", "mlflow"}
    """
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)


@pytest.mark.parametrize("terminal", [False, True])
def test_watching_shows_news_until_the_job_is_gone(tmp_path, monkeypatch, terminal):
    monkeypatch.setattr("orchestrator.report.console._WATCH_POLL_SECONDS", 0.01)
    monkeypatch.setattr("orchestrator.report.console._WATCH_PRINT_SECONDS", 0)
    monkeypatch.setenv("TERM", "xterm")
    journal, folder, last = open_journal(tmp_path, experiment_of()), Folder.at(tmp_path), []
    console = Console(file=(screen := io.StringIO()), force_terminal=terminal, width=100)
    watcher = threading.Thread(target=lambda: last.append(follow(folder, console)))
    with lock.drive(folder):
        watcher.start()
        wait_for(lambda: "running" in screen.getvalue(), 20)
        begin_trial(journal, 0)
        end_trial(journal, 0, loss=0.125)
        journal.close()
        wait_for(lambda: "0.125" in screen.getvalue(), 20)
    watcher.join()
    assert last[0].status == "interrupted"
