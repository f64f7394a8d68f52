"""Time the chunked scan against the step-by-step recurrence, forward and backward.

Prints one line of JSON. The target is a speed-up of 5 at length 1,024.
"""

import argparse
import json
import math
import statistics
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from orchestrator.models.scan import selective_scan

TARGET = 5


def recurrence(u: Tensor, delta: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """The definition, with all that needs no state taken out of the loop."""
    decays = (delta * a).exp()[..., None, None]  # [rows, time, heads, 1, 1]
    values = (u * delta[..., None])[..., None]  # [rows, time, heads, width, 1]
    state = u.new_zeros(len(u), *u.shape[2:], b.shape[-1])  # [rows, heads, width, state]
    outputs = []
    # unbind, because the backward pass of each indexed step would fill a whole sequence.
    steps = (tensor.unbind(1) for tensor in (decays, values, b[:, :, None, None], c[..., None]))
    for decay, value, b_t, c_t in zip(*steps, strict=True):
        state = torch.addcmul(decay * state, value, b_t)
        outputs.append(torch.bmm(state.flatten(1, 2), c_t))
    return torch.stack(outputs, 1).view_as(u)


def draw(rows: int, length: int, heads: int, width: int, state: int) -> list[Tensor]:
    """u, Δ, A, B and C, with Δ and A spread as in a new model."""
    delta = torch.empty(rows, length, heads).uniform_(math.log(1e-3), math.log(0.1)).exp()
    a = -torch.empty(heads).uniform_(1, 16)
    b, c = torch.randn(2, rows, length, state)
    return [torch.randn(rows, length, heads, width), delta, a, b, c]


def timed(scan: Callable[..., Tensor], inputs: Sequence[Tensor]) -> tuple[float, list[Tensor]]:
    """The seconds of one pass forward and back, and its outputs and gradients."""
    started = time.perf_counter()
    outputs = scan(*inputs)
    gradients = torch.autograd.grad(outputs.square().sum(), inputs)
    gradients[0].sum().item()  # waits for a GPU
    return time.perf_counter() - started, [outputs.detach(), *gradients]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = {"rows": 8, "length": 1024, "heads": 4, "width": 16, "state": 16}
    for name, default in {**sizes, "repeats": 9}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    sizes = {name: getattr(arguments, name) for name in sizes}

    torch.manual_seed(0)
    inputs = [tensor.to(arguments.device).requires_grad_() for tensor in draw(**sizes)]
    scans = (selective_scan, recurrence)
    pairs = zip(*(timed(scan, inputs)[1] for scan in scans), strict=True)  # also the warm-up
    error = max(float((got - exact).norm() / exact.norm()) for got, exact in pairs)
    rounds = [[timed(scan, inputs)[0] for scan in scans] for _ in range(arguments.repeats)]
    chunked, stepwise = map(statistics.median, zip(*rounds, strict=True))
    figures = {
        "chunked_ms": round(1000 * chunked, 2),
        "recurrence_ms": round(1000 * stepwise, 2),
        "speedup": round(stepwise / chunked, 2),
        "target": TARGET,
        "relative_error": error,
    }
    machine = {"device": arguments.device, "threads": torch.get_num_threads()}
    print(json.dumps({**figures, **sizes, **machine}))


if __name__ == "__main__":
    main()
