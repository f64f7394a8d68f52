"""Finding the moment to end `resumable` code: when its files fit its last report."""

import contextlib
import os
import re
import signal
import time
from collections.abc import Callable, Iterator
from pathlib import PurePath

from orchestrator.programs.best_versions import Files

_RECORD = re.compile(
    r"(^|[._-])(logs?|metrics|history|config|args|hparams|tfevents)([._-]|$)"
    r"|\.(csv|tsv|jsonl|ya?ml|out|err)$"
)
"""The name of a log, or of a copy of the settings. Writing one is not saving."""
_FIRST_INTERVAL_SECONDS = 0.2
"""The time between two reports is taken to be this, until there are two."""
_LEAST_QUIET_SECONDS, _MOST_QUIET_SECONDS = 0.005, 0.5


class Saves:
    """Watches when the code saves, which is either before each report or after it.

    The first report of an attempt shows which. A later save belongs to the nearer report.
    """

    def __init__(self, files: Callable[[], Files]) -> None:
        self._files = files
        self._at_start = files()
        self._reports = 0
        self._saves_late = False
        self._before_save: Files | None = None
        self._went_on_at = 0.0
        """When the code went on after its last report."""
        self._halfway_to_last_report = 0.0
        self.interval = _FIRST_INTERVAL_SECONDS
        """The seconds that the code ran between its last two reports."""

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        if self._reports:
            self.interval = time.time() - self._went_on_at
            self._halfway_to_last_report = self._went_on_at + self.interval / 2
        else:
            self._saves_late = not self.saved()
        self._reports += 1
        try:
            yield
        finally:
            self._went_on_at = time.time()

    def saved(self) -> dict[str, float]:
        """Return the path and time of each file of this attempt that may be in a checkpoint."""
        return {
            path: stamp.modified
            for name, (path, stamp) in self._files().items()
            if self._at_start.get(name) != (path, stamp) and not _RECORD.search(PurePath(name).name)
        }

    def expect_save(self) -> None:
        self._before_save = self._files() if self._saves_late else None

    def is_save_outstanding(self) -> bool:
        """Whether code that saves after its reports has written nothing since `expect_save`."""
        return self._before_save is not None and self._before_save == self._files()

    def fit_last_report(self) -> bool:
        """Whether the code has saved what it has reported, no more, and then been quiet a while."""
        quiet = min(max(self.interval / 10, _LEAST_QUIET_SECONDS), _MOST_QUIET_SECONDS)
        quiet_since = time.time() - quiet
        if self._went_on_at > quiet_since:
            return False
        newest = max(self.saved().values(), default=None)
        if newest is None:  # After a single report, its save may be yet to come.
            return self._reports != 1
        if not self._reports or newest > quiet_since:
            return False
        if self._saves_late:
            return newest > self._halfway_to_last_report
        return newest < self._went_on_at + self.interval / 2


class RunningCode:
    """The process group of a script or a command."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._is_frozen = False

    @contextlib.contextmanager
    def frozen(self) -> Iterator[None]:
        if self._is_frozen:
            yield
            return
        self._is_frozen = True
        self.send(signal.SIGSTOP)
        try:
            yield
        finally:
            self.send(signal.SIGCONT)
            self._is_frozen = False

    def send(self, number: int) -> None:
        with contextlib.suppress(OSError):  # It has ended.
            os.killpg(self._pid, number)

    def files_being_written(self) -> set[str]:
        """Return the real paths that are open for writing, but for logs and appended text."""
        import psutil

        found = set()
        with contextlib.suppress(psutil.Error):
            first = psutil.Process(self._pid)
            for process in [first, *first.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    for file in process.open_files():
                        mode = getattr(file, "mode", "w")  # Only Linux tells it.
                        if mode in ("w", "r+") and not file.path.endswith(".txt"):
                            found.add(file.path)
        return found
