"""A slot: one long-lived `TorchTrainer`, whose workers serve trial after trial."""

import threading
import uuid
from concurrent.futures import Future
from typing import Any

from orchestrator.cluster.capacity import session_folder
from orchestrator.cluster.channel import WorkerSetup
from orchestrator.cluster.resources import Shape
from orchestrator.cluster.worker_variables import py_executable

_NO_RETRIES: Any = {"max_failures": 0, "max_preemption_failures": 0, "controller_failure_limit": 0}
"""The pool replaces a slot, and the driver counts the retries for each trial."""


def start_slot(
    setup: WorkerSetup, shape: Shape, nodes: list[str], timeout: float, private: bool
) -> Future[str]:
    """Run `fit` in a thread. The future says why it ended, once its resources are free."""
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    from orchestrator.cluster.process_group import ProcessGroupConfig

    def train_loop_per_worker() -> None:
        from orchestrator.cluster.worker import serve

        if shape.gpus and not setup.launches:
            import torch
            from ray.train.torch import get_device

            if torch.cuda.is_available():
                torch.cuda.set_device(get_device())
        serve(setup)

    folder, backend = session_folder(), "nccl" if shape.gpus else "gloo"
    process_group: Any = ProcessGroupConfig(backend, timeout, setup, folder if private else None)
    placement: Any = {"resources_per_worker": shape.resources}
    # Or else an autoscaler may keep an idle node for the trainer's standing request.
    placement["label_selector"] = [{"ray.io/node-id": node} for node in nodes]
    # No fork has run on a GPU yet, so these workers start afresh. Their helpers are forked.
    without_forking: Any = {}
    if shape.gpus and setup.fork_token:
        without_forking["worker_runtime_env"] = {"py_executable": py_executable("")}
    trainer = TorchTrainer(
        train_loop_per_worker,
        torch_config=process_group,
        scaling_config=ScalingConfig(
            num_workers=shape.workers, use_gpu=shape.gpus > 0, **placement
        ),
        # Nothing is reported to Ray Train, so its folder stays empty and need not be shared.
        run_config=RunConfig(
            name=f"slot-{uuid.uuid4().hex}",
            storage_path=str(folder),
            failure_config=FailureConfig(**_NO_RETRIES),
            **without_forking,
        ),
    )
    ended = Future[str]()

    def fit() -> None:
        try:
            trainer.fit()
            ended.set_result("Its workers returned.")
        except BaseException as error:
            ended.set_result(str(error))

    threading.Thread(target=fit, name=f"slot-{setup.slot}", daemon=True).start()
    return ended
