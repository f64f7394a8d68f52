"""The mirror against real MLflow stores: SQLite, and a server on loopback."""

import contextlib
import http.server
import os
import select
import shutil
import signal
import socket
import socketserver
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path
from typing import NamedTuple

import pytest
import requests
from mlflow import MlflowClient

from orchestrator import sidecar
from orchestrator.storage import Folder
from orchestrator.tracking.mirror import Mirror
from orchestrator.tracking.store import Store
from orchestrator.tracking.writer import Writer
from tests.runs.record import (
    begin_trial,
    end_trial,
    experiment_of,
    log,
    open_journal,
    record_opening,
)
from tests.sidecars import InThread
from tests.waiting import free_port, wait_for


@pytest.fixture
def uri(tmp_path, empty_mlflow_store):
    shutil.copy(empty_mlflow_store, tmp_path / "mlflow.db")
    return f"sqlite:///{tmp_path}/mlflow.db"


@contextlib.contextmanager
def mirrored(path, uri, status="finished", kind="sweep", **settings):
    journal = open_journal(path, experiment_of(**settings), kind, uri)
    mirror = Mirror(uri, journal, Folder.at(path))
    mirror.poll()

    def tick():
        journal.sync()
        mirror.poll()

    journal.tick = tick
    yield journal
    if status:
        journal.record("closed", status=status, error=None)
    journal.problem = mirror.close()
    journal.close()


def runs_of(uri, name="experiment"):
    client = MlflowClient(uri)
    found = client.search_runs([client.get_experiment_by_name(name).experiment_id])
    assert len({run.info.run_name for run in found}) == len(found)
    return {run.info.run_name: run for run in found}


def steps_of(uri, run, metric="train/loss"):
    return sorted(p.step for p in MlflowClient(uri).get_metric_history(run.info.run_id, metric))


def test_every_ending_has_its_status(tmp_path, uri):
    with mirrored(tmp_path / "job", uri, "interrupted") as journal:
        for number, status in enumerate(["completed", "stopped", "diverged"]):
            begin_trial(journal, number)
            end_trial(journal, number, status)
        begin_trial(journal, 3)
        journal.record("failed", trial="3", error="ValueError: no", cause="code")
        begin_trial(journal, 4)
    runs = runs_of(uri)
    assert {name: run.info.status for name, run in runs.items()} == {
        "job": "KILLED",
        "trial-0": "FINISHED",
        "trial-1": "KILLED",
        "trial-2": "FAILED",
        "trial-3": "FAILED",
        "trial-4": "KILLED",
    }
    assert runs["trial-1"].data.tags["orchestrator.status"] == "stopped"
    defaults = {"optimizer.lr": "0.001", "train.batch_size": "32", "schedule.name": "constant"}
    assert defaults.items() <= runs["trial-0"].data.params.items()


@pytest.mark.parametrize("kind", ["train", "sweep"])
def test_a_job_has_its_owner_and_shows_when_it_waits(tmp_path, uri, monkeypatch, kind):
    def run_in_store():
        journal.sync()
        assert writer.send(last=False).problem is None
        return runs_of(uri)["job"]

    monkeypatch.setattr("orchestrator.tracking.writer._UPDATE_SECONDS", 0)
    with contextlib.closing(open_journal(tmp_path / "job", experiment_of(), kind, uri)) as journal:
        writer = Writer(uri, Folder.at(tmp_path / "job"))
        record_opening(journal, journal.state.settings, planned=1, tracking_uri=uri, owner="b")
        begin_trial(journal, 0)
        runs = [run_in_store()]
        journal.record("waiting", reason="Others come first.", queued=True)
        runs.append(run_in_store())
        journal.record("slots", count=1)
        runs.append(run_in_store())
    shown = [run.data.tags["orchestrator.status"] for run in runs]
    assert shown == ["running", "waiting", "running"]
    assert {run.info.status for run in runs} == {"RUNNING"}
    assert runs[0].info.user_id == runs[0].data.tags["orchestrator.owner"] == "b"


def test_steps_done_twice_are_logged_once_in_the_same_run(tmp_path, uri):
    with mirrored(tmp_path / "job", uri, status=None) as journal:
        begin_trial(journal, 0)
        log(journal, 0, range(1, 9))
    before = runs_of(uri)["trial-0"]
    assert before.info.status == "RUNNING"
    with mirrored(tmp_path / "job", uri, scaling={"workers": 2}) as journal:
        journal.record("leased", trial="0")
        log(journal, 0, range(6, 11))
        end_trial(journal, 0)
    after = runs_of(uri)["trial-0"]
    assert (after.info.run_id, after.info.status) == (before.info.run_id, "FINISHED")
    assert steps_of(uri, after) == list(range(1, 11))


