"""A TorchTrainer that starts in the background, with few processes, and can be cancelled.

`fit()` blocks and hides its controller, so this file reaches below Ray Train's public API.
The controller imports it, which is why torch is imported only in what runs on the workers.
"""

import os
import sys
import uuid
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import ray.train
from ray.exceptions import RayError
from ray.train._internal.utils import get_address_and_port
from ray.train.backend import Backend, BackendConfig
from ray.train.v2._internal.callbacks import AcceleratorSetupCallback, BackendSetupCallback
from ray.train.v2._internal.constants import get_env_vars_to_propagate
from ray.train.v2._internal.execution.callback import WorkerGroupCallback
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2.api.config import RunConfig, ScalingConfig
from ray.train.v2.torch.torch_trainer import TorchTrainer

from orchestrator.cluster import internals
from orchestrator.cluster.messages import WorkerSetup
from orchestrator.cluster.resources import Shape

_CONTROLLER_SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    # A slot waits for its resources until it is cancelled, so an autoscaler sees steady demand.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "1000000",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",
}


class SlotTrainer(TorchTrainer):
    """`fit()` returns at once, and `ended` becomes ready if the workers ever stop."""

    scaling_config: Any

    def __init__(self, setup: WorkerSetup, shape: Shape, timeout: float, private: bool) -> None:
        def train_loop_per_worker() -> None:
            from ray.train.torch.config import TorchConfigContextManager

            from orchestrator.cluster.worker import serve

            with TorchConfigContextManager():  # selects this worker's GPU
                serve(setup)

        group: Any = _GroupConfig("nccl" if shape.gpus else "gloo", max(1, round(timeout)), private)
        resources = {"CPU": shape.cpus, **({"GPU": shape.gpus} if shape.gpus else {})}
        super().__init__(
            train_loop_per_worker,
            torch_config=group,
            scaling_config=ScalingConfig(
                num_workers=shape.workers,
                use_gpu=shape.gpus > 0,
                resources_per_worker=resources,
                accelerator_type=shape.accelerator,
            ),
            # Nothing is reported to Ray Train, so its folder stays empty and need not be shared.
            run_config=RunConfig(
                name=f"slot-{uuid.uuid4().hex}", storage_path=internals.session_folder()
            ),
        )

    def cause_of_end(self) -> str:
        try:
            ray.get(self.ended)
            return str(ray.get(self._controller.get_result.remote()).error)
        except RayError as error:
            return str(error)

    def cancel(self) -> None:
        """End the workers, whether they are pending, running or hung, and free their resources."""
        ray.kill(self._controller)
        internals.remove_placement_groups(self._controller)

    def _create_default_callbacks(self) -> list[Any]:
        """Leave out the two that each start a process: for datasets, and for cleaning up."""
        return [
            AcceleratorSetupCallback(self.backend_config, self.scaling_config),
            BackendSetupCallback(self.backend_config),
            _NoDatasets(),
        ]

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        remote: Any = ray.remote(TrainController).options(
            num_cpus=0,
            label_selector=internals.this_node(),
            runtime_env={"env_vars": _CONTROLLER_SETTINGS | get_env_vars_to_propagate()},
        )
        arguments["scaling_policy"] = _PlacementGroupOnly(self.scaling_config)
        self._controller = remote.remote(**arguments)
        self.ended = self._controller.run.remote()
        return ray.train.Result(metrics=None, checkpoint=None, error=None, path="")


class _NoDatasets(WorkerGroupCallback):
    def before_init_train_context(self, workers: list[Any]) -> dict[str, list[Any]]:
        return {"dataset_shard_provider": [None] * len(workers)}


class _PlacementGroupOnly(FixedScalingPolicy):
    """Files no second request with the autoscaler, which would outlive a cancelled slot."""

    def _send_resource_request(self) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass

    def _cancel_resource_request(self) -> None:
        pass


@dataclass
class _GroupConfig(BackendConfig):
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
    from ray.train.torch.config import _set_torch_distributed_env_vars

    _set_torch_distributed_env_vars()


def _meet(meeting: str, config: _GroupConfig) -> None:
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
