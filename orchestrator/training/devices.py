"""Choosing the device, and measuring and freeing its memory."""

import ctypes
import gc
import math
import platform
import time
from itertools import chain

import psutil
import torch
import torch.distributed as dist
from torch import nn

from orchestrator.errors import InputError
from orchestrator.training.distributed import ProcessGroup

_MB = 2**20
_M_MMAP_THRESHOLD = -3
_READING_SECONDS = 0.05
"""Reading the resident size costs more than a small update, so a reading serves this long."""


def choose_device(name: str, group: ProcessGroup) -> torch.device:
    if name == "auto":
        # A group that was formed without NCCL was given no GPUs, whatever its machine has.
        has_gpu = not dist.is_initialized() or "nccl" in dist.get_backend_config()
        name = "cuda" if has_gpu and torch.cuda.is_available() else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    if name == "mps" and group.size > 1:
        raise InputError("train.device: mps works with one worker only. Set scaling.workers to 1.")
    if not torch.get_device_module(name).is_available():
        raise InputError(f"train.device: torch finds no {name} device on this worker.")
    return torch.device(name, torch.cuda.current_device() if name == "cuda" else 0)


def device_of(module: nn.Module) -> torch.device:
    first = next(chain(module.parameters(), module.buffers()), None)
    return torch.device("cpu") if first is None else first.device


def give_back_large_blocks() -> None:
    """Have glibc return large blocks from now on. It keeps those up to 32 MiB, and reuses few."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2 * _MB)


class MemoryMonitor:
    """Measures this worker's memory, in MiB."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._process = psutil.Process()
        self._resident = 0.0
        self._read_at = -math.inf
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)

    def metrics(self) -> dict[str, float]:
        if time.monotonic() - self._read_at >= _READING_SECONDS:
            self._read_resident_size()
        used = {"memory_mb": self._resident}
        if self._device.type == "cuda":
            stats = torch.cuda.memory_stats_as_nested_dict(self._device)  # The flat one is slow.
            used["device_memory_mb"] = stats["reserved_bytes"]["all"]["current"] / _MB
            used["device_peak_mb"] = stats["allocated_bytes"]["all"]["peak"] / _MB
        elif self._device.type == "mps":
            used["device_memory_mb"] = torch.mps.driver_allocated_memory() / _MB
        return used

    def used(self) -> float:
        """Return the amount that `train.max_memory_mb` limits."""
        self._read_resident_size()
        return self.metrics().get("device_memory_mb", self._resident)

    def _read_resident_size(self) -> None:
        self._resident = self._process.memory_info().rss / _MB
        self._read_at = time.monotonic()

    def clean_up(self) -> None:
        gc.collect()
        if self._device.type != "cpu":
            torch.get_device_module(self._device).empty_cache()
