"""How long a run is, and when things happen in it. Importing this loads no torch."""

import re
from dataclasses import dataclass
from typing import Any

from orchestrator.config.section import in_updates
from orchestrator.config.sweep import AshaConfig, SweepConfig
from orchestrator.config.train import TrainConfig
from orchestrator.errors import InputError

_NUMERIC_SETTINGS = (
    "optimizer.",
    "schedule",
    "seed",
    "train.lr_scales",
    "train.grad_clip",
    "train.ema_decay",
    "train.epochs",
    "train.max_steps",
    "train.patience",
    "train.eval_every",
    "train.init_from",
)
"""Trials that differ only in these settings share their compiled update."""
_DROPOUT = re.compile(r"drop_?(out|rate|prob)|p_?drop|(^|[._])drop$")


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
        epoch = (train_rows + train.batch_size - 1) // train.batch_size
        limits = []
        if train.max_steps:
            limits.append(train.max_steps)
        if train.epochs:
            limits.append(train.epochs * epoch)
        total = min(limits)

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


def work_on_one_graph(sweep: SweepConfig) -> dict[str, Any]:
    """Return the settings of a smaller sweep: the trials that could share one compiled update.

    Workers get these in place of the whole search, and `train.compile: auto` goes by them.
    """
    shapes = 1.0
    for key, dimension in sweep.space.items():
        if _shapes_the_graph(key):
            shapes *= dimension.size
    if any(_shapes_the_graph(key) for key in sweep.varied_keys if key not in sweep.space):
        shapes *= len(sweep.variants)
    trials = max(1, round(sweep.planned_trials / shapes)) * sweep.seeds
    # A scheduler of Tune is taken to stop as many trials as ASHA would.
    asha = AshaConfig() if sweep.tune_scheduler else sweep.asha
    time_budget = sweep.time_budget
    if time_budget:
        time_budget /= min(shapes, sweep.planned_trials)
    return {"trials": trials, "asha": asha, "time_budget": time_budget}


def is_dropout_rate(argument: str) -> bool:
    """Return whether a model's argument is named like a dropout rate."""
    return bool(_DROPOUT.search(argument))


def _shapes_the_graph(key: str) -> bool:
    if key.startswith("model."):
        return not is_dropout_rate(key)
    return key == "optimizer.name" or not key.startswith(_NUMERIC_SETTINGS)


def due(step: int, interval: int) -> bool:
    return interval > 0 and step % interval == 0
