import contextlib
import threading
from urllib.parse import parse_qs, urlsplit

import pytest
import requests

from orchestrator.dashboard.server import Dashboard
from orchestrator.runs import lock
from orchestrator.storage import Folder
from tests.runs.record import experiment_of, open_journal


class Client:
    def __init__(self, address):
        self.address, self.origin = address, address.partition("/?")[0]
        [self.token] = parse_qs(urlsplit(address).query)["token"]
        self._session = requests.Session()
        self._session.trust_env = False  # No proxy.

    def ask(self, path, method="GET", headers=None, **parameters):
        query = {"token": self.token} | parameters
        return self._session.request(method, self.origin + path, params=query, headers=headers)

    def text(self, path, **parameters):
        response = self.ask(path, **parameters)
        assert response.status_code == 200, response.text[-600:]
        return response.text.partition("<main>")[2].partition("</main>")[0]


@pytest.fixture
def serve(monkeypatch):
    """Starts a dashboard in a thread. Each request for the list of runs waits for a new scan."""
    for name in ("_DISK_SCAN_SECONDS", "_STORE_SCAN_SECONDS", "_REST_PER_SCAN"):
        monkeypatch.setattr(f"orchestrator.dashboard.catalog.{name}", 0)
    monkeypatch.setattr("orchestrator.dashboard.catalog._PATIENCE_SECONDS", 60)
    with contextlib.ExitStack() as stack:

        def serve(root):
            dashboard = Dashboard(Folder.at(root), port=0)
            thread = threading.Thread(target=dashboard.serve)
            thread.start()
            stack.callback(thread.join)
            stack.callback(dashboard.close)
            return Client(dashboard.address)

        yield serve


@pytest.fixture
def drive():
    """Holds a run's lock as a driver does, and gives its journal. `journal.kill()` lets go."""
    with contextlib.ExitStack() as stack:

        def drive(path, kind="sweep", **settings):
            held = stack.enter_context(contextlib.ExitStack())
            held.enter_context(lock.drive(Folder.at(path)))
            journal = open_journal(path, experiment_of(**settings), kind)
            held.callback(journal.close)
            journal.kill = held.close
            return journal

        yield drive
