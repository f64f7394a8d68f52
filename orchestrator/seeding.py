"""Seeding the global generators of Python, NumPy and torch. Importing this loads no library."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def seed_generators(seed: int, *, accelerators: bool = False) -> None:
    """Seed Python's, NumPy's and, if torch has been imported, torch's generator for the CPU.

    With `accelerators`, seed those of all torch's other devices too, which takes much longer.
    """
    import numpy as np

    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch = sys.modules.get("torch")
    if torch and accelerators:
        torch.manual_seed(seed)
    elif torch:
        torch.default_generator.manual_seed(seed)


@contextmanager
def keeping_generators() -> Iterator[None]:
    """Whatever is drawn or seeded on the CPU inside leaves no trace outside. It imports torch."""
    import numpy as np
    import torch

    python_state, numpy_state = random.getstate(), np.random.get_state()
    torch_state = torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)
