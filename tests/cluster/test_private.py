"""The private Ray, on a machine that has an outward address."""

import json
import subprocess
import sys

import psutil
import pytest

from tests.waiting import wait_for

pytestmark = pytest.mark.ray

OWN_NETWORK = ["unshare", "--net", "--map-root-user", "sh", "-ec"]
# Its other end leads nowhere.
OUTWARD = """
ip link add out type veth peer name nowhere
ip address add 10.9.9.2/24 dev out
for link in lo out nowhere; do ip link set $link up; done
ip route add default via 10.9.9.1
"""
JOB = """
import json, os, signal, psutil, ray
outward = ray.util.get_node_ip_address()
from orchestrator.cluster.connect import connect

with connect(None, lambda text: None):
    assert ray.get(ray.remote(lambda: 7).remote()) == 7
    hosts = {c.laddr.ip for c in psutil.net_connections("tcp") if c.status == "LISTEN"}
    family = psutil.Process().children(recursive=True)
    core = [p.pid for p in family if p.name() in ("gcs_server", "raylet")]
    print(json.dumps([outward, sorted(hosts), core]), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def test_it_listens_on_loopback_alone_and_ends_when_its_driver_is_killed(tmp_path):
    if subprocess.run([*OWN_NETWORK, OUTWARD]).returncode:
        pytest.skip("an outward address of the test's own needs a network namespace")
    with (tmp_path / "said").open("w") as said:
        command = [*OWN_NETWORK, f'{OUTWARD}exec "$0" -c "$1"', sys.executable, JOB]
        subprocess.run(command, stdout=said, timeout=240)

    outward, hosts, core = json.loads((tmp_path / "said").read_text().splitlines()[-1])

    assert outward == "10.9.9.2"
    assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}
    assert len(core) == 2
    wait_for(lambda: not any(map(psutil.pid_exists, core)), 60)


COLLECTING = """
import gc, threading, time, ray
from orchestrator.cluster.connect import connect

def litter(streams):
    while streams:
        cycle = [streams.pop()]
        cycle.append(cycle)
        del cycle
        _ = [[] for _ in range(2 * gc.get_threshold()[0])]
        time.sleep(0.003)

@ray.remote(resources={"nowhere": 1})
def stream():
    yield

with connect("local", lambda text: None):
    streams = [stream.remote() for _ in range(500)]
    threading.Thread(target=litter, args=[streams], daemon=True).start()
assert gc.isenabled()
"""


def test_a_thread_that_collects_garbage_while_ray_is_left_does_not_end_the_process():
    assert subprocess.run([sys.executable, "-c", COLLECTING], timeout=240).returncode == 0
