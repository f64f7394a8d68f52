"""A TorchTrainer that starts in the background and can be cancelled.

`fit()` blocks and hides its controller, so this file reaches below Ray Train's public API.
"""

import contextlib
import datetime
import os
import sys
import tempfile
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ray
import ray.train
import torch.distributed
from ray.exceptions import RayError
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.torch.config import _set_torch_distributed_env_vars, _TorchBackend
from ray.train.v2._internal.callbacks import AcceleratorSetupCallback, BackendSetupCallback
from ray.train.v2._internal.constants import get_env_vars_to_propagate
from ray.train.v2._internal.execution.callback import WorkerGroupCallback
from ray.train.v2._internal.execution.controller import TrainController

from orchestrator.cluster import internals
from orchestrator.cluster.resources import Shape
from orchestrator.cluster.worker import WorkerSetup, serve

_CONTROLLER_SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",
}
_ABORT_SECONDS = 3


class SlotTrainer(TorchTrainer):
    """`fit()` returns at once, and `ended` becomes ready if the workers ever stop."""

    def __init__(self, setup: WorkerSetup, shape: Shape, timeout: float, private: bool) -> None:
        backend = _LoopbackConfig if private else TorchConfig
        resources = {"CPU": shape.cpus, **({"GPU": shape.gpus} if shape.gpus else {})}
        super().__init__(
            serve,
            train_loop_config={"setup": setup},
            torch_config=backend(timeout_s=max(1, round(timeout))),
            scaling_config=ray.train.ScalingConfig(
                num_workers=shape.workers, use_gpu=shape.gpus > 0, resources_per_worker=resources
            ),
            # Nothing is reported to Ray Train, so its folder stays empty and need not be shared.
            run_config=ray.train.RunConfig(
                name=f"slot-{uuid.uuid4().hex}",
                storage_path=internals.session_folder(),
            ),
        )

    def _create_default_callbacks(self) -> list[Any]:
        """Leave out the two that each start a process: for datasets, and for cleaning up."""
        return [
            AcceleratorSetupCallback(self.backend_config, self.scaling_config),
            BackendSetupCallback(self.backend_config),
            _NoDatasets(),
        ]

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        remote = ray.remote(TrainController).options(  # type: ignore[attr-defined]
            num_cpus=0,
            label_selector=internals.this_node(),
            runtime_env={"env_vars": _CONTROLLER_SETTINGS | get_env_vars_to_propagate()},
        )
        self.controller = remote.remote(**arguments)
        self.ended = self.controller.run.remote()
        return ray.train.Result(metrics=None, checkpoint=None, error=None, path="")

    def cause_of_end(self) -> str:
        try:
            ray.get(self.ended)
            return str(ray.get(self.controller.get_result.remote()).error)
        except RayError as error:
            return str(error)


def cancel(trainers: Sequence[SlotTrainer]) -> None:
    """End the trainers, whether they are pending, running or hung, and free their resources."""
    # Aborting withdraws the request to the autoscaler, but a busy controller does not listen.
    aborts = [trainer.controller.abort.remote() for trainer in trainers]
    with contextlib.suppress(RayError):
        ray.wait(aborts, num_returns=len(aborts), timeout=_ABORT_SECONDS)
    for trainer in trainers:
        ray.kill(trainer.controller)
        internals.remove_placement_groups(trainer.controller)


class _NoDatasets(WorkerGroupCallback):
    def before_init_train_context(self, workers: list[Any]) -> dict[str, list[Any]]:
        return {"dataset_shard_provider": [None] * len(workers)}


class _LoopbackBackend(_TorchBackend):
    """Ranks meet through a file, because torch's TCP store listens on every interface."""

    def on_start(self, worker_group: Any, backend_config: TorchConfig) -> None:
        meeting = Path(tempfile.mkdtemp(dir=internals.session_folder()), "store")
        worker_group.execute(_set_torch_distributed_env_vars)
        worker_group.execute(_meet, meeting.as_uri(), backend_config)


@dataclass
class _LoopbackConfig(TorchConfig):
    @property
    def backend_cls(self) -> type[_TorchBackend]:
        return _LoopbackBackend


def _meet(uri: str, config: TorchConfig) -> None:
    interface = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    torch.distributed.init_process_group(
        config.backend,
        init_method=uri,
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=datetime.timedelta(seconds=config.timeout_s),
    )
