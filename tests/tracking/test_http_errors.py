"""The kinds of failure, as MLflow's real client raises them against servers on loopback."""

import http.server
import socket
import threading

import pytest
import requests
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from requests.adapters import HTTPAdapter, Retry

from orchestrator.tracking.http_errors import is_outage, is_throttled, is_timeout


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_FACTOR", "0")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_BACKOFF_JITTER", "0")
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "1")


def kinds_of_failure_at(port):
    with pytest.raises(MlflowException) as raised:
        MlflowClient(f"http://127.0.0.1:{port}").get_experiment_by_name("churn")
    return {test for test in (is_outage, is_throttled, is_timeout) if test(raised.value)}


@pytest.mark.parametrize("status", [403, 429, 503])
def test_the_status_decides_and_not_the_text_of_the_answer(status):
    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status, explain="timeout, code 429")

    with http.server.HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        found = kinds_of_failure_at(server.server_port)
        server.shutdown()
    assert (is_throttled in found) == (status == 429)
    assert is_timeout not in found
    if status == 403:  # Whether the others end as an outage depends on how MLflow retries.
        assert is_outage not in found


def test_throttling_is_recognised_when_the_retries_run_out():
    class Throttling(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(429)

    with (
        http.server.HTTPServer(("127.0.0.1", 0), Throttling) as server,
        requests.Session() as session,
    ):
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        session.mount("http://", HTTPAdapter(max_retries=Retry(1, status_forcelist=[429])))
        with pytest.raises(requests.exceptions.RetryError) as raised:
            session.get(f"http://127.0.0.1:{server.server_port}", timeout=10)
        server.shutdown()
    assert is_throttled(raised.value) and is_outage(raised.value)


def test_a_silent_server_times_out_and_a_closed_port_does_not():
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        port = server.getsockname()[1]
        assert kinds_of_failure_at(port) == {is_outage}
        server.listen()
        assert kinds_of_failure_at(port) == {is_outage, is_timeout}
