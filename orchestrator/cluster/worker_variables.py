"""How Ray's processes start: their command, the settings meant for Ray alone, and their GPUs."""

import contextlib
import importlib.util
import os
import shlex
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from orchestrator.environment import NO_GPUS
from orchestrator.forking import client

PRIVATE_RAY_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # which means loopback only, on Linux too
    # Ray Data's passes come seconds apart, and a new process for each would cost more.
    "RAY_idle_worker_killing_time_threshold_ms": "60000",
    # These would not be forks, and so would never be used.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_niceness": "0",  # or the trials would give way to MLflow and the baselines
    # These are for Ray's dashboard, which a private Ray does not have.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_event_stats": "0",
}
TRAIN_VARIABLES = {
    # The resources were free a moment ago. If they have gone, the pool waits for them again.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "10",
    # How soon `fit` notices that its workers have ended.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # one more process for each slot
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_TRAIN_METRICS_ENABLED": "0",
}
"""`fit` reads them from the environment."""

_PY_EXECUTABLE = """\
if [ -x {python} ] && [ -f {client} ] && [ -f {ray} ]; then
  exec {python} -I -S {client} {token} "$@"
fi
for word; do case $word in */lib/python*) own=${{word%/lib/python*}}/bin/python; break;; esac; done
case $VIRTUAL_ENV in */runtime_resources/*) own=$VIRTUAL_ENV/bin/python;; esac
[ -x "$own" ] || own=python3
exec "$own" "$@"
"""
"""A node on which things are installed elsewhere runs the Python that its own Ray belongs to, or
that of the environment which Ray has made there for `submit --pip`."""


def py_executable(token: str) -> str:
    """Return the `py_executable` for Ray. With an empty token, processes start as usual."""
    ray = importlib.util.find_spec("ray")
    assert ray is not None and ray.origin is not None
    parts = {"python": sys.executable, "client": client.__file__, "ray": ray.origin, "token": token}
    script = _PY_EXECUTABLE.format(**{name: shlex.quote(text) for name, text in parts.items()})
    return f"sh -c {shlex.quote(script)} sh"


def setup_hook(changes: Mapping[str, str | None]) -> Callable[[], None]:
    """Return a hook that gives each of a job's Ray processes this one's directory and umask.

    `changes` make the environment of a shared Ray this process's. None removes a variable.
    """
    directory = Path.cwd()
    umask = client.current_umask()

    def adopt_drivers_environment() -> None:
        with contextlib.suppress(OSError):
            os.chdir(directory)
        os.umask(umask)
        for name, value in changes.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        time.tzset()
        tempfile.tempdir = None

    return adopt_drivers_environment


def show_booked_gpus(has_gpu: bool) -> None:
    """Call this before any use of a GPU, since its runtime reads the variables only once."""
    if not has_gpu:
        os.environ.update(NO_GPUS)
    elif os.environ.get("HIP_VISIBLE_DEVICES") and os.environ.get("CUDA_VISIBLE_DEVICES"):
        # Ray Train lists a trial's GPUs in CUDA's variable and picks a device by its place there,
        # but AMD's runtime prefers its own, in which Ray has named this worker's GPU alone.
        os.environ["HIP_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"]


def forget_ray_settings() -> None:
    """Remove Ray's variables. It has read them by now, and they are not for the user's code."""
    for name in (*PRIVATE_RAY_VARIABLES, *TRAIN_VARIABLES):
        os.environ.pop(name, None)
