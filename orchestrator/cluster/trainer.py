"""A TorchTrainer that starts in the background, with few processes, and can be cancelled.

`fit()` blocks and hides its controller, so this file reaches below Ray Train's public API.
"""

import uuid
from typing import Any

import ray
import ray.train
from ray.exceptions import RayError
from ray.train.v2._internal.callbacks import AcceleratorSetupCallback, BackendSetupCallback
from ray.train.v2._internal.constants import get_env_vars_to_propagate
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2.api.config import RunConfig, ScalingConfig
from ray.train.v2.torch.torch_trainer import TorchTrainer

from orchestrator.cluster import internals
from orchestrator.cluster.controller import GroupConfig, NoHelpers, PlacementGroupOnly
from orchestrator.cluster.messages import WorkerSetup
from orchestrator.cluster.resources import Shape

_CONTROLLER_SETTINGS = {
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

        group: Any = GroupConfig("nccl" if shape.gpus else "gloo", max(1, round(timeout)), private)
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
            NoHelpers(),
        ]

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        remote: Any = ray.remote(TrainController).options(
            num_cpus=0,
            label_selector=internals.this_node(),
            runtime_env={"env_vars": _CONTROLLER_SETTINGS | get_env_vars_to_propagate()},
        )
        arguments["scaling_policy"] = PlacementGroupOnly(self.scaling_config)
        self._controller = remote.remote(**arguments)
        self.ended = self._controller.run.remote()
        return ray.train.Result(metrics=None, checkpoint=None, error=None, path="")
