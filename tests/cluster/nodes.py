"""A cluster of `ray start` nodes on loopback addresses, and an S3 server beside it."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
from pyarrow import fs

from tests.waiting import free_port, wait_for

BIN = Path(sys.executable).parent


def listens(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True


class Nodes:
    """Each node has one CPU and one logical GPU, which no trial can really use."""

    def __init__(self):
        self.temp = Path(tempfile.mkdtemp(prefix="n", dir="/tmp"))
        self.port, self.s3_port, dashboard = free_port(), free_port(), free_port()
        self.dashboard = f"http://127.0.0.1:{dashboard}"
        self.environment = os.environ | {
            "RAY_TMPDIR": str(self.temp),
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_health_check_period_ms": "1000",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.processes = {}
        self._spawn("s3", BIN / "moto_server", "-H", "127.0.0.1", "-p", self.s3_port)
        self.add(2, "--head", f"--port={self.port}", f"--dashboard-port={dashboard}")
        wait_for(lambda: listens(dashboard) and listens(self.s3_port), 240)
        options = {"access_key": "test", "secret_key": "test", "region": "us-east-1"}
        options |= {"endpoint_override": f"http://127.0.0.1:{self.s3_port}"}
        fs.S3FileSystem(allow_bucket_creation=True, **options).create_dir("bucket")

    def s3(self, path):
        options = f"endpoint_override=127.0.0.1:{self.s3_port}&scheme=http&region=us-east-1"
        return f"s3://bucket/{path}?{options}"

    def add(self, number, *options, hide=None):
        """The node 127.0.0.<number>. With `hide`, that folder is empty for it."""
        options = options or [f"--address=127.0.0.2:{self.port}"]
        command = [BIN / "ray", "start", "--block", f"--node-ip-address=127.0.0.{number}", *options]
        command += ["--num-cpus=1", "--num-gpus=1", "--object-store-memory=200000000"]
        command += [f"--dashboard-agent-listen-port={free_port()}", "--disable-usage-stats"]
        command += [f"--min-worker-port={number}1000", f"--max-worker-port={number}1999"]
        if hide:
            mount = 'mount -t tmpfs none "$0" && exec "$@"'
            command = ["unshare", "--mount", "--map-root-user", "sh", "-c", mount, hide, *command]
        self._spawn(number, *command)
        wait_for(lambda: "runtime started" in (self.temp / f"{number}.log").read_text(), 240)

    def kill(self, name):
        process = self.processes.pop(name)
        for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()

    def close(self):
        for name in list(self.processes):
            self.kill(name)
        shutil.rmtree(self.temp, ignore_errors=True)

    def start(self, *arguments, **environment):
        return subprocess.Popen(
            [BIN / "orchestrator", *map(str, arguments)],
            env=self.environment | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run(self, *arguments, code=0, **environment):
        """Returns stdout and stderr."""
        process = self.start(*arguments, **environment)
        try:
            said = process.communicate(timeout=280)
        finally:
            process.kill()
        assert process.returncode == code, said
        assert self.environment["RAY_AUTH_TOKEN"] not in "".join(said)
        return said

    def _spawn(self, name, *command):
        with (self.temp / f"{name}.log").open("w") as log:
            self.processes[name] = subprocess.Popen(
                list(map(str, command)), env=self.environment, stdout=log, stderr=log, cwd=self.temp
            )
