"""Whether the settings of the loss reach it, which a model with a loss of its own may prevent."""

from orchestrator.config.train import TrainConfig
from orchestrator.errors import InputError
from orchestrator.task import Batch, Task
from orchestrator.training.batches import WatchedBatch, row_weights
from orchestrator.training.module_task import ModuleTask
from orchestrator.training.objective import Objective


class LossSettings:
    def __init__(self, task: Task, train: TrainConfig) -> None:
        assert isinstance(task.objective, Objective)
        self._objective = task.objective
        self._train = train
        self._is_module = isinstance(task, ModuleTask)
        self._asked: set[str] = set()

    def watching(self, batch: Batch) -> Batch | None:
        """Return a watched copy of a batch with row weights, which a task may apply by itself."""
        weighted = row_weights(batch, self._objective.info) is not None
        return WatchedBatch(batch, self._asked) if weighted else None

    def refuse_unused(self, batch: Batch) -> None:
        """Refuse settings that did not reach the loss in the first update, which was on `batch`."""
        train, objective = self._train, self._objective
        distilling = "soft_logits" in batch
        if train.distill and not distilling:
            raise InputError("train.distill: it needs a `teacher`, or else data.soft_targets.")
        given = {
            "train.loss": train.loss,
            "train.class_weights": train.class_weights,
            "train.label_smoothing": train.label_smoothing,
            "train.distill or data.soft_targets": distilling,
        }
        unused = [key for key, value in given.items() if value and not objective.trained]
        weighted = objective.weighted_rows or "weights" in self._asked
        if row_weights(batch, objective.info) is not None and not weighted:
            unused.append("data.weight")
        if not unused:
            return
        advice = "A Task takes it up by calling self.score(outputs, batch) in its step."
        if self._is_module:
            advice = "Set train.loss too, which takes the place of the loss that it returns."
        elif unused[0] == "data.weight":
            advice += ' Or it weights its loss by batch["weights"], with their sum as the count.'
        raise InputError(
            f"{unused[0]}: this model has a loss of its own, so the setting would have no effect. "
            + advice
        )
