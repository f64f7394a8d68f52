"""A cluster of `ray start` nodes on loopback addresses, and an S3 server beside it."""

import contextlib
import json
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
from ray.autoscaler._private.fake_multi_node import node_provider

from tests.waiting import free_port, wait_for

BIN = Path(sys.executable).parent


def listens(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), 1):
        return True


class Nodes:
    """Each node has one CPU and one logical GPU, which no trial can really use."""

    def __init__(self):
        self.temp = Path(tempfile.mkdtemp(prefix="n", dir="/tmp"))
        self.port, self.s3_port, self._dashboard_port = free_port(), free_port(), free_port()
        self.dashboard = f"http://127.0.0.1:{self._dashboard_port}"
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

    def add_head_and_s3(self):
        dashboard = self._dashboard_port
        self._spawn("s3", BIN / "moto_server", "-H", "127.0.0.1", "-p", self.s3_port)
        self.add(2, "--head", f"--port={self.port}", f"--dashboard-port={dashboard}")
        wait_for(lambda: listens(dashboard) and listens(self.s3_port))
        options = {"access_key": "test", "secret_key": "test", "region": "us-east-1"}
        options |= {"endpoint_override": f"http://127.0.0.1:{self.s3_port}"}
        fs.S3FileSystem(allow_bucket_creation=True, **options).create_dir("bucket")

    def add_autoscaling_head(self, most_nodes):
        """It has no CPU. Ray's autoscaler starts the other nodes, as processes on this machine."""
        # As an external provider, because Ray's wheel lacks the defaults of `fake_multinode`.
        provider = {"type": "external", "module": f"{node_provider.__name__}.FakeMultiNodeProvider"}
        provider |= {"gcs_address": f"127.0.0.2:{self.port}"}
        provider |= {"head_node_id": node_provider.FAKE_HEAD_NODE_ID, "launch_multiple": True}
        provider |= {"use_node_id_as_ip": True, "disable_node_updaters": True}
        worker = {"CPU": 1, "GPU": 1, "object_store_memory": 100_000_000}
        kinds = {
            "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
            "small": {"resources": worker, "node_config": {}, "max_workers": most_nodes},
        }
        kinds["small"]["min_workers"] = 0
        config = {"cluster_name": "test", "provider": provider, "available_node_types": kinds}
        config |= {"head_node_type": "ray.head.default", "max_workers": most_nodes}
        config |= {"idle_timeout_minutes": 0.15, "upscaling_speed": 1.0, "auth": {}, "docker": {}}
        config |= {"file_mounts": {}, "cluster_synced_files": []}
        for step in ("initialization", "setup", "head_setup", "worker_setup", "worker_start_ray"):
            config[f"{step}_commands"] = []
        (self.temp / "cluster.json").write_text(json.dumps(config))
        plain = self.environment
        self.environment = plain | {
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": "1",  # as under `ray up` and KubeRay
            "RAY_CLOUD_INSTANCE_ID": node_provider.FAKE_HEAD_NODE_ID,
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        }
        options = ["--head", f"--port={self.port}", "--include-dashboard=false"]
        self.add(2, *options, f"--autoscaling-config={self.temp}/cluster.json", size=0)
        self.environment = plain

    def raylets(self):
        count = 0
        for member in psutil.Process(self.processes[2].pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                count += member.name() == "raylet" and member.status() != "zombie"
        return count

    def s3(self, path):
        options = f"endpoint_override=127.0.0.1:{self.s3_port}&scheme=http&region=us-east-1"
        return f"s3://bucket/{path}?{options}"

    def add(self, number, *options, hide=None, size=1):
        """The node 127.0.0.<number>. With `hide`, that folder is empty for it."""
        options = options or [f"--address=127.0.0.2:{self.port}"]
        command = [BIN / "ray", "start", "--block", f"--node-ip-address=127.0.0.{number}", *options]
        command += [f"--num-cpus={size}", f"--num-gpus={size}", "--object-store-memory=200000000"]
        command += ["--include-log-monitor=false"]
        command += [f"--dashboard-agent-listen-port={free_port()}", "--disable-usage-stats"]
        # Below the range that the system hands out by itself.
        command += [f"--min-worker-port=2{number}000", f"--max-worker-port=2{number}999"]
        if hide:
            mount = 'mount -t tmpfs none "$0" && exec "$@"'
            command = ["unshare", "--mount", "--map-root-user", "sh", "-c", mount, hide, *command]
        self._spawn(number, *command)
        log, process = self.temp / f"{number}.log", self.processes[number]
        wait_for(lambda: "runtime started" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()[-3000:]

    def kill(self, name):
        process = self.processes.pop(name)
        root = psutil.Process(process.pid) if process.poll() is None else None
        for member in [root, *root.children(True)] if root else ():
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
        environment = self.environment | {"RAY_AUTH_MODE": "token"}  # Ray 2.59's nodes need it
        with (self.temp / f"{name}.log").open("w") as log:
            self.processes[name] = subprocess.Popen(
                list(map(str, command)), env=environment, stdout=log, stderr=log, cwd=self.temp
            )
