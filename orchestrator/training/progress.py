"""How far a run has come, and which of its validations was the best."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from orchestrator.config.train import TrainConfig


@dataclass
class Progress:
    """The same on every worker. With the seed, `step` also fixes the position in the data."""

    step: int = 0
    validations: int = 0
    latest: dict[str, float] = field(default_factory=dict)
    """The metrics of the last validation, with the training metrics of that time."""
    best_step: int | None = None
    best: dict[str, float] = field(default_factory=dict)
    stale: int = 0
    """Validations since the best."""
    ended_early: str | None = None
    """Why, if patience or a callback has completed the run."""

    def rank(self, metrics: Mapping[str, float], train: TrainConfig) -> bool:
        """Count a validation that may be the best, and say whether it is."""
        sign = 1 if train.direction == "min" else -1
        if self.best_step is None or sign * metrics[train.metric] < sign * self.best[train.metric]:
            self.best_step, self.best, self.stale = self.step, dict(metrics), 0
            return True
        self.stale += 1
        if train.patience and self.stale >= train.patience:
            self.ended_early = (
                f"{train.metric} has not improved since step {self.best_step} "
                f"(train.patience is {train.patience})."
            )
        return False
