"""The user's own code at four points of a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from orchestrator.config.references import describe
from orchestrator.config.train import CallbackConfig
from orchestrator.errors import InputError
from orchestrator.task import Number
from orchestrator.training.arguments import check_arguments
from orchestrator.usercode.resolving import resolve


@dataclass
class Run:
    """A callback gets the run, with its `model`, `optimizer`, `rank` and `total_steps`."""

    model: nn.Module
    optimizer: Optimizer
    rank: int
    total_steps: int
    step: int = 0
    """This counts the updates so far."""
    _logged: dict[str, float] = field(default_factory=dict, repr=False)
    _stop: bool = field(default=False, repr=False)

    def log(self, metrics: Mapping[str, Number]) -> None:
        """Record metrics at this step, under the names given. Those of rank 0 are kept."""
        for name, value in metrics.items():
            self._logged[name] = float(value.detach() if isinstance(value, Tensor) else value)

    def stop(self) -> None:
        """End the run as completed, after a last validation. Any one worker may ask."""
        self._stop = True


class Callback:
    """Subclass this for `train.callbacks`, and override any of its methods."""

    def on_start(self, run: Run) -> None:
        """This runs before the first update, also after a resume."""

    def on_update(self, run: Run, loss: Number) -> None:
        """This runs after each update. On a GPU, reading the loss waits for the device."""

    def on_validation(self, run: Run, metrics: Mapping[str, float]) -> None:
        """This runs after each validation. A metric that it logs can be `train.metric`."""

    def on_end(self, run: Run, status: str) -> None:
        """This runs at the end, with `completed`, `stopped`, `diverged` or `interrupted`."""

    def state_dict(self) -> dict[str, Any]:
        """Return tensors and JSON values to keep in checkpoints."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore what `state_dict` returned."""


class Callbacks:
    """All the callbacks of a run. Each event returns what they logged in it."""

    def __init__(self, configs: Sequence[CallbackConfig], run: Run) -> None:
        self.members = [_build(config) for config in configs]
        self._run = run

    @property
    def want_stop(self) -> bool:
        return self._run._stop

    def call(self, event: str, step: int, *arguments: Any) -> dict[str, float]:
        self._run.step = step
        for member in self.members:
            getattr(member, event)(self._run, *arguments)
        logged = self._run._logged
        self._run._logged = {}
        return logged


def _build(config: CallbackConfig) -> Callback:
    factory = resolve(config.name, "train.callbacks")
    arguments = config.model_extra or {}
    check_arguments(factory, arguments, "train.callbacks")
    callback = factory(**arguments)
    if not isinstance(callback, Callback):
        raise InputError(
            f"train.callbacks: {describe(config.name)} is no subclass of orchestrator.Callback."
        )
    return callback
