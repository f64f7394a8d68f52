"""One run's state, kept up with its journal."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from typing import Self

from orchestrator.dashboard.boundary import require_inside
from orchestrator.dashboard.timeline import SlotHistory
from orchestrator.errors import InputError
from orchestrator.report.job import JobView
from orchestrator.runs import journal, segments
from orchestrator.runs.listing import reading_run
from orchestrator.runs.lock import is_driven
from orchestrator.runs.state import JobState
from orchestrator.storage import Folder

_HEAD_BYTES = 100
"""A journal begins with its job's time and id, which tell it from a later one in its place."""

JournalFiles = tuple[tuple[str, int, int], ...]
"""The name, size and modification time of each file of a journal."""


def journal_files(root: Folder, run: Folder) -> JournalFiles:
    """List the journal's files, to see whether it has changed. Refuse any outside the root."""
    folder = run / journal.FOLDER
    if not folder.local:
        return tuple((name, size, 0) for name, size in sorted(folder.sizes().items()))
    require_inside(root, folder)
    files = []
    with os.scandir(folder.local) as entries:
        for entry in entries:
            if entry.is_symlink():
                require_inside(root, folder / entry.name)
            status = entry.stat()
            files.append((entry.name, status.st_size, status.st_mtime_ns))
    return tuple(sorted(files))


class LiveRun:
    """Read its attributes only inside `current()`, since another thread may be updating them."""

    def __init__(self, root: Folder, folder: Folder, name: str) -> None:
        self.folder, self.name, self._root = folder, name, root
        self.last_used = time.monotonic()
        self._lock = threading.RLock()
        self._start_over()

    @property
    def state(self) -> JobState:
        return self._follower.state

    @property
    def seconds(self) -> float:
        """The job's running time, which goes on between its events."""
        if not self.state.is_live or self.state.is_queued:
            return self.state.seconds
        return self.state.seconds + max(0.0, time.time() - self.state.updated)

    @property
    def version(self) -> object:
        """A value that changes whenever a page of this run may."""
        return self._files, self.state.status, int(self.seconds)

    def view(self) -> JobView:
        return JobView(self.state, self.folder)

    @contextlib.contextmanager
    def current(self) -> Iterator[Self]:
        """Catch up with the journal, and keep the state as it is until the block ends."""
        with self._lock:
            self.last_used = time.monotonic()
            try:
                with reading_run():
                    self._update()
            except Exception:
                self._start_over()  # An event may be half applied.
                raise
            yield self

    def _start_over(self) -> None:
        self._follower = journal.Follower(self.folder)
        self.slots = SlotHistory()
        self._files: JournalFiles = ()
        self._head = b""
        self._abandoned = False

    def _update(self) -> None:
        self._read_new_events()
        if self.state.is_live and not is_driven(self.folder):
            self._read_new_events()  # It may have ended just now.
            if self.state.is_live:
                self.state.abandon("interrupted")
                self._abandoned = True

    def _read_new_events(self) -> None:
        files = journal_files(self._root, self.folder)
        if files and files == self._files:
            return
        head = self._read_head()
        # An abandoned state is no longer what its events make of it.
        if self._abandoned or head != self._head:
            self._start_over()
        for event in self._follower.new_events():
            self.slots.add(event, self.state)
        if not self.state.settings:
            if is_driven(self.folder):
                raise NotBegun("The job is starting.")
            raise InputError(f"The run in {self.folder} was ended before it began.")
        self._files, self._head = files, head

    def _read_head(self) -> bytes:
        folder = self.folder / journal.FOLDER
        names = segments.names(folder)
        if not names:
            return b""
        try:
            return folder.read_start(names[0], _HEAD_BYTES)
        except FileNotFoundError:  # The job has just merged that file into another.
            return self._head


class NotBegun(InputError):
    """A job holds the folder, but has not yet recorded its settings."""
