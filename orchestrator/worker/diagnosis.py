"""What a worker makes of an error in a trial, and of the GPU that it was given."""

import re
import traceback
from pathlib import Path

import torch

from orchestrator.errors import InputError

# For a dead peer or a timeout Gloo raises a plain RuntimeError, and no `DistError` (torch 2.13).
# Only its text, which names a line of Gloo's source, sets it apart.
_FROM_GLOO = re.compile(r"\[[^\]]*gloo/[^\]]*:\d+\]")


def require_gpu(device: str) -> None:
    """Refuse to train if torch cannot use the GPU that is booked for this worker."""
    if device == "auto" and not torch.cuda.is_available():
        built = f"was built for CUDA {torch.version.cuda}" if torch.version.cuda else "has no CUDA"
        raise InputError(
            f"A GPU is booked for each worker, but torch {torch.__version__}, which {built}, "
            "cannot use it. Install a torch and a driver that go together, or set train.device: "
            "cpu."
        )


def gpu_share() -> float:
    """Return the last run's peak share of the GPU's memory, with CUDA's own part."""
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
    """Return whether the process is unfit for another trial, trying the GPU if need be."""
    if isinstance(error, torch.AcceleratorError | torch.OutOfMemoryError | MemoryError):
        return True
    if not torch.cuda.is_initialized():
        return False
    try:  # cuBLAS and cuDNN raise plain RuntimeErrors, so the type does not tell.
        ones = torch.ones(8, 8, device="cuda")
        return (ones @ ones).sum().item() != 8**3
    except Exception:
        return True