def train_once(path, uri):
    sidecar.take = InThread().take
    with mirrored(path, uri, kind="train") as journal:
        begin_trial(journal, 0)
        log(journal, 0, range(1, 30))
        end_trial(journal, 0)
    sys.exit(journal.problem)


def test_four_processes_share_a_store_that_none_has_created_yet(tmp_path):
    uri = f"sqlite:///{tmp_path}/new store/mlflow.db"
    script = f"""
import gc, multiprocessing, sys
gc.disable()
from orchestrator.tracking.databases import blank_store
from tests.tracking.test_mlflow import train_once
blank_store()  # once for all four, which then start at one moment
fork = multiprocessing.get_context("fork")
processes = [fork.Process(target=train_once, args=(path, {uri!r})) for path in sys.argv[1:]]
for process in processes:
    process.start()
for process in processes:
    process.join()
assert [process.exitcode for process in processes] == [0] * 4
"""
    command = [sys.executable, "-c", script, *(tmp_path / f"job{n}" for n in range(4))]
    subprocess.run(command, cwd=Path(__file__).parents[2], check=True, timeout=200)
    assert sorted(e.name for e in MlflowClient(uri).search_experiments()) == [
        "Default",
        "experiment",
    ]
    runs = runs_of(uri).values()
    assert [(r.info.status, steps_of(uri, r)) for r in runs] == [("FINISHED", [*range(1, 30)])] * 4


def test_names_and_sizes_that_mlflow_forbids_are_made_to_fit(tmp_path, uri):
    client, name = MlflowClient(uri), "it's `ours`"
    client.delete_experiment(client.create_experiment(name))
    model = {"name": "mlp", "prompt": "x" * 10_000, **{f"k{i}(": i for i in range(150)}}
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "experiment.yaml").write_text(model["prompt"])
    with mirrored(tmp_path / "job", uri, name=name, model=model) as journal:
        begin_trial(journal, 0)
        for metric in ["val/acc@1 (%)", "../up", "a//b/", "z" * 300]:
            log(journal, 0, [1], metric)
        log(journal, 0, range(1, 1200))
        end_trial(journal, 0)
    assert journal.problem is None
    runs = runs_of(uri, f"{name}-2")
    assert len(runs["trial-0"].data.metrics) == 5
    assert len(steps_of(uri, runs["trial-0"])) == 1199
    assert runs["trial-0"].data.params["model.k149_"] == "149"
    whole = client.download_artifacts(runs["job"].info.run_id, "experiment.yaml", str(tmp_path))
    assert Path(whole).read_text() == model["prompt"]


class Server(NamedTuple):
    port: int
    uri: str
    """Of the database behind it."""
    artifacts: Path


@pytest.fixture(scope="module")
def server(empty_mlflow_store, tmp_path_factory):
    home = tmp_path_factory.mktemp("server")
    uri = f"sqlite:///{shutil.copy(empty_mlflow_store, home)}"
    port, folder = free_port(), home / "artifacts"
    command = [sys.executable, "-m", "mlflow", "server", "--workers=1", f"--port={port}"]
    command += [f"--backend-store-uri={uri}", f"--artifacts-destination={folder}"]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    process = subprocess.Popen(command, env=environment, start_new_session=True)

    def healthy():
        with contextlib.suppress(OSError):
            return urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=2).status

    try:
        wait_for(healthy)
        yield Server(port, uri, folder)
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextlib.contextmanager
def reachable(server, port):
    """Forwards `port` to the server. Afterwards connections are cut, and new ones refused."""
    cut = threading.Event()

    def forward(client, *_):
        with socket.create_connection(("127.0.0.1", server.port)) as upstream:
            other = {client: upstream, upstream: client}
            while not cut.is_set():
                for ready in select.select(other, [], [], 0.05)[0]:
                    if not (data := ready.recv(1 << 16)):
                        return
                    other[ready].sendall(data)

    class Proxy(socketserver.ThreadingTCPServer):
        allow_reuse_address = True

    with Proxy(("127.0.0.1", port), forward) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.05]).start()
        try:
            yield
        finally:
            cut.set()
            proxy.shutdown()


