"""The seam between a model and the trainer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor, nn

from orchestrator.errors import RunError

if TYPE_CHECKING:
    from torchmetrics import Metric

Batch = Mapping[str, Tensor]
Number = Tensor | float


@dataclass
class Step:
    """A task returns a `Step(loss, metrics, count, observed)` for each batch."""

    loss: Tensor
    """The loss is a mean over `count` items."""
    metrics: Mapping[str, Number | tuple[Number, Number]] = field(default_factory=dict)
    """Each metric is such a mean too, or a pair of (mean, count) if it has a count of its own."""
    count: Number | None = None
    """By default the items are the batch's rows."""
    observed: Mapping[str, tuple[Tensor, ...]] = field(default_factory=dict)
    """This holds the arguments for the `update` of each of `Task.whole_set_metrics`."""


class Prediction(NamedTuple):
    """A model returns `Prediction(outputs, embeddings)` to give an embedding for each row."""

    outputs: Tensor
    embeddings: Tensor | None = None


@dataclass(frozen=True)
class Artifact:
    """An `Artifact(name, content)` is a file to keep with the run, such as `samples.png`."""

    name: str
    content: bytes
    overwrite: bool = False
    """Set this to keep only the latest file, rather than one for each validation."""


@dataclass(frozen=True)
class Position:
    """Where the batch being handed to `Task.step` lies in the run."""

    update: int = 0
    """This counts the updates done so far."""
    total_updates: int = 1
    validations: int = 0
    """This counts the validations finished so far."""
    seed: int = 0
    """The seed differs for each update, and is the same on all its workers and micro-batches."""
    batch_size: int = 0
    """A full batch has this many rows, over all workers."""
    offset: int = 0
    """This is the index of the first row in the full batch. An index stays with one worker."""


class Task(nn.Module):
    """A task is an `nn.Module` with its own loss. Only `step` and `predict` are required."""

    position: Position = Position()
    """The trainer sets this before each call. It has `update`, `total_updates`, a `seed` that all
    ranks share, and the `offset` of these rows in the global batch."""

    # The trainer sets this, for `score` to call.
    objective: Callable[[Tensor, Batch], Step] | None = None

    couples_rows: bool = False
    """Set this if the loss gathers rows across workers itself. Gradient accumulation is then
    refused, and in training every worker calls `step`, even with no rows."""

    frozen_base: bool = False
    """Set this if frozen parameters never change, so that `best/` and `last/` leave them out."""

    def step(self, batch: Batch) -> Step:
        """Return the loss and metrics of a batch, both in training and in evaluation."""
        raise NotImplementedError(f"{type(self).__name__} needs a step(batch) method")

    def predict(self, batch: Batch) -> Tensor | Prediction:
        """Return logits, values or a `Prediction`. The batch may lack `labels`."""
        raise NotImplementedError(f"{type(self).__name__} needs a predict(batch) method")

    def score(self, outputs: Tensor, batch: Batch) -> Step:
        """Call this for a `Step` with the standard loss and metrics, as the settings ask."""
        if self.objective is None:
            raise RunError("Task.score works only in a task that the trainer has built.")
        return self.objective(outputs, batch)

    def saved_arguments(self) -> Mapping[str, Any]:
        """Return JSON values that override the constructor's arguments when a model is loaded."""
        return {}

    def whole_set_metrics(self) -> Mapping[str, "Metric"]:
        """Return new torchmetrics objects, by name, for what cannot be averaged over batches."""
        return {}

    def parameter_groups(self) -> Sequence[Mapping[str, Any]]:
        """Return optimizer groups of `params`, with their own `weight_decay` or `lr_scale`."""
        return []

    def checkpoint_layers(self) -> Sequence[nn.Sequential | nn.ModuleList]:
        """Return the stacks of layers to which `train.gradient_checkpointing` applies."""
        return []

    def after_update(self, average: "Task | None") -> None:
        """This runs without gradients after each update. `average` is the EMA's copy, if any."""

    def may_be_best(self) -> bool:
        """Return whether the current weights may be kept as the best model."""
        return True

    def training_state(self) -> Mapping[str, Tensor]:
        """Return this worker's tensors, other than weights, that checkpoints are to keep."""
        return {}

    def load_training_state(self, states: Sequence[Mapping[str, Tensor]]) -> None:
        """Restore from the states of all workers that saved, whose number may have changed."""

    def artifacts(self, batch: Batch) -> Sequence[Artifact]:
        """Return files that show the first batch. One worker calls it after each validation."""
        return []
