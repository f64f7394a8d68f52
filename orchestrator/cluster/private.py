"""A Ray of the job's own, which listens on loopback only and ends with this process.

A child process starts it, because Ray reads from the environment, as it is imported, whether to
listen on every interface.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from orchestrator.errors import RunError

PRIVATE_RAY_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which means loopback only, on Linux too
    # Ray Data's passes come seconds apart, and a new process for each would cost more.
    "RAY_idle_worker_killing_time_threshold_ms": "60000",
    "RAY_preload_python_modules": "orchestrator.cluster.quick_imports",
}

_LONGEST_TEMP_DIR = 36
"""Ray puts sockets about 65 characters below it, and on a Mac their paths may have 103 at most."""

_HEAD = """
import json, sys, ray
ray.init("local", include_dashboard=False, log_to_driver=False, logging_level="ERROR",
         **json.loads(sys.argv[1]))
print("address", ray.get_runtime_context().gcs_address, flush=True)
sys.stdin.readline()
ray.shutdown()
"""


def ray_temp_dir() -> Path:
    """Where Ray keeps its files. It heeds TMPDIR on Linux only."""
    system = os.environ.get("TMPDIR") if sys.platform == "linux" else None
    return Path(os.environ.get("RAY_TMPDIR") or system or "/tmp", "ray")


@contextlib.contextmanager
def private_ray(meanwhile: Callable[[], object] = lambda: None, **options: int) -> Iterator[str]:
    """Yields the address to join. `options` go to `ray.init`."""
    environment = os.environ | PRIVATE_RAY_VARIABLES
    if len(bytes(ray_temp_dir())) > _LONGEST_TEMP_DIR:
        environment["RAY_TMPDIR"] = tempfile.mkdtemp(prefix="ray-", dir="/tmp")
    with subprocess.Popen(
        [sys.executable, "-P", "-c", _HEAD, json.dumps(options)],
        env=environment,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        process_group=0,  # Ctrl-C is for the job, which needs Ray for its checkpoints
    ) as head:
        assert head.stdin and head.stdout
        try:
            meanwhile()
            if not (said := next((s for s in head.stdout if s.startswith("address ")), None)):
                raise RunError(f"A private Ray could not be started. See {ray_temp_dir()}.")
            host, _, port = said.split()[1].rpartition(":")
            # For 127.0.0.1, spelt so, `ray.init` would try this machine's outward address.
            yield f"{_SPELLINGS.get(host, host)}:{port}"
        finally:
            _end(head)


def _end(head: subprocess.Popen[str]) -> None:
    """A controller of Ray Train that is shutting down when Ray ends can wait for it for ever."""
    family = psutil.Process(head.pid).children(recursive=True) if head.poll() is None else []
    with contextlib.suppress(BrokenPipeError):
        print(file=head.stdin, flush=True)
    head.wait()
    for process in family:
        with contextlib.suppress(psutil.Error):
            process.kill()


_SPELLINGS = {"127.0.0.1": "[::ffff:127.0.0.1]", "[::1]": "[0::1]"}
