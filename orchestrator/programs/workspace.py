"""A trial's files and its log, on a local disk even where the run folder is not."""

import contextlib
import tempfile
import threading
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from orchestrator.programs.best_versions import BestVersions, Files
from orchestrator.programs.file_copies import remove, stamps_below
from orchestrator.programs.placement import Placement
from orchestrator.programs.scratch import rescue_killed_attempt
from orchestrator.runs import layout
from orchestrator.storage import Folder

_HOLD_SECONDS = 3.0
"""Uploads are this far apart where the store limits the rate of writes to one object."""


class Workspace:
    def __init__(self, kept: Folder, root: Path, rank: int, placement: Placement) -> None:
        self._kept, self._root, self._copy = kept, root, placement.own_copy
        self.files, self.log = root / layout.FILES, root / layout.output_log(rank)
        self.files.mkdir(parents=True, exist_ok=True)
        if not kept.local:
            self._download()
        self.log.touch()
        self._saved, self._saved_at = self._stamps(), time.monotonic()
        self._written = root / layout.WRITTEN_FILES
        self._brought_back: list[str] = []
        if self._copy and not rank:
            rescue_killed_attempt(self._written)
            self._brought_back = self._copy.bring_back(self._written)
            if kept.local:
                self._copy.scratch.begin_attempt(self._copy.directory, self._written)
        keeps_versions = placement.is_frozen and not rank
        self._versions = BestVersions(root, self.own_files) if keeps_versions else None
        self._pause_mark = root / layout.PAUSED
        self.was_paused = not rank and self._pause_mark.exists()
        """Whether the last attempt left files that fit its last report."""
        self._closing = threading.Lock()
        self.is_final = False
        """Set once the trial has come to an end, and so will not run again."""

    @classmethod
    @contextlib.contextmanager
    def of(cls, kept: Folder, rank: int, placement: Placement) -> Iterator["Workspace"]:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            workspace = cls(kept, kept.local or Path(scratch), rank, placement)
            try:
                yield workspace
            finally:
                workspace.close()

    @property
    def has_earlier_files(self) -> bool:
        return bool(self._brought_back) or any(self.files.iterdir())

    def validated(self, best: bool, waiting: bool, at: float) -> None:
        """Note a validation. The code is `waiting` for our answer, or printed it at that time."""
        if self._versions:
            self._versions.validated(best, waiting, at)

    def mark_pause(self, is_paused: bool) -> None:
        if is_paused:
            self._pause_mark.touch()
        else:
            self._pause_mark.unlink(missing_ok=True)

    def tick(self) -> None:
        """Look for newly saved files. Call this often while the code runs."""
        if self._versions:
            self._versions.tick()

    def close(self) -> None:
        """Move what the code has written to the run folder, and free the working directory."""
        with self._closing:
            versions, self._versions = self._versions, None
            if versions:
                versions.finish(self.is_final)
            copy, self._copy = self._copy, None
            if copy:
                for name in set(self._brought_back).difference(copy.written()):
                    remove(self._written / name)
                copy.scratch.end_attempt(self._written)
                copy.reset(keep_in=self._written)
            self.save()

    def own_files(self) -> Files:
        found = self._copy.written() if self._copy else {}
        for path, stamp in stamps_below(str(self.files)).items():
            if stamp.is_file_or_link:
                found[path.removeprefix(f"{self.files}/")] = path, stamp
        return found

    def _download(self) -> None:
        kept = self._kept
        single_files = (self.log.name, layout.AT_BEST_INDEX, layout.PAUSED)
        names = [name for name in single_files if kept.exists(name)]
        for part in (layout.FILES, layout.WRITTEN_FILES, layout.AT_BEST):
            names += [f"{part}/{name}" for name in (kept / part).files()]
        for name in names:
            (self._root / name).parent.mkdir(parents=True, exist_ok=True)
            kept.patiently(partial(_copy, kept, Folder(str(self._root)), name))

    def save_if_due(self) -> None:
        if not self._kept.limits_rewrites or time.monotonic() - self._saved_at >= _HOLD_SECONDS:
            self.save()

    def save(self) -> None:
        """Upload what has changed."""
        stamps = self._stamps()
        changed = [name for name in stamps if stamps[name] != self._saved.get(name)]
        for name in changed:
            try:
                self._kept.patiently(partial(_copy, Folder(str(self._root)), self._kept, name))
            except FileNotFoundError:
                if (self._root / name).exists():  # The code may have deleted it meanwhile.
                    raise
        for name in self._saved.keys() - stamps.keys():
            self._kept.remove(name)
        self._saved, self._saved_at = stamps, time.monotonic()

    def _stamps(self) -> dict[str, tuple[int, int]]:
        if self._kept.local:
            return {}  # The files are in their place, and nothing is uploaded.
        stamps = {}
        for path in filter(Path.is_file, self._root.rglob("*")):
            with contextlib.suppress(FileNotFoundError):
                found = path.stat()
                stamps[path.relative_to(self._root).as_posix()] = found.st_mtime_ns, found.st_size
        return stamps


def _copy(source: Folder, target: Folder, name: str) -> None:
    from pyarrow import fs

    reading, origin = source.arrow(name)
    writing, destination = target.arrow(name)
    with target.writing(name):
        fs.copy_files(
            origin, destination, source_filesystem=reading, destination_filesystem=writing
        )
