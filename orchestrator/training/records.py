"""What a run keeps in its folder: its progress, history, models, artifacts and checkpoints."""

import dataclasses
import json
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePosixPath
from typing import Any, Literal

from orchestrator.checkpoint.checkpoints import (
    BEST,
    TENSORS,
    BackgroundWriter,
    Checkpoint,
    Checkpoints,
    write_shards,
)
from orchestrator.checkpoint.model_folder import DESCRIPTION, FORMAT, WEIGHTS, ModelWriter
from orchestrator.checkpoint.shards import shard_file
from orchestrator.config.train import TrainConfig
from orchestrator.errors import StorageError
from orchestrator.runs.set_aside import SetAside
from orchestrator.storage import Damaged, Folder
from orchestrator.task import Artifact
from orchestrator.training.contract import Observer, Outcome
from orchestrator.training.distributed import ProcessGroup

HISTORY = "history.json"
_HOLD_SECONDS = 3.0
"""Where a store limits the rate of rewrites, they are held back for this long."""


def finite(metrics: Mapping[str, float]) -> dict[str, float]:
    """Return the metrics without the values that JSON cannot hold."""
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def save_shards(
    folder: Folder, step: int, state: Mapping[str, Any], group: ProcessGroup
) -> dict[str, str]:
    """Write this worker's shards, and return all workers' files with their checksums."""
    file = shard_file(group.rank, group.size)
    result: dict[str, str] | StorageError
    try:
        result = write_shards(folder / "checkpoints", step, state, file)
    except OSError as error:
        result = StorageError.of(error, f"Cannot write the checkpoint of step {step} in {folder}")
    sums: dict[str, str] = {}
    for written in group.gather(result):
        if isinstance(written, StorageError):
            raise written
        sums |= written
    return sums


@dataclass
class Progress:
    """How far a run has come, and which of its validations was the best.

    It is the same on every worker. With the seed, `step` also fixes the position in the data.
    """

    step: int = 0
    validations: int = 0
    latest: dict[str, float] = field(default_factory=dict)
    """These are the last validation's metrics, with the training metrics of that time."""
    best_step: int | None = None
    best: dict[str, float] = field(default_factory=dict)
    stale: int = 0
    """This counts the validations since the best."""
    ended_early: str | None = None
    """This is the reason, if patience or a callback has completed the run."""

    def update_best(self, metrics: Mapping[str, float], train: TrainConfig) -> bool:
        """Count a validation that may be the best, and say whether it is."""
        sign = 1 if train.direction == "min" else -1
        if self.best_step is None or sign * metrics[train.metric] < sign * self.best[train.metric]:
            self.best_step = self.step
            self.best = dict(metrics)
            self.stale = 0
            return True
        self.stale += 1
        if train.patience and self.stale >= train.patience:
            self.ended_early = (
                f"{train.metric} has not improved since step {self.best_step} "
                f"(train.patience is {train.patience})."
            )
        return False


class History:
    """`history.json` holds the metrics of each logged step, and how the run ended.

    Entries are kept as JSON, since the whole file is written at every checkpoint.
    """

    def __init__(self, folder: Folder) -> None:
        self.outcome: Outcome | None = None
        self._folder = folder
        self._entries: dict[int, str] = {}

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        entry = json.loads(self._entries[step]) if step in self._entries else {"step": step}
        self._entries[step] = json.dumps({**entry, **metrics, "step": step})

    def __len__(self) -> int:
        return len(self._entries)

    def read(self, notice: Callable[[str], None], folder: Folder | None = None) -> None:
        """Read the file from the run's folder, or from a checkpoint's that has a copy."""
        try:
            stored = (folder or self._folder).read_versioned(HISTORY, FORMAT)
            for entry in stored["history"]:
                self.add(entry["step"], entry)
            self.outcome = Outcome(**stored["outcome"]) if stored["outcome"] else None
        except FileNotFoundError:
            pass
        except (Damaged, KeyError, TypeError):
            notice(f"{HISTORY} is damaged. It will lack the metrics up to here.")

    def rewind(self, step: int) -> None:
        """Forget what came after `step`, which is about to happen again."""
        self.outcome = None
        self._entries = {at: entry for at, entry in self._entries.items() if at <= step}

    def write(self) -> None:
        self._folder.write(HISTORY, self.content())

    def content(self) -> bytes:
        entries = ",\n".join(self._entries.values())
        outcome = json.dumps(dataclasses.asdict(self.outcome) if self.outcome else None)
        text = f'{{"format": {FORMAT}, "outcome": {outcome}, "history": [\n{entries}\n]}}\n'
        return text.encode()


