"""Two nodes with a network of their own each, joined by one cable, as two machines are."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.jobs.project import Project

pytestmark = pytest.mark.ray

# Everything that it starts ends with it, as the first process of its namespace.
APART = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
APART += ["--map-root-user", "sh", "-ec"]
# As on Ubuntu, the host's name leads to a loopback address.
WIRING = """
hostname localhost
unshare --net sleep 600 &
other="nsenter --net=/proc/$!/ns/net"
while [ "$(readlink /proc/$!/ns/net)" = "$(readlink /proc/self/ns/net)" ]; do sleep 0.1; done
ip link add here type veth peer name there netns $!
ip address add 10.9.8.1/24 dev here
$other ip address add 10.9.8.2/24 dev there
for link in lo here; do ip link set $link up; done
for link in lo there; do $other ip link set $link up; done
"""
JOB = """
start="ray start --num-cpus=1 --object-store-memory=200000000 --disable-usage-stats"
$start --head --node-ip-address=10.9.8.1 --include-dashboard=false >&2
$other $start --address=10.9.8.1:6379 --node-ip-address=10.9.8.2 >&2
orchestrator train "$0" --address 10.9.8.1:6379 --out run --json
"""


def test_two_workers_on_two_networks_train_together(tmp_path, empty_mlflow_store):
    if subprocess.run([*APART, WIRING]).returncode:
        pytest.skip("two networks of the test's own need namespaces")
    project = Project(tmp_path / "project", empty_mlflow_store)
    file = project.write(scaling={"workers": 2, "max_failures": 0, "timeout": 60}, tracking=False)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    environment |= {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": "0" * 32,
        "RAY_TMPDIR": "/tmp/apart",
    }
    private = "mkdir -p $RAY_TMPDIR && mount -t tmpfs none $RAY_TMPDIR"
    done = subprocess.run(
        [*APART, private + WIRING + JOB, file],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["best"]["metrics"]["val/rows"] == 40
    assert sorted(start["rank"] for start in project.starts()) == [0, 1]
