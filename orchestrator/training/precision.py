"""Autocast over fp32 weights, and the loss scale that fp16 needs."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from orchestrator.errors import InputError

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_CPU_FEATURES = {
    "bf16": ("avx512_bf16", "amx_bf16", "bf16"),
    "fp16": ("avx512_fp16", "amx_fp16", "fp16_arith"),
}
_LEAST_CUDA_CAPABILITY = {"bf16": 8, "fp16": 7}
_INITIAL_SCALE = 2.0**16


class Precision:
    def __init__(self, name: str, loss_scale: str | float, device: torch.device) -> None:
        if name not in _DTYPES:
            raise InputError(f"precision: {name!r} is not one of {', '.join(_DTYPES)}.")
        if loss_scale != "dynamic" and (isinstance(loss_scale, str) or not loss_scale > 0):
            raise InputError(f"loss_scale: {loss_scale!r} is not 'dynamic' or a number above 0.")
        self.name = name
        self.scales = name == "fp16"
        self._device = device
        self._fixed = None if loss_scale == "dynamic" else float(loss_scale)
        self.scaler = torch.amp.GradScaler(
            device.type, init_scale=self._fixed or _INITIAL_SCALE, enabled=self.scales
        )

    def autocast(self) -> AbstractContextManager[Any]:
        if self.name == "fp32":
            return nullcontext()
        return torch.autocast(self._device.type, _DTYPES[self.name])

    def scale(self, loss: Tensor) -> Tensor:
        return self.scaler.scale(loss) if self.scales else loss

    def unscale(self, optimizer: Optimizer) -> None:
        """Divide the gradients by the scale, and lower a dynamic scale if they overflowed."""
        if self.scales:
            self.scaler.scale(torch.zeros((), device=self._device))  # A worker may have no loss.
            self.scaler.unscale_(optimizer)
            self.scaler.update(self._fixed)

    @property
    def loss_scale(self) -> float:
        return self.scaler.get_scale()

    def slowness(self) -> str | None:
        """Return a warning if this hardware has no instructions for this precision."""
        if self.name == "fp32" or self._device.type == "mps":
            return None
        if self._device.type == "cuda":
            needed = _LEAST_CUDA_CAPABILITY[self.name]
            native = torch.cuda.get_device_capability(self._device)[0] >= needed
        else:
            features = torch.cpu.get_capabilities()
            native = any(features.get(feature) for feature in _CPU_FEATURES[self.name])
        if native:
            return None
        hardware = "GPU" if self._device.type == "cuda" else "CPU"
        return f"This {hardware} has no fast {self.name} arithmetic: expect it slower than fp32."
