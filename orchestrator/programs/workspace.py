"""A trial's `trial.folder` and log, on a local disk even where the run folder is not."""

import contextlib
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from orchestrator.runs import layout
from orchestrator.storage import Folder

_HOLD_SECONDS = 3.0
"""Between two uploads, where the store limits the rate of writes to one object."""


class Workspace:
    def __init__(self, kept: Folder, root: Path, rank: int) -> None:
        self._kept, self._root = kept, root
        self.files, self.log = root / layout.FILES, root / layout.output_log(rank)
        self.files.mkdir(parents=True, exist_ok=True)
        if not kept.local:
            names = [f"{layout.FILES}/{name}" for name in (kept / layout.FILES).files()]
            for name in [*names, *[self.log.name] * kept.exists(self.log.name)]:
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                kept.patiently(partial(_copy, kept, Folder(str(root)), name))
        self.log.touch()
        self._saved, self._saved_at = self._stamps(), time.monotonic()

    @classmethod
    @contextlib.contextmanager
    def of(cls, kept: Folder, rank: int) -> Iterator["Workspace"]:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            workspace = cls(kept, kept.local or Path(scratch), rank)
            try:
                yield workspace
            finally:
                workspace.save()

    def validated(self, best: bool, waiting: bool, at: float) -> None:
        """The code is `waiting` for our answer, or else has printed its score at that time."""

    def tick(self) -> None:
        """Called often while the code runs."""

    def save_if_due(self) -> None:
        if not self._kept.limits_rewrites or time.monotonic() - self._saved_at >= _HOLD_SECONDS:
            self.save()

    def save(self) -> None:
        """Upload what has changed."""
        stamps = self._stamps()
        for name in (name for name in stamps if stamps[name] != self._saved.get(name)):
            try:
                self._kept.patiently(partial(_copy, Folder(str(self._root)), self._kept, name))
            except FileNotFoundError:
                if (self._root / name).exists():  # The code may have deleted it meanwhile.
                    raise
        for name in self._saved.keys() - stamps.keys():
            self._kept.remove(name)
        self._saved, self._saved_at = stamps, time.monotonic()

    def _stamps(self) -> dict[str, tuple[int, int]]:
        stamps = {}
        for path in () if self._kept.local else filter(Path.is_file, self._root.rglob("*")):
            with contextlib.suppress(FileNotFoundError):
                found = path.stat()
                stamps[path.relative_to(self._root).as_posix()] = found.st_mtime_ns, found.st_size
        return stamps


def _copy(source: Folder, target: Folder, name: str) -> None:
    from pyarrow import fs

    (reading, origin), (writing, destination) = source.arrow(name), target.arrow(name)
    with target.writing(name):
        fs.copy_files(
            origin, destination, source_filesystem=reading, destination_filesystem=writing
        )
