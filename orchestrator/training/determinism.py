"""`train.deterministic`."""

import contextlib
import os
import threading
from collections.abc import Iterator

import torch
from torch import nn

from orchestrator.environment import variables
from orchestrator.errors import InputError

_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"
_thread = threading.local()


@contextlib.contextmanager
def deterministic(wanted: bool) -> Iterator[None]:
    """Allow only kernels that give the same bits each time."""
    if not wanted:
        yield
        return
    cudnn = torch.backends.cudnn
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    before = cudnn.enabled, cudnn.benchmark
    torch.use_deterministic_algorithms(True)
    cudnn.benchmark = False
    _thread.is_deterministic = True
    try:
        with variables(**{_WORKSPACE: os.environ.get(_WORKSPACE, ":4096:8")}):
            yield
    except RuntimeError as error:
        # Torch has no type or code for this error, and only its text names the operation.
        operation, found, _ = str(error).partition(" does not have a deterministic implementation")
        if not found:
            raise
        raise InputError(
            f"train.deterministic: the model uses {operation}, of which torch has no deterministic "
            "kernel on this device."
        ) from None
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=only_warned)
        cudnn.enabled, cudnn.benchmark = before
        _thread.is_deterministic = False


@contextlib.contextmanager
def outside_deterministic_mode() -> Iterator[None]:
    """Leave the mode for metrics, which are computed on the CPU and come out the same anyway.

    In that mode torchmetrics counts with a table of rows × classes². The mode is the whole
    process's, so only the thread that trains may leave it.
    """
    if not getattr(_thread, "is_deterministic", False):
        yield
        return
    torch.use_deterministic_algorithms(False)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(True)


def has_recurrent_dropout(model: nn.Module) -> bool:
    """cuDNN draws that from a state of its own, which neither a checkpoint nor a graph can hold."""
    return any(isinstance(layer, nn.RNNBase) and layer.dropout for layer in model.modules())
