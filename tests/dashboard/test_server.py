"""The dashboard's answers, without a browser."""

import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from orchestrator.cli.main import run
from tests.dashboard.conftest import Client
from tests.dashboard.events import lease, validate
from tests.report.jobs import play
from tests.waiting import wait_for

RELEASED = Path(__file__).parents[1] / "released" / "fixtures"


def statuses(client):
    table = client.text("/").partition('id="runs"')[2]
    return dict(re.findall(r'">([^<]*)</a></td>\s*<td class="status (\w+)"', table))


def test_only_its_own_page_with_the_token_is_answered(tmp_path, serve, drive):
    lease(drive(tmp_path / "secret-run"), 0)
    client = serve(tmp_path)
    refused = [
        {"token": None},
        {"token": ""},
        {"token": "é" + client.token},
        {"headers": {"Origin": "http://other.example"}},
        {"headers": {"Origin": "http://127.0.0.1:1"}},
        {"headers": {"Origin": "null"}},
        {"headers": {"Host": "other.example"}},
        {"headers": {"Host": "localhost.other.example"}},
        {"headers": {"Sec-Fetch-Site": "same-site", "Sec-Fetch-Dest": "iframe"}},
    ]
    for method, path in [("GET", "/"), ("GET", "/run"), ("GET", "/none"), ("POST", "/stop")]:
        for how in refused:
            response = client.ask(path, method, run="secret-run", **how)
            assert response.status_code == 403 and "secret-run" not in response.text
    assert client.ask("/stop", run="secret-run").status_code == 405
    assert not (tmp_path / "secret-run" / ".stop").exists()

    forwarded = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    clicked = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}
    for headers in (forwarded, clicked):
        assert "secret-run" in client.text("/", headers=headers)


def test_nothing_outside_the_folder_is_read_or_written(tmp_path, serve, drive):
    root, outside = tmp_path / "runs", tmp_path / "runs-private"
    play(outside / "hidden", trials=2, settings={"name": "PRIVATE"})
    (outside / "output.log").write_text("PRIVATE\n")
    play(root / "own", trials=2)
    (root / "link").symlink_to(outside)
    (root / "own" / "orchestrator.log").symlink_to(outside / "output.log")
    (root / "own" / "trials").mkdir()
    (root / "own" / "trials" / "0").symlink_to(outside)
    (root / "folder").mkdir()
    (root / "folder" / "journal").symlink_to(outside / "hidden" / "journal")
    (root / "file" / "journal").mkdir(parents=True)
    segment = Path("journal", "00000001.jsonl")
    (root / "file" / segment).symlink_to(outside / "hidden" / segment)
    drive(root / "live")
    (root / "live" / ".stop").symlink_to(outside)
    client = serve(root)

    found = {"own": "finished", "live": "running", "folder": "damaged", "file": "damaged"}
    assert statuses(client) == found
    for name in ("link/hidden", "../runs-private/hidden", str(outside / "hidden"), "own/..", "\0"):
        assert client.ask("/run", run=name).status_code == 404
        assert client.ask("/compare", run=["own", name]).status_code == 404
    assert client.ask("/trial", run="own", trial="../../../runs-private").status_code == 404
    pages = [client.ask("/run", run=name) for name in ("own", "folder", "file")]
    for page in [*pages, client.ask("/trial", run="own", trial=0)]:
        assert "leads out of" in page.text and "PRIVATE" not in page.text
    assert client.ask("/stop", "POST", run="live").status_code == 409
    assert not (outside / "job").exists()


def test_the_command_serves_without_a_runs_code_torch_or_ray(tmp_path):
    (tmp_path / "net.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\n")
    for name in ("a", "b"):
        play(tmp_path / "runs" / name, trials=2)
        file = tmp_path / "runs" / name / "journal" / "00000001.jsonl"
        file.write_text(file.read_text().replace('"mlp"', f'"{tmp_path}/net.py:Net"'))
    command = [sys.executable, "-X", "importtime", "-m", "orchestrator", "dashboard", "--port", "0"]
    with (
        (tmp_path / "stderr").open("w") as errors,
        subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=errors) as process,
    ):
        try:
            client = Client(process.stdout.readline().decode().strip())
            assert client.origin.startswith("http://127.0.0.1:")
            assert statuses(client) == {"a": "finished", "b": "finished"}
            assert "net.py:Net" in client.text("/run", run="a")
            assert "net.py:Net" in client.text("/trial", run="a", trial=1)
            assert "No setting differs" in client.text("/compare", run=["a", "b"])
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
        finally:
            process.kill()
    lines = (tmp_path / "stderr").read_text().splitlines()
    assert all(line.startswith("import time:") for line in lines)
    assert not {line.split("|")[-1].strip() for line in lines} & {"torch", "ray", "mlflow"}
    assert not (tmp_path / "ran").exists()


def test_a_missing_folder_and_a_taken_port_are_refused(tmp_path, capsys):
    assert run(["dashboard", str(tmp_path / "none")]) == 2
    assert "There is no folder" in capsys.readouterr().err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert run(["dashboard", str(tmp_path), "--port", str(taken.getsockname()[1])]) == 2
    assert "Choose another --port" in capsys.readouterr().err


