"""Python processes that a fork server starts, asked for as Ray does."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import uuid
from pathlib import Path

import psutil
import pytest

from orchestrator.cluster.private import is_running
from orchestrator.cluster.worker_variables import (
    PRIVATE_RAY_VARIABLES,
    TRAIN_VARIABLES,
    py_executable,
)
from orchestrator.environment import NO_GPUS
from orchestrator.forking import client
from orchestrator.forking.owner import ForkServer
from tests.waiting import wait_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux forks them.")

TELLING = """
import json, os, sys
import mine
seen = {"words": sys.argv[1:], "directory": os.getcwd(), "mood": os.getenv("MOOD"), "mine": mine.X}
print(json.dumps(seen | {"forked": "torch" in sys.modules, "heard": sys.stdin.read()}))
sys.exit(3)
"""
HANGING = """
import ctypes, os, subprocess
helper = subprocess.Popen(["sleep", "1000"], start_new_session=True)
print(os.getpid(), helper.pid, flush=True)
ctypes.PyDLL(None).sleep(1000)  # with the GIL
"""


@pytest.fixture(scope="module")
def server():
    with contextlib.closing(ForkServer(dict(os.environ), client.RAY_IMPORTS)) as server:
        yield server


def start(token, script, *words, command=py_executable, **variables):
    line = f"exec {command(token)} {shlex.join([str(script), *words])}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    environment = os.environ | variables
    return subprocess.Popen(["bash", "-c", line], cwd=script.parent, env=environment, **pipes)


def tell(folder, token, number=1, **how):
    (folder / "tell.py").write_text(TELLING)
    (folder / "mine.py").write_text(f"X = {number}")
    process = start(token, folder / "tell.py", "two words", "$(x)", **how)
    return json.loads(process.communicate("hello")[0]) | {"code": process.returncode}


def test_a_fork_is_as_a_new_process_and_never_has_stale_code(server, tmp_path):
    expected = {"words": ["two words", "$(x)"], "directory": str(tmp_path), "heard": "hello"}
    expected |= {"code": 3, "forked": True, "mood": "calm", "mine": 1}
    assert tell(tmp_path, server.token, MOOD="calm") == expected
    assert tell(tmp_path, server.token, 22) == expected | {"mood": None, "mine": 22}
    assert tell(tmp_path, "", 333, MOOD="calm") == expected | {"forked": False, "mine": 333}


def test_forks_draw_different_ids_from_ray(server, tmp_path):
    (tmp_path / "draw.py").write_text("import ray; print(ray.ObjectRef.from_random().hex())")
    first, second = (start(server.token, tmp_path / "draw.py").communicate()[0] for _ in range(2))
    assert first and second and first != second


def test_a_fork_may_open_as_many_files_as_its_client(server, tmp_path):
    (tmp_path / "limit.py").write_text("import os; print(os.sysconf('SC_OPEN_MAX'))")
    lowered = f"bash -c 'ulimit -Sn 777; exec \"$@\"' bash {py_executable(server.token)}"
    process = start(server.token, tmp_path / "limit.py", command=lambda _: lowered)
    assert process.communicate()[0] == "777\n"


def test_a_folder_that_others_can_enter_is_not_used(tmp_path):
    token = uuid.uuid4().hex
    folder = Path(client.address_for(token, {})).parent
    folder.mkdir(0o755)
    folder.chmod(0o755)
    try:
        assert not tell(tmp_path, token)["forked"]
    finally:
        folder.rmdir()


def test_a_script_has_the_same_server_as_the_private_ray_that_runs_it():
    assert client.address_for("token", PRIVATE_RAY_VARIABLES | TRAIN_VARIABLES) == (
        client.address_for("token", NO_GPUS | {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"})
    )


def test_a_node_with_another_installation_starts_its_own_python(server, tmp_path):
    def elsewhere(token):
        return py_executable(token).replace(client.__file__, "/nowhere/client.py")

    own = tmp_path / "env" / "lib" / "python3.11"
    own.mkdir(parents=True)
    (tmp_path / "env" / "bin").mkdir()
    (tmp_path / "env" / "bin" / "python").symlink_to(sys.executable)
    assert not tell(own, server.token, command=elsewhere, PATH="/bin:/usr/bin")["forked"]


def test_a_variable_that_is_read_at_start_up_calls_for_another_server():
    def address(**variables):
        return client.address_for("token", {"HOME": "/"} | variables)

    assert address() == address(MOOD="calm", RAY_JOB_ID="01", OMP_NUM_THREADS="4")
    read_at_start = ["PYTHONPATH", "LD_LIBRARY_PATH", "OMP_PROC_BIND", "RAY_AUTH_MODE"]
    assert len({address(), *(address(**{name: "1"}) for name in read_at_start)}) == 5


def test_a_killed_client_takes_its_hung_fork_and_all_that_this_started(server, tmp_path):
    (tmp_path / "hang.py").write_text(HANGING)
    with start(server.token, tmp_path / "hang.py") as process:
        family = [psutil.Process(int(pid)) for pid in process.stdout.readline().split()]
        family.append(family[0].parent())
        process.kill()
    wait_for(lambda: not any(map(is_running, family)), 10)


def test_a_server_ends_with_its_owner(tmp_path):
    script = """
import os, signal
from orchestrator.forking.owner import ForkServer
import psutil
print(ForkServer(dict(os.environ)).address, psutil.Process().children()[0].pid, flush=True)
os.kill(os.getpid(), signal.SIGKILL)
"""
    said = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    address, pid = said.split()
    wait_for(lambda: not Path(address).parent.exists(), 10)
    with contextlib.suppress(psutil.NoSuchProcess):
        server = psutil.Process(int(pid))
        wait_for(lambda: not is_running(server), 10)
