"""One way of using a shipped model, for the contract suite to put through its checks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from orchestrator import DataInfo


@dataclass(frozen=True)
class Case:
    id: str
    model: dict[str, Any]
    """The experiment's `model` section. Keep it tiny: each case is trained about ten times."""
    info: DataInfo
    batch: Callable[[int], dict[str, Tensor]]
    """That many rows, the same at every call."""
    lr: float = 1e-2
    overfit_steps: int = 100
    overfit_rows: int = 8
    overfit_metric: str = "loss"
    """A training metric that falls as the model learns the batch..."""
    overfit_ratio: float = 0.1
    """...to this fraction of its first value."""
    train: dict[str, Any] = field(default_factory=dict)
    """Settings of the `train` section that the model needs."""
    same_on_two_workers: bool = True
    """False where training draws random numbers for each row, as dropout does."""
