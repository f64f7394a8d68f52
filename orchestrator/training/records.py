"""All that a run keeps in its folder and tells its observer. Only rank 0 has `Records`."""

import dataclasses
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import PurePosixPath
from typing import Any, Literal

from orchestrator.checkpoint.background import BackgroundWriter
from orchestrator.checkpoint.checkpoints import BEST, TENSORS, Checkpoint, Checkpoints, write_shards
from orchestrator.checkpoint.model_folder import DESCRIPTION, WEIGHTS, ModelWriter
from orchestrator.checkpoint.shards import shard_file
from orchestrator.errors import StorageError
from orchestrator.runs.set_aside import SetAside
from orchestrator.storage import Folder
from orchestrator.task import Artifact
from orchestrator.training.contract import Observer, Outcome
from orchestrator.training.distributed import ProcessGroup
from orchestrator.training.history import NAME, History
from orchestrator.training.progress import Progress

_HOLD_SECONDS = 3.0
"""Between two writes of one file, where the store limits their rate."""


def finite(metrics: Mapping[str, float]) -> dict[str, float]:
    """Without the values that JSON cannot hold."""
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def save_shards(
    folder: Folder, step: int, state: Mapping[str, Any], group: ProcessGroup
) -> dict[str, str]:
    """Every worker writes its own. Returns all the files with their checksums."""
    file = shard_file(group.rank, group.size)
    own: dict[str, str] | StorageError
    try:
        own = write_shards(folder / "checkpoints", step, state, file)
    except OSError as error:
        own = StorageError.of(error, f"Cannot write the checkpoint of step {step} in {folder}")
    sums: dict[str, str] = {}
    for written in group.gather(own):
        if isinstance(written, StorageError):
            raise written
        sums |= written
    return sums


class Records:
    """`best/` and the history are written before the checkpoint of their step.

    After a kill they may so be ahead of the checkpoint, and `rewind` takes them back to it.
    Where the store limits rewrites they are held back for some seconds, and may be behind it
    instead. A checkpoint has what brings both up to date.
    """

    def __init__(
        self, folder: Folder, models: ModelWriter, keep: int | Literal["all"], observer: Observer
    ) -> None:
        self._folder = folder
        self._observer = observer
        self.history = History(folder)
        self._checkpoints = Checkpoints(folder / "checkpoints", keep)
        self.models = models
        self._best: bytes | None = None
        self.writer = BackgroundWriter()
        self._keeps_checkpoints = keep != 0
        self._held: dict[str, Callable[[], None]] = {}
        """The latest write of each file that is held back."""
        self._released_at = time.monotonic()

    def open(self) -> Outcome | Checkpoint | None:
        """How an earlier run in this folder ended, or else where to go on from."""
        self.history.read(self._observer.notice)
        outcome = self.history.outcome
        if outcome and not (outcome.status == "completed" and self._checkpoints):
            return outcome
        checkpoint = self._checkpoints.load_latest(self._observer.notice)
        self._best = checkpoint.files.get(BEST) if checkpoint else None
        if checkpoint:
            self.history.read(self._observer.notice, checkpoint.folder)
        elif self.history or not self._keeps_checkpoints:
            self._set_best_aside()
        return checkpoint and dataclasses.replace(
            checkpoint, files={TENSORS: checkpoint.files[TENSORS]}
        )

    def rewind(self, progress: Progress, weights: bytes | None) -> None:
        """`weights` are the checkpoint's own, if those are the best."""
        self.history.rewind(progress.step or -1)
        with self._writing("best/"):
            if progress.best_step is None:
                self._remove_best()
            else:
                self.save_best(progress, self._best or weights)
                self.flush()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        if metrics := finite(metrics):
            self.history.add(step, metrics)
            self._observer.logged(step, metrics)
        self._flush_if_due()

    def save_best(self, progress: Progress, weights: bytes | None) -> None:
        assert progress.best_step is not None and weights is not None
        folder, step, metrics = self._folder / "best", progress.best_step, dict(progress.best)
        self._rewrite("best/", partial(self.models.write, folder, weights, step, metrics))
        self._best = weights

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
        """It is on its way when this returns: see `writer`."""
        self.writer.wait()
        self._observer.checkpointing(step := progress.step)
        older_best = None if progress.best_step == step else self._best
        history = self.history.content()
        beside = {NAME: history} if self._folder.limits_rewrites else {}
        write_checkpoint = self._checkpoints.prepare(step, state, older_best, shard_sums, beside)
        if beside:
            self._rewrite(NAME, self.history.write)

        def write() -> None:
            with self._writing(f"the checkpoint of step {step}"):
                if not beside:
                    self._folder.write(NAME, history)
                write_checkpoint()

        self.writer.start(write)

    def close(self, outcome: Outcome) -> None:
        self.writer.wait()
        self._held.pop(NAME, None)
        self.flush()
        self.history.outcome = None if outcome.status == "interrupted" else outcome
        with self._writing("the history"):
            self.history.write()

    def flush(self) -> None:
        """Write all that is under way or held back."""
        self.writer.wait()
        for what in list(self._held):
            with self._writing(what):
                self._held.pop(what)()
        self._released_at = time.monotonic()

    def _rewrite(self, what: str, write: Callable[[], None]) -> None:
        """Write a file that may change at every validation."""
        if self._folder.limits_rewrites:
            self._held[what] = write
            self._flush_if_due()
        else:
            with self._writing(what):
                write()

    def _flush_if_due(self) -> None:
        if self._held and time.monotonic() - self._released_at >= _HOLD_SECONDS:
            self.flush()

    def _write_artifact(self, name: str, content: bytes) -> None:
        self._folder.write(name, content)
        self._observer.artifact(name)

    def _set_best_aside(self) -> None:
        """The run starts from the beginning, and no checkpoint has the model that it had."""
        if self._folder.exists(f"best/{WEIGHTS}"):
            aside = SetAside(self._folder)
            with self._writing(aside.name):
                aside.move([f"best/{WEIGHTS}", f"best/{DESCRIPTION}"])
            self._observer.notice(f"The model so far is kept in {self._folder / aside.name}.")

    def _remove_best(self) -> None:
        """Anything else in that folder is the user's."""
        best = self._folder / "best"
        if names := best.names():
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
