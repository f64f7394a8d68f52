"""The parts of a slot that run in Ray Train's controller, below its public API.

Each slot's controller is a process that imports this, so torch is imported only on the workers.
"""

import gc
import os
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from ray.train._internal.utils import get_address_and_port
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.execution.callback import ControllerCallback, WorkerGroupCallback
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2._internal.execution.worker_group import state as group_state
from ray.train.v2._internal.execution.worker_group import worker_group as groups

from orchestrator.cluster import internals


class NoHelpers(ControllerCallback, WorkerGroupCallback):
    """Does without Ray Train's actors for datasets and for `report`, a process each."""

    def after_controller_start(self, train_run_context: Any) -> None:
        absent = SimpleNamespace(remote=lambda **arguments: "unused")
        vars(groups)["SynchronizationActor"] = SimpleNamespace(options=lambda **_: absent)
        vars(group_state)["_shutdown_sync_actor"] = lambda actor: None

    def before_init_train_context(self, workers: list[Any]) -> dict[str, list[Any]]:
        return {"dataset_shard_provider": [None] * len(workers)}


class PlacementGroupOnly(FixedScalingPolicy):
    """Files no second request with the autoscaler, which would outlive a cancelled slot."""

    def _send_resource_request(self) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass

    def _cancel_resource_request(self) -> None:
        pass


@dataclass
class GroupConfig(BackendConfig):
    backend: str
    timeout_s: int
    loopback: bool

    @property
    def backend_cls(self) -> type[Backend]:
        return _GroupBackend


class _GroupBackend(Backend):
    """Ray's own steps for a torch process group, with a choice of where the ranks meet."""

    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        if backend_config.loopback:
            # Through a file, because torch's TCP store listens on every interface.
            meeting = Path(internals.session_folder(), f"group-{uuid.uuid4().hex}").as_uri()
        else:
            host, port = worker_group.execute_single(0, get_address_and_port)
            meeting = f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
        worker_group.execute(_load)  # so that no rank's imports count against the timeout
        worker_group.execute(_meet, meeting, backend_config)


def _load() -> None:
    """The libraries are here to stay, so no collection need look at them, now or later."""
    gc.disable()
    import torch._dynamo  # noqa: F401  (the first optimizer would import it)
    from ray.train.torch.config import _set_torch_distributed_env_vars

    gc.freeze()
    gc.enable()
    _set_torch_distributed_env_vars()


def _meet(meeting: str, config: GroupConfig) -> None:
    import torch
    from ray.train.torch.config import _setup_torch_process_group

    if config.loopback:
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo0" if sys.platform == "darwin" else "lo")
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    # With both, CPU tensors work too, as `train.device: cpu` on a worker with a GPU needs.
    on_gpu = config.backend == "nccl" and torch.cuda.is_available()
    backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
    _setup_torch_process_group(backend, rank, size, meeting, config.timeout_s)
