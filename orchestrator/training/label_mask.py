"""Keeping the filled-in targets of a series out of a loss that the model computes itself."""

import dataclasses
from collections.abc import Callable
from contextlib import nullcontext

from torch import Tensor

from orchestrator.datainfo import LABEL_MASK
from orchestrator.task import Batch, Step, Task
from orchestrator.training import randomness
from orchestrator.training.batch_norm import allowing_one_row, batch_norms
from orchestrator.training.batches import WatchedBatch, label_mask, rows_of
from orchestrator.training.devices import device_of
from orchestrator.training.objective import Objective

ADVICE = (
    "To use them, set train.loss, or in a Task call self.score(outputs, batch) or apply "
    f'batch["{LABEL_MASK}"] to your loss.'
)


class MaskedSteps:
    """Calls a task's `step`. One that does not read the mask gets only the complete windows."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self.reads_mask: bool | None = None
        """This is known after the first batch that has a mask."""

    def __call__(self, step: Callable[[Batch], Step], batch: Batch) -> Step:
        """`step` is the task's, perhaps compiled."""
        objective = self._task.objective
        mask = label_mask(batch, objective.info) if isinstance(objective, Objective) else None
        if mask is None or self.reads_mask:
            return step(batch)
        if self.reads_mask is None:
            device = device_of(self._task)
            asked: set[str] = set()
            before = randomness.random_state(device)
            result = self._task.step(WatchedBatch(batch, asked))
            self.reads_mask = LABEL_MASK in asked
            if self.reads_mask and step == self._task.step:
                return result
            randomness.set_random_state(before, device)
        return step(batch) if self.reads_mask else self._on_complete_windows(batch, mask)

    def _on_complete_windows(self, batch: Batch, mask: Tensor) -> Step:
        complete = mask.flatten(1).all(1)
        has_any = bool(complete.any())
        if has_any:
            batch = {name: values[complete] for name, values in batch.items()}
        lone_row = rows_of(batch) == 1
        with allowing_one_row(batch_norms([self._task])) if lone_row else nullcontext():
            step = self._task.step(batch)
        if not isinstance(step, Step):
            return step  # The caller refuses this.
        if not has_any:
            return Step(step.loss, count=0)
        return dataclasses.replace(step, count=rows_of(batch)) if step.count is None else step
