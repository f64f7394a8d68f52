"""The record of what `orchestrator up` has started, and whether this process can use that."""

import contextlib
import hashlib
import json
import os
import re
import site
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from orchestrator.cluster.private import fork_server, ray_temp_dir
from orchestrator.errors import RunError
from orchestrator.storage import drafting
from orchestrator.usercode.package_files import own_files

_READ_AT_START = re.compile(
    r"(PYTHON(?!UNBUFFERED|DONTWRITE|BREAKPOINT|IOENCODING)|LD_|DYLD_|MALLOC_|OMP_|MKL_|OPENBLAS_"
    r"|KMP_(?!DUPLICATE_LIB_OK|INIT_AT_FORK)"
    r"|ATEN_|ONEDNN_|DNNL_|CUDA_|CUBLAS_|NVIDIA_|NCCL_|GLOO_|PYTORCH_|TRITON_|RAY_AUTH"
    r"|HIP_|ROCR_|HSA_"
    r"|TORCH(?!INDUCTOR_CACHE_DIR|_HOME)|AWS_|GOOGLE_|AZURE_|ARROW_|HADOOP_)"
)
"""By the interpreter, by torch, or by the tasks that read the data. The exceptions are set
by importing scikit-learn or torch, or are read later."""
_OF_A_RANK = {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "NODE_RANK"}


def folder() -> Path:
    """This user's alone, since it says where jobs send their code and their environment."""
    own = ray_temp_dir().with_name(f"orchestrator-{os.getuid()}")
    own.mkdir(0o700, parents=True, exist_ok=True)
    if (status := own.lstat()).st_uid != os.getuid() or status.st_mode & 0o077:
        raise RunError(f"{own} is open to other users. Remove it.")
    return own


@dataclass(frozen=True)
class Standby:
    address: str
    fork_token: str
    raylet: int
    """Its process id."""
    slots: int | None
    """The most trials that a job may run at once."""
    pid: int
    born: float
    installation: list[str | int]
    environment: dict[str, str]
    """Of the keeper, and so of every process of its Ray. As digests, since it may hold secrets."""

    @classmethod
    def of_this_process(
        cls,
        address: str,
        fork_token: str,
        raylet: int,
        slots: int | None,
        environment: dict[str, str],
    ) -> "Standby":
        itself = psutil.Process()
        born, digests = itself.create_time(), _digests(environment)
        return cls(address, fork_token, raylet, slots, itself.pid, born, _installation(), digests)

    @classmethod
    def running(cls) -> "Standby | None":
        with contextlib.suppress(OSError, ValueError, TypeError, RunError, psutil.Error):
            found = cls(**json.loads((folder() / "up.json").read_text()))
            process = psutil.Process(found.pid)
            if abs(process.create_time() - found.born) < 2 and process.status() != "zombie":
                return found
        return None

    def publish(self) -> None:
        with drafting(folder() / "up.json") as draft:
            draft.write_text(json.dumps(asdict(self)))

    def withdraw(self) -> None:
        (folder() / "up.json").unlink(missing_ok=True)

    def mismatch(self) -> str | None:
        """Why its workers would not do what new ones would."""
        if self.installation != _installation():
            return "it runs another Python, or packages have changed since"
        differing = sorted(filter(_READ_AT_START.match, self.changes()))
        return f"it was started with another {differing[0]}" if differing else None

    def changes(self) -> dict[str, str | None]:
        """What makes its environment this process's. None is for a variable to remove."""
        own = _digests(os.environ)
        names = {*self.environment, *own} - _OF_A_RANK
        return {n: os.environ.get(n) for n in names if own.get(n) != self.environment.get(n)}


def early_fork_server(address: str | None) -> contextlib.AbstractContextManager[object]:
    """For a job that will most likely start a private Ray. It imports while the job is checked."""
    named = address or os.environ.get("RAY_ADDRESS")
    connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    private = named == "local" or not (named or Standby.running())
    return fork_server() if private and not connected else contextlib.nullcontext()


def _digests(variables: Mapping[str, str]) -> dict[str, str]:
    return {k: hashlib.sha256(os.fsencode(f"{k}={v}")).hexdigest() for k, v in variables.items()}


def _installation() -> list[str | int]:
    ours = own_files().values()
    places = [*ours, *(Path(place) for place in site.getsitepackages() if Path(place).is_dir())]
    return [sys.prefix, str(min(ours)), max(place.stat().st_mtime_ns for place in places)]
