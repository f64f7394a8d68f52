"""Keeping a trial's files as they were at its best report."""

import contextlib
import json
import math
import os
import re
import stat
import time
from collections.abc import Callable
from pathlib import Path

from orchestrator.durable import drafting
from orchestrator.programs.file_copies import Stamp, copy_file, copy_link, remove
from orchestrator.runs import layout
from orchestrator.storage import Folder

Files = dict[str, tuple[str, Stamp]]
"""The path and the stamp of each file, by its name."""
_COMPARED_BYTES = 4096
_CLOCK_SECONDS = 0.02
"""The time of a file may be this much too early."""


def series_of(name: str) -> str:
    """Return a key that versions of one file share, such as `ckpt_3.pt` and `ckpt_10.pt`."""
    return re.sub(r"\d+(\.\d+)?", "#", name)


def files_of_winner(trial: Folder) -> dict[str, Folder]:
    """Map each file for `best/` to its folder: as at the best report, or else as it was left.

    Later members of a series, such as the checkpoints of later epochs, are left out.
    """
    found: dict[str, Folder] = {}
    for folder in (trial / layout.WRITTEN_FILES, trial / layout.FILES):
        found |= dict.fromkeys(folder.files_and_links(), folder)
    if not trial.exists(layout.AT_BEST_INDEX):
        return found
    at_best = set(trial.read_json(layout.AT_BEST_INDEX))
    series = set(map(series_of, at_best))
    found = {
        name: folder
        for name, folder in found.items()
        if name in at_best or series_of(name) not in series
    }
    copies = trial / layout.AT_BEST
    return found | {name: copies for name in copies.files_and_links() if name in at_best}


class LateSaves:
    """Notices code that saves just after each report, whose best file is still to be written.

    Such a file was not there at the first report, and is nearer the last report than this one.
    """

    def __init__(self) -> None:
        self._began = time.time() - _CLOCK_SECONDS
        self._reported_at: float | None = None
        self._saved_early: set[str] = set()
        self._due: set[str] | None = set()
        """The series that belong to the best report, if that was the latest. None is for any."""

    @property
    def are_due(self) -> bool:
        return self._due != set()

    def covers(self, name: str) -> bool:
        series = series_of(name)
        return series not in self._saved_early and (self._due is None or series in self._due)

    def on_report(self, files: Callable[[], Files], best: bool, at: float) -> None:
        previous, self._reported_at = self._reported_at, at
        self._due = set()
        if previous is None:
            self._saved_early = _series_where(files(), lambda saved: saved >= self._began)
            self._due = None if best else set()
        elif best and at - previous < 4 * _CLOCK_SECONDS:  # Too soon for the times to tell.
            since = _series_where(files(), lambda saved: saved >= previous - _CLOCK_SECONDS)
            self._due = since - self._saved_early
        elif best:
            found, first = files(), previous - _CLOCK_SECONDS
            last = min((previous + at) / 2, at - _CLOCK_SECONDS)
            just_after = _series_where(found, lambda saved: first <= saved <= last)
            later = _series_where(found, lambda saved: saved > last)
            self._due = just_after - later - self._saved_early


def _series_where(files: Files, fits: Callable[[float], bool]) -> set[str]:
    """Return the series of the files whose time of saving satisfies `fits`."""
    return {series_of(name) for name, (_, stamp) in files.items() if fits(stamp.modified)}


