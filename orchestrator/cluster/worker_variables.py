"""The environment variables of a worker: which GPUs it sees, and which are for Ray alone."""

import os

from orchestrator.cluster.private import PRIVATE_RAY_VARIABLES
from orchestrator.cluster.slot import TRAIN_VARIABLES
from orchestrator.environment import NO_GPUS


def show_booked_gpus(has_gpu: bool) -> None:
    """Call this before torch is imported, since a GPU's runtime reads the variables only once."""
    if not has_gpu:
        os.environ.update(NO_GPUS)
    elif os.environ.get("HIP_VISIBLE_DEVICES") and os.environ.get("CUDA_VISIBLE_DEVICES"):
        # Ray Train lists a trial's GPUs in CUDA's variable and picks a device by its place there,
        # but AMD's runtime prefers its own, in which Ray has named this worker's GPU alone.
        os.environ["HIP_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"]


def forget_ray_settings() -> None:
    """Ray has read them by now, and they are not meant for the user's code."""
    for name in (*PRIVATE_RAY_VARIABLES, *TRAIN_VARIABLES):
        os.environ.pop(name, None)
