"""Ray's Jobs client against a dashboard on loopback that fails."""

import http.server
import json
import threading

import pytest
import ray

from orchestrator.errors import InputError, RunError
from orchestrator.jobs.submission.client import Jobs

JOB = "orchestrator-a404bcdef0"


@pytest.mark.parametrize(
    ("status", "error", "text"), [(404, InputError, "has no job"), (500, RunError, "code 500")]
)
def test_only_the_status_says_that_a_job_is_missing(status, error, text, monkeypatch):
    class Dashboard(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if self.path != "/api/version":
                self.send_error(status, explain=f"Cannot read {JOB}.")
                return
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"ray_version": ray.__version__}).encode())

    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):  # The client would remove them for good.
        monkeypatch.delenv(name, raising=False)
    with http.server.HTTPServer(("127.0.0.1", 0), Dashboard) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        with pytest.raises(error, match=text):
            Jobs(f"127.0.0.1:{server.server_port}").status(JOB)
        server.shutdown()