def test_the_record_is_sent_after_an_outage(tmp_path, server, monkeypatch, sidecars_in_thread):
    monkeypatch.setattr("orchestrator.tracking.mirror._SLOW_ROUND_SECONDS", 0.2)
    monkeypatch.setattr("orchestrator.tracking.writer._UPDATE_SECONDS", 0)
    port, uri = free_port(), server.uri
    address = f"http://127.0.0.1:{port}"
    with mirrored(tmp_path / "job", address) as journal:
        with reachable(server, port):
            begin_trial(journal, 0)
            log(journal, 0, range(1, 5))
            wait_for(lambda: journal.tick() or journal.state.trials["0"].mlflow_run_id)
        log(journal, 0, range(5, 11))
        end_trial(journal, 0)
        begin_trial(journal, 1)
        end_trial(journal, 1, "stopped")
        wait_for(lambda: journal.tick() or any("MLflow" in text for text in journal.state.notices))
    assert journal.problem
    assert runs_of(uri)["trial-0"].info.status == "RUNNING"
    (tmp_path / "job" / "experiment.yaml").write_text("a: 1")
    with reachable(server, port), mirrored(tmp_path / "job", address) as journal:
        pass
    runs = runs_of(uri)
    statuses = {name: run.info.status for name, run in runs.items()}
    assert statuses == {"job": "FINISHED", "trial-0": "FINISHED", "trial-1": "KILLED"}
    assert steps_of(uri, runs["trial-0"]) == list(range(1, 11))
    uploaded = server.artifacts.rglob(f"{runs['job'].info.run_id}/**/*.yaml")
    assert [path.read_text() for path in uploaded] == ["a: 1"]


def test_a_server_that_hangs_holds_up_nothing(tmp_path, monkeypatch, sidecars_in_thread):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"http://127.0.0.1:{silent.getsockname()[1]}"
        with mirrored(tmp_path, address) as journal:
            connection, _ = silent.accept()
            begin_trial(journal, 0)
            log(journal, 0, range(1, 100))
        connection.close()
    assert "timeout" in journal.problem.lower()
    assert len(journal.state.trials["0"].points) == 99


def test_an_artifact_that_is_refused_leaves_no_run_running(
    tmp_path, uri, monkeypatch, sidecars_in_thread
):
    def refuse(*arguments):
        raise OSError("413 Request Entity Too Large")

    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "experiment.yaml").write_text("a: 1")
    with monkeypatch.context() as patch:
        patch.setattr(MlflowClient, "log_artifact", refuse)
        with mirrored(tmp_path / "job", uri) as journal:
            begin_trial(journal, 0)
            end_trial(journal, 0)
    assert "experiment.yaml did not arrive" in journal.problem
    assert [run.info.status for run in runs_of(uri).values()] == ["FINISHED"] * 2
    with mirrored(tmp_path / "job", uri) as journal:
        pass
    assert journal.problem is None
    assert [path.read_text() for path in tmp_path.rglob("mlflow-artifacts/**/*.yaml")] == ["a: 1"]


def test_a_throttling_server_is_waited_for_and_so_is_a_slow_upload(
    tmp_path, server, monkeypatch, sidecars_in_thread
):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "2")
    updates = []

    class Throttle(http.server.BaseHTTPRequestHandler):
        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            updates.extend([time.monotonic()] * self.path.endswith("runs/update"))
            status, answer = 429, b"{}"
            if len(updates) > 2 or not self.path.endswith("runs/update"):
                time.sleep(2.5 * self.path.endswith("experiment.yaml"))
                address = f"http://127.0.0.1:{server.port}{self.path}"
                kind = {"Content-Type": "application/json"}
                response = requests.request(self.command, address, data=body, headers=kind)
                status, answer = response.status_code, response.content
            self.send_response(status)
            self.send_header("Retry-After", "1")
            self.send_header("Content-Length", str(len(answer)))
            self.end_headers()
            self.wfile.write(answer)

        do_GET = do_POST = do_PUT = forward

    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "experiment.yaml").write_text("a: 1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Throttle) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
        address = f"http://127.0.0.1:{proxy.server_port}"
        with mirrored(tmp_path / "job", address, name="slow") as journal:
            begin_trial(journal, 0)
            end_trial(journal, 0)
        proxy.shutdown()
    assert journal.problem is None
    assert [run.info.status for run in runs_of(server.uri, "slow").values()] == ["FINISHED"] * 2
    assert updates[1] - updates[0] >= 1 and updates[2] - updates[1] >= 1


def test_on_databricks_an_experiments_name_is_a_path(uri, monkeypatch):
    monkeypatch.setattr("orchestrator.tracking.store.MlflowClient", lambda _: MlflowClient(uri))
    Store("databricks", "churn", "job")
    assert MlflowClient(uri).get_experiment_by_name("/Shared/churn")
