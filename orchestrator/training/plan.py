"""How long a run is, and when things happen in it. Importing this loads no torch."""

from dataclasses import dataclass

from orchestrator.config.duration import in_updates
from orchestrator.config.train import TrainConfig
from orchestrator.errors import InputError


@dataclass(frozen=True)
class Plan:
    """Every length and interval of `train`, in updates. An interval of 0 never comes round."""

    total: int
    epoch: int
    eval_every: int
    save_every: int
    log_every: int
    memory_check_every: int
    memory_cleanup_every: int

    @classmethod
    def of(cls, train: TrainConfig, train_rows: int) -> "Plan":
        if train_rows < 1:
            raise InputError("data.train: there are no rows to train on.")
        epoch = -(-train_rows // train.batch_size)
        total = min(limit for limit in (train.max_steps, (train.epochs or 0) * epoch) if limit)

        def updates(interval: int | str | None) -> int:
            return in_updates(interval or 0, epoch=epoch, total=total)

        return cls(
            total=total,
            epoch=epoch,
            eval_every=updates(train.eval_every) or epoch,
            save_every=updates(train.save_every),
            log_every=updates(train.log_every),
            memory_check_every=updates(train.memory_check_every) if train.max_memory_mb else 0,
            memory_cleanup_every=updates(train.memory_cleanup_every),
        )


def due(step: int, interval: int) -> bool:
    return interval > 0 and step % interval == 0
