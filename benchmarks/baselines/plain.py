"""The sweeps' workload in plain PyTorch, for the baselines to share. It imports nothing of ours.

A baseline is given the product's own trials, as a JSON file, so that both do the same work.
"""

import json
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

BATCH = 32
Split = tuple[Tensor, Tensor]


def read_plan() -> dict[str, Any]:
    """`folder` with the CSV files, `hidden` widths, `epochs`, and the `trials`' parameters."""
    return json.loads(Path(sys.argv[1]).read_text())


def read_splits(folder: str) -> tuple[Split, Split]:
    train, validation = (
        torch.from_numpy(np.loadtxt(Path(folder, name), np.float32, delimiter=",", skiprows=1))
        for name in ("train.csv", "validation.csv")
    )
    mean, std = train[:, :-1].mean(0), train[:, :-1].std(0)
    std[std == 0] = 1
    first, second = (((t[:, :-1] - mean) / std, t[:, -1].long()) for t in (train, validation))
    return first, second


def build_model(hidden: list[int]) -> nn.Module:
    torch.manual_seed(0)
    layers: list[nn.Module] = []
    for inputs, outputs in zip([64, *hidden], hidden, strict=False):
        layers += [nn.Linear(inputs, outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(hidden[-1], 10))


def schedule(name: str, total: int) -> Callable[[int], float]:
    rise = int(0.3 * total) if name == "one_cycle" else 0

    def multiple(t: int) -> float:
        if t < rise:
            return (1 + 24 * t / rise) / 25
        return (
            1 if name == "constant" else (1 + math.cos(math.pi * (t - rise) / (total - rise))) / 2
        )

    return multiple


def epochs(
    model: nn.Module, params: dict[str, Any], splits: tuple[Split, Split], count: int
) -> Iterator[dict[str, float]]:
    """Trains, and yields the validation scores after each epoch."""
    (inputs, labels), (held_inputs, held_labels) = splits
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, params["optimizer.lr"], fused=True)
    total = count * math.ceil(len(labels) / BATCH)
    rates = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule(params["schedule"], total))
    mixed = params["train.precision"] == "bf16"
    for _ in range(count):
        for rows in torch.randperm(len(labels)).split(BATCH):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16) if mixed else nullcontext():
                loss = F.cross_entropy(model(inputs[rows]), labels[rows])
            loss.backward()
            nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            rates.step()
        with torch.no_grad():
            logits = model(held_inputs)
        yield {
            "loss": F.cross_entropy(logits, held_labels).item(),
            "accuracy": (logits.argmax(1) == held_labels).float().mean().item(),
        }
