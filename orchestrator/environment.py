"""This package's version, the machine under it, and the variables that configure its libraries."""

import contextlib
import logging
import os
import platform
import re
import site
import sysconfig
from collections.abc import Iterator, Mapping
from typing import Any

VERSION = "0.2.0"
LIBRARY_FOLDERS = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
_PACKAGES_FOLDER = re.compile(r"/(site|dist)-packages(/|$)")

USE_WSL = (
    "orchestrator runs on Linux and macOS, so on Windows please install it in WSL: "
    "https://learn.microsoft.com/windows/wsl/install"
)

NO_GPUS = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "", "ROCR_VISIBLE_DEVICES": ""}
"""These hide the GPUs from a process that has reserved none. Ray would leave them all visible."""
_APPLE_CHIP = re.compile(r"accelerator_type:M\d(-Pro|-Max|-Ultra)?")
"""Apple's chips have one digit, whereas M10, M40 and M60 are NVIDIA's."""

_DEFAULTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    # Under `uv run` Ray would build the workers a new environment from a copy of the project.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


def set_defaults() -> None:
    """Set the variables that libraries read on import, unless the user has set them."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    # Slurm names a job's AMD GPUs in ROCR's variable, and `import ray` raises unless HIP's is set
    # too. That one counts among the GPUs that ROCR's has left.
    if (listed := os.environ.get("ROCR_VISIBLE_DEVICES")) is not None:
        count = len(listed.split(",")) if listed else 0
        os.environ.setdefault("HIP_VISIBLE_DEVICES", ",".join(map(str, range(count))))


def usable_resources(node: Mapping[str, Any]) -> dict[str, float]:
    """Return the resources of an entry of `ray.nodes()`, without Apple's non-CUDA GPU."""
    resources: dict[str, float] = dict(node["Resources"])
    types = [name for name in resources if name.startswith("accelerator_type:")]
    # Ray names the type after the chip, if it can make that out.
    if types:
        is_apple = any(_APPLE_CHIP.fullmatch(name) for name in types)
    else:
        is_apple = platform.system() == "Darwin"
    if is_apple:
        resources.pop("GPU", None)
    return resources


def in_batch_job() -> bool:
    """Whether Slurm, PBS or LSF runs this process."""
    return any(name in os.environ for name in ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"))


def is_installed(path: str) -> bool:
    """Whether a file or folder belongs to Python or to an installed library."""
    return path.startswith(LIBRARY_FOLDERS) or bool(_PACKAGES_FOLDER.search(path))


def is_posix() -> bool:
    """Whether the system has the file locks that a job needs. Windows has not."""
    try:
        import fcntl  # noqa: F401
    except ImportError:
        return False
    return True


@contextlib.contextmanager
def variables(**values: str) -> Iterator[None]:
    """Set variables for the block alone, so that the caller's own use of Ray is unaffected."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextlib.contextmanager
def log_level(name: str, level: int) -> Iterator[None]:
    logger = logging.getLogger(name)
    before = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(before)
