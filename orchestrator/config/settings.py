"""What the checks of an experiment need of it. `Experiment` calls them, so they cannot name it."""

from collections.abc import Mapping
from typing import Any, Protocol, Self

from orchestrator.config import tree
from orchestrator.config.data import DataConfig
from orchestrator.config.model import ModelConfig
from orchestrator.config.optimizer import OptimizerConfig
from orchestrator.config.scaling import ScalingConfig
from orchestrator.config.sweep import SweepConfig
from orchestrator.config.train import TrainConfig


class Settings(Protocol):
    @property
    def run(self) -> Any: ...

    @property
    def model(self) -> ModelConfig: ...

    @property
    def data(self) -> DataConfig: ...

    @property
    def train(self) -> TrainConfig: ...

    @property
    def optimizer(self) -> OptimizerConfig: ...

    @property
    def scaling(self) -> ScalingConfig: ...

    @property
    def sweep(self) -> SweepConfig: ...

    def model_copy(self, *, update: Mapping[str, Any] | None = None) -> Self: ...

    def _json(self) -> tree.Tree: ...

    def _with(self, values: Mapping[str, Any]) -> Self: ...