class Records:
    """Writes a run's files and notifies its observer. Only rank 0 has one.

    `best/` and the history are written before the checkpoint of their step. After a kill they may
    so be ahead of the checkpoint, and `rewind` takes them back to it. Where the store limits
    rewrites they are held back for some seconds, and may be behind it instead. A checkpoint has
    what brings both up to date.
    """

    def __init__(
        self, folder: Folder, models: ModelWriter, keep: int | Literal["all"], observer: Observer
    ) -> None:
        self._folder = folder
        self._observer = observer
        self.history = History(folder)
        self._checkpoints = Checkpoints(folder / "checkpoints", keep)
        self.models = models
        self._best_weights: bytes | None = None
        self.writer = BackgroundWriter()
        self._keeps_checkpoints = keep != 0
        self._deferred: dict[str, Callable[[], None]] = {}
        """This has the latest write of each file that is held back."""
        self._flushed_at = time.monotonic()

    def open(self) -> Outcome | Checkpoint | None:
        """Return how an earlier run in this folder ended, or else the checkpoint to resume from."""
        self.history.read(self._observer.notice)
        outcome = self.history.outcome
        may_go_on = outcome is None or (outcome.status == "completed" and self._checkpoints)
        if not may_go_on:
            return outcome
        checkpoint = self._checkpoints.load_latest(self._observer.notice)
        if checkpoint is None:
            if self.history or not self._keeps_checkpoints:
                self._set_best_aside()
            return None
        self._best_weights = checkpoint.files.get(BEST)
        self.history.read(self._observer.notice, checkpoint.folder)
        # The checkpoint is sent to all workers, and only rank 0 needs the best weights.
        return dataclasses.replace(checkpoint, files={TENSORS: checkpoint.files[TENSORS]})

    def rewind(self, progress: Progress, weights: bytes | None) -> None:
        """Take the history and `best/` back to a checkpoint. `weights` are its own, if the best."""
        self.history.rewind(progress.step or -1)
        with self._writing("best/"):
            if progress.best_step is None:
                self._remove_best()
            else:
                self.save_best(progress, self._best_weights or weights)
                self.flush()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        metrics = finite(metrics)
        if metrics:
            self.history.add(step, metrics)
            self._observer.logged(step, metrics)
        self._flush_if_due()

    def save_best(self, progress: Progress, weights: bytes | None) -> None:
        assert progress.best_step is not None and weights is not None
        folder = self._folder / "best"
        write = partial(self.models.write, folder, weights, progress.best_step, dict(progress.best))
        self._rewrite("best/", write)
        self._best_weights = weights

    def save_last(self, progress: Progress, weights: bytes | None) -> None:
        assert weights is not None
        with self._writing("last/"):
            self.models.write(self._folder / "last", weights, progress.step, progress.latest)

    def save_artifacts(self, step: int, artifacts: Iterable[Artifact]) -> None:
        for artifact in artifacts:
            file = PurePosixPath(artifact.name)
            stem = file.stem if artifact.overwrite else f"{file.stem}-{step:08d}"
            name = f"artifacts/{stem}{file.suffix}"
            self._rewrite(name, partial(self._write_artifact, name, artifact.content))

    def save_checkpoint(
        self, progress: Progress, state: Mapping[str, Any], shard_sums: Mapping[str, str]
    ) -> None:
        """Start to write a checkpoint in the background. `writer.wait()` waits for it."""
        self.writer.wait()
        step = progress.step
        self._observer.checkpointing(step)
        older_best = None if progress.best_step == step else self._best_weights
        history = self.history.content()
        beside = {HISTORY: history} if self._folder.limits_rewrites else {}
        write_checkpoint = self._checkpoints.prepare(step, state, older_best, shard_sums, beside)
        if beside:
            self._rewrite(HISTORY, self.history.write)

        def write() -> None:
            with self._writing(f"the checkpoint of step {step}"):
                if not beside:
                    self._folder.write(HISTORY, history)
                write_checkpoint()

        self.writer.start(write)

    def close(self, outcome: Outcome) -> None:
        self.writer.wait()
        self._deferred.pop(HISTORY, None)
        self.flush()
        self.history.outcome = None if outcome.status == "interrupted" else outcome
        with self._writing("the history"):
            self.history.write()

    def flush(self) -> None:
        """Write all that is under way or held back."""
        self.writer.wait()
        for what in list(self._deferred):
            with self._writing(what):
                self._deferred.pop(what)()
        self._flushed_at = time.monotonic()

    def _rewrite(self, what: str, write: Callable[[], None]) -> None:
        """Write a file that may change at every validation."""
        if self._folder.limits_rewrites:
            self._deferred[what] = write
            self._flush_if_due()
        else:
            with self._writing(what):
                write()

    def _flush_if_due(self) -> None:
        if self._deferred and time.monotonic() - self._flushed_at >= _HOLD_SECONDS:
            self.flush()

    def _write_artifact(self, name: str, content: bytes) -> None:
        self._folder.write(name, content)
        self._observer.artifact(name)

    def _set_best_aside(self) -> None:
        """Move `best/` aside, as the run starts from the beginning and no checkpoint has that
        model.
        """
        if self._folder.exists(f"best/{WEIGHTS}"):
            aside = SetAside(self._folder)
            with self._writing(aside.name):
                aside.move([f"best/{WEIGHTS}", f"best/{DESCRIPTION}"])
            self._observer.notice(f"The model so far is kept in {self._folder / aside.name}.")

    def _remove_best(self) -> None:
        """Remove the model from `best/`. Anything else in that folder is the user's."""
        best = self._folder / "best"
        names = best.names()
        if names:
            for name in (WEIGHTS, DESCRIPTION):
                best.remove(name)
            if set(names) <= {WEIGHTS, DESCRIPTION}:
                best.remove()

    @contextmanager
    def _writing(self, what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageError.of(error, f"Cannot write {what} in {self._folder}") from error
