"""The global generators of torch, NumPy and Python, which a model may all draw from."""

import hashlib
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from orchestrator.seeding import keeping_generators, seed_generators

CPU = torch.device("cpu")


def derive_seed(*parts: object) -> int:
    """Return a 31-bit seed that is unrelated to that of any other parts."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4]) >> 1


def seed_all(seed: int, device: torch.device = CPU) -> None:
    seed_generators(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def keeping_random_state(device: torch.device = CPU) -> Iterator[None]:
    """Whatever is drawn or seeded inside leaves no trace outside."""
    if device.type == "cpu":
        with keeping_generators():
            yield
        return
    accelerator = torch.get_device_module(device)
    state = accelerator.get_rng_state(device)
    try:
        with keeping_generators():
            yield
    finally:
        accelerator.set_rng_state(state, device)


def random_state(device: torch.device) -> dict[str, Any]:
    version, python_words, gauss = random.getstate()
    numpy: Any = np.random.get_state()
    return {
        "python": [version, torch.from_numpy(np.array(python_words, np.int64)), gauss],
        "numpy": [numpy[0], torch.from_numpy(numpy[1].astype(np.int64)), *numpy[2:]],
        "torch": _torch_state(device),
    }


def set_random_state(state: Mapping[str, Any], device: torch.device) -> None:
    version, words, gauss = state["python"]
    random.setstate((version, tuple(words.tolist()), gauss))
    kind, words, *rest = state["numpy"]
    np.random.set_state((kind, words.numpy().astype(np.uint32), *rest))
    _set_torch_state(state["torch"], device)


def _torch_state(device: torch.device) -> dict[str, torch.Tensor]:
    state = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return state


def _set_torch_state(state: Mapping[str, torch.Tensor], device: torch.device) -> None:
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