@pytest.mark.parametrize("release", ["0.1.0", "format-2"])
def test_runs_of_released_formats_show_as_their_status_was(tmp_path, serve, release):
    with tarfile.open(RELEASED / release / "project.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    recorded = json.loads((RELEASED / release / "status.json").read_text())
    client = serve(tmp_path / "runs")
    listed = statuses(client)
    for name, result in recorded.items():
        assert listed[name] == result["status"]
        page = client.text("/run", run=name)
        assert f"{result['best']['metrics'][result['metric']]:.4g}" in page
        assert 'id="timeline"' in page and "Stop" not in page.partition('id="log"')[0]
        for trial in result["trials"]:
            assert "seed:" in client.text("/trial", run=name, trial=trial["trial"])
    assert "Settings that differ" in client.text("/compare", run=list(recorded))


def test_a_job_is_followed_through_a_kill_a_resume_and_its_replacement(tmp_path, serve, drive):
    client = serve(tmp_path / "runs")
    assert "There are no runs" in client.text("/")
    journal = drive(tmp_path / "runs" / "job")
    lease(journal, 0)
    validate(journal, 0, 1, 0.777)
    wait_for(lambda: statuses(client) == {"job": "running"})
    assert "Stop trial 0?" in client.text("/run", run="job")

    journal.kill()
    page = client.ask("/run", run="job")
    assert "Trial 0, cut short" in page.text and "Stop trial 0?" not in page.text
    assert statuses(client) == {"job": "interrupted"} and "No job is running" in client.text("/")
    unchanged = {"If-None-Match": page.headers["ETag"]}
    assert client.ask("/run", run="job", headers=unchanged).status_code == 304
    answer = client.ask("/stop", "POST", run="job").text
    assert answer == "Nothing to stop: the job is interrupted."

    journal = drive(tmp_path / "runs" / "job")
    lease(journal, 0)
    validate(journal, 0, 2, 0.666)
    page = client.text("/run", run="job", headers=unchanged)
    assert "0.666" in page and "Trial 0, cut short" in page and "Trial 0, running" in page
    assert statuses(client) == {"job": "running"}

    journal.kill()
    shutil.rmtree(tmp_path / "runs" / "job")
    other = play(tmp_path / "runs" / "job", trials=3)
    page = client.text("/run", run="job")
    assert f"{other.scores['val/loss']:.4g}" in page and "cut short" not in page


def test_damaged_runs_say_why_and_hide_no_other(tmp_path, serve):
    endings = {"cut": b'{"event": "tri', "zeros": b"\0" * 9, "garbled": b"?\n", "alien": b"[1]\n"}
    for name, ending in endings.items():
        play(tmp_path / name, trials=2)
        with (tmp_path / name / "journal" / "00000001.jsonl").open("ab") as file:
            file.write(ending)
    (tmp_path / "lost").mkdir()
    for name in ("result.json", "orchestrator.log"):
        (tmp_path / "lost" / name).write_text("{}")
    client = serve(tmp_path)
    damaged = dict.fromkeys(["garbled", "alien", "lost"], "damaged")
    assert statuses(client) == {"cut": "finished", "zeros": "finished", **damaged}
    assert "as after a power cut" in client.text("/run", run="zeros")
    assert re.search(r"line \d+, is damaged", client.ask("/run", run="garbled").text)
    for name in damaged:
        assert client.ask("/run", run=name).status_code == 409


def test_a_folder_that_is_a_run_and_a_name_that_is_not_utf8(tmp_path, serve):
    play(tmp_path / "a&b #\udcff", trials=2)
    for root in (tmp_path, tmp_path / "a&b #\udcff"):
        client = serve(root)
        [link] = re.findall(r'href="run\?token=[\w-]+&amp;run=([^"]*)"', client.text("/"))
        assert link == "a%26b+%23%FF"
        assert "Winner" in client.text("/run", run=b"a&b #\xff")


def test_runs_in_an_object_store_are_followed(writable_bucket, serve, drive):
    journal = drive("s3://bucket/runs/group/job")
    lease(journal, 0)
    client = serve("s3://bucket/runs")
    assert statuses(client) == {"group/job": "running"}
    for step in range(1, 5):
        validate(journal, 0, step, 0.875 / step)
        assert f"{0.875 / step:.4g}" in client.text("/run", run="group/job")
    assert "step 4 of 10" in client.text("/trial", run="group/job", trial=0)
    journal.kill()
    assert statuses(client) == {"group/job": "interrupted"}


def test_variants_show_their_means_and_each_seed_its_own_settings(tmp_path, serve):
    variants = {"base": {}, "wide": {"model.hidden_size": 321}}
    play(
        tmp_path / "job",
        lambda t: [1.0 + t.number + t.repeat],
        space={},
        seeds=3,
        variants=variants,
    )
    client = serve(tmp_path)
    page = client.text("/run", run="job")
    assert "2.000 ± 1.000" in page and "3.000 ± 1.000" in page
    settings = client.text("/trial", run="job", trial="1-seed2").partition('id="settings"')[2]
    assert "hidden_size: 321" in settings and "\nseed: 2\n" in settings


def test_of_many_trials_the_best_and_the_latest_are_drawn(tmp_path, serve, monkeypatch):
    monkeypatch.setattr("orchestrator.dashboard.pages._MOST_CURVES", 4)
    play(
        tmp_path / "job", lambda t: [abs(t.number - 3.1)] * 2, trials=9, search="random", asha=False
    )
    curves = serve(tmp_path).text("/run", run="job").partition('id="best"')[0]
    assert set(re.findall(r"<title>Trial (\d+)", curves)) == {"3", "4", "7", "8"}
    assert "4 of 9 trials" in curves