class BestVersions:
    """Keeps a copy of a trial's files as they were at its best report.

    Code that prints its score does not wait, and may save just before or just after that. So its
    files are watched for a while, and of each the version nearest in time is kept.
    """

    def __init__(self, trial: Path, files: Callable[[], Files]) -> None:
        self._copies, self._index = trial / layout.AT_BEST, trial / layout.AT_BEST_INDEX
        self._files = files
        self._kept: dict[str, Stamp] = {}
        self._partial: set[str] = set()
        """The kept files that were copied in the midst of a save. Any later version is better."""
        self._printed_at: float | None = None
        """When the best score was printed, for as long as a nearer version may come."""
        self._is_new_best = False
        self._has_moved_on = False
        self._earliest_scan_at = self._next_scan_at = 0.0
        self._late_saves = LateSaves()

    def validated(self, best: bool, waiting: bool, at: float) -> None:
        if waiting:
            self._copy_late_saves()
            self._late_saves.on_report(self._files, best, at)
        if best and waiting:
            self._printed_at = None
            self._copy_all(self._files())
        elif best:
            self._printed_at = at
            self._is_new_best = True
            self._has_moved_on = False
            self._next_scan_at = 0.0
            self._scan()
        else:
            self._scan()
            self._has_moved_on = True

    def tick(self) -> None:
        if time.monotonic() >= self._next_scan_at:
            self._scan()

    def _copy_late_saves(self) -> None:
        if not self._late_saves.are_due:
            return
        late = {name: file for name, file in self._files().items() if self._late_saves.covers(name)}
        newer = {name: file for name, file in late.items() if self._kept.get(name) != file[1]}
        for name in [name for name in self._kept if name not in late]:
            if series_of(name) in map(series_of, newer):
                self._drop(name)
        for name, (path, stamp) in newer.items():
            self._copy(name, path, stamp)
        if newer:
            self._write_index()

    def _scan(self) -> None:
        began = time.monotonic()
        if self._printed_at is None or began < self._earliest_scan_at:
            return
        files = self._files()
        # Looking takes a while in a large project, and must leave time for listening.
        self._earliest_scan_at = began + 2 * (time.monotonic() - began)
        self._copy_nearer_versions(files)
        self._next_scan_at = began + min(1, max(0, time.time() - self._printed_at) / 10)
        if self._has_moved_on and self._kept and not self._partial and self._is_settled():
            self._printed_at = None

    def finish(self, is_final: bool) -> None:
        """Take the last saves. If the trial `is_final`, drop the copies of unchanged files."""
        self._copy_late_saves()
        files = self._files()
        if self._printed_at is not None:
            self._copy_nearer_versions(files)
        for name, stamp in self._kept.items():
            if is_final and name in files and files[name][1] == stamp:
                remove(self._copies / name)

    def _copy_nearer_versions(self, files: Files) -> None:
        if self._is_new_best:
            self._is_new_best = False
            self._copy_all(files)
            return
        nearest: dict[str, float] = {}
        for name, stamp in self._kept.items():
            series = series_of(name)
            nearest[series] = min(nearest.get(series, math.inf), self._distance(stamp))
        newer = [name for name, (_, stamp) in files.items() if self._kept.get(name) != stamp]
        taken = []
        for name in sorted(newer, key=lambda name: files[name][1].modified):
            path, stamp = files[name]
            series = series_of(name)
            is_nearer = self._distance(stamp) < nearest.get(series, math.inf)
            if is_nearer or self._was_incomplete(name, path):
                self._copy(name, path, stamp)
                nearest[series] = self._distance(stamp)
                taken.append(series)
        # Code that keeps only its best checkpoint has deleted the one before.
        for name in [n for n in self._kept if n not in files and series_of(n) in taken]:
            self._drop(name)
        if taken:
            self._write_index()

    def _distance(self, stamp: Stamp) -> float:
        assert self._printed_at is not None
        return abs(stamp.modified - self._printed_at)

    def _is_settled(self) -> bool:
        assert self._printed_at is not None
        return time.time() - self._printed_at > max(map(self._distance, self._kept.values()))

    def _was_incomplete(self, name: str, path: str) -> bool:
        """Whether the version that was kept was still being written."""
        if name in self._partial:
            return True
        if self._has_moved_on or name not in self._kept:
            return False
        try:
            with (self._copies / name).open("rb") as kept, Path(path).open("rb") as current:
                size = kept.seek(0, os.SEEK_END)
                for start in (0, max(0, size - _COMPARED_BYTES)):
                    kept.seek(start)
                    current.seek(start)
                    part = kept.read(_COMPARED_BYTES)
                    if part != current.read(len(part)):
                        return False
                return current.seek(0, os.SEEK_END) > min(size, self._kept[name].size)
        except OSError:
            return False

    def _copy_all(self, files: Files) -> None:
        if not self._kept:
            remove(self._copies)  # of an earlier attempt
        for name in self._kept.keys() - files.keys():
            self._drop(name)
        for name, (path, stamp) in files.items():
            if self._kept.get(name) != stamp:
                self._copy(name, path, stamp)
        if self._kept or self._index.exists():
            self._write_index()

    def _copy(self, name: str, path: str, stamp: Stamp) -> None:
        target = self._copies / name
        with contextlib.suppress(FileNotFoundError):  # The code has deleted or renamed it.
            draft = self._copies.with_name(f".{layout.AT_BEST}.tmp")
            remove(draft)
            if stat.S_ISLNK(stamp.mode):
                copy_link(Path(path), draft)
            else:
                copy_file(Path(path), draft)
            target.parent.mkdir(parents=True, exist_ok=True)
            draft.replace(target)
            self._kept[name] = stamp
            self._partial.discard(name)
            after = Path(path).lstat()
            if not stamp.size or (after.st_size, after.st_mtime) != (stamp.size, stamp.modified):
                self._partial.add(name)

    def _drop(self, name: str) -> None:
        remove(self._copies / name)
        del self._kept[name]
        self._partial.discard(name)

    def _write_index(self) -> None:
        content = json.dumps(sorted(self._kept))
        if not self._index.exists() or self._index.read_text() != content:
            with drafting(self._index) as draft:
                draft.write_text(content)
