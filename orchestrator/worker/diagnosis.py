"""What a worker makes of an error in a trial, and of the GPU that it was given."""

import re
import traceback
from pathlib import Path

import torch

from orchestrator.errors import InputError

# Gloo's errors are plain RuntimeErrors that name the place in its source.
_FROM_GLOO = re.compile(r"\[[^\]]*gloo/[^\]]*:\d+\]")


def require_gpu(device: str) -> None:
    """On a worker for which one is booked."""
    if device == "auto" and not torch.cuda.is_available():
        built = f"was built for CUDA {torch.version.cuda}" if torch.version.cuda else "has no CUDA"
        raise InputError(
            f"A GPU is booked for each worker, but torch {torch.__version__}, which {built}, "
            "cannot use it. Install a torch and a driver that go together, or set train.device: "
            "cpu."
        )


def gpu_share() -> float:
    """The most of the card's memory that was taken in the last run, CUDA's own part included."""
    if not torch.cuda.is_initialized():
        return 0.0
    free, total = torch.cuda.mem_get_info()
    return (total - free + torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()) / total


def is_collective(error: BaseException) -> bool:
    """Whether the workers have lost each other, so that another try may succeed."""
    raised_in = traceback.extract_tb(error.__traceback__)[-1].filename
    by_torch = Path(raised_in).is_relative_to(Path(torch.__file__).parent)
    from_gloo = isinstance(error, RuntimeError) and bool(_FROM_GLOO.search(str(error)))
    return isinstance(error, torch.distributed.DistError) or (by_torch and from_gloo)


def needs_restart(error: BaseException) -> bool:
    """cuBLAS and cuDNN raise plain RuntimeErrors, so after any error the device is tried."""
    if isinstance(error, torch.AcceleratorError | torch.OutOfMemoryError | MemoryError):
        return True
    if not torch.cuda.is_initialized():
        return False
    try:
        ones = torch.ones(8, 8, device="cuda")
        return (ones @ ones).sum().item() != 8**3
    except Exception:
        return True
