"""What the loop needs from its caller, and what it gives back. Importing this loads no torch."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Protocol

from orchestrator.datainfo import DataInfo

if TYPE_CHECKING:
    from torch import Tensor

Verdict = Literal["continue", "pause", "stop"]
"""A verdict answers a validation. A run that pauses saves a checkpoint, and ends `interrupted`."""


def share(size: int, index: int, parts: int) -> range:
    """Return the positions that part `index` takes of `size`. Earlier parts are never smaller."""
    each, extra = divmod(size, parts)
    start = index * each + min(index, extra)
    length = each + 1 if index < extra else each
    return range(start, start + length)


class Rows(Protocol):
    """One split of the data."""

    def __len__(self) -> int: ...

    def batches(
        self,
        batch_size: int,
        *,
        seed: int = 0,
        epoch: int = 0,
        start: int = 0,
        rank: int = 0,
        workers: int = 1,
    ) -> Iterator[dict[str, "Tensor"]]:
        """One worker's part of each batch of an epoch, from batch `start` on, as CPU tensors.

        An epoch has ceil(rows / batch_size) batches, and every worker gets that many. The
        worker's part is the positions `share(batch_size, rank, workers)` that the batch fills,
        so in the last batch it may have no rows. The training split's order depends on `seed`
        and `epoch` alone; other splits keep one order. Global random state is left untouched.

        Keys: `inputs` or the named inputs, `labels`, with `data.weight` also `weights`, for
        distillation `soft_logits`, and for a series with gaps in its targets `label_mask`.
        """
        ...


@dataclass(frozen=True)
class TrialData:
    info: DataInfo
    train: Rows
    validation: Rows | None = None
    test: Rows | None = None
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    """JSON that rebuilds the encoding of raw rows. It is saved with the model."""
    other_folds: Sequence["TrialData"] = ()
    """With `data.folds` this is the first fold."""


@dataclass(frozen=True)
class Membership:
    """What a member of a population must know of its checkpoint. Other trials have none of it."""

    pause_at: int | None = None
    """The step that ends its generation. With a checkpoint of that, it has nothing to train."""
    copied_at: int | None = None
    """The checkpoint of this step is another member's, and has that one's settings."""
    rate_factor: float | None = 1.0
    """This is its rate divided by that member's, or None if that was 0."""


class Observer:
    """Receives the loop's events, on rank 0 only. This base class lets a run go to its end."""

    def started(self, step: int, total_steps: int | None) -> None:
        """The loop begins, or goes on from the checkpoint at `step`."""

    def logged(self, step: int, metrics: Mapping[str, float]) -> None:
        """Training metrics have been logged, or whatever callbacks log."""

    def validated(self, step: int, metrics: Mapping[str, float], best: bool) -> Verdict:
        """Whether to go on. `best` says that these weights are now the ones in `best/`.

        Called before this step's checkpoint is written, so a resumed run may repeat a call.
        """
        return "continue"

    def checkpointing(self, step: int) -> None:
        """A checkpoint is about to be written: nothing logged so far will be logged again."""

    def closing(self) -> None:
        """The outcome is about to be written, after which no validation will be repeated."""

    def artifact(self, name: str) -> None:
        """A file was written, at `name` below the trial's folder."""

    def notice(self, text: str) -> None:
        """Show the user a sentence."""

    def interrupted(self) -> bool:
        """Whether to write a checkpoint and leave. Asked at every update, so it must be cheap."""
        return False


@dataclass(frozen=True)
class Outcome:
    """How a run of the loop ended. It is the same on every rank."""

    status: Literal["completed", "stopped", "diverged", "interrupted"]
    """`stopped` is the observer's doing; patience and callbacks end a run as `completed`.

    `interrupted` can be resumed: the observer asked for it, or the memory cap was reached.
    """
    steps: int
    best_step: int | None = None
    """The step of the weights in `best/`; None where there are none."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """These are the best validation's metrics, with the training metrics of that time."""
    reason: str | None = None
    """Why the run ended early, as a sentence for the user."""
