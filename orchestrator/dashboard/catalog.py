"""The runs under the dashboard's folder, found again and again at little cost."""

import threading
import time

from orchestrator.dashboard.boundary import is_inside
from orchestrator.dashboard.live_run import JournalFiles, LiveRun, NotBegun, journal_files
from orchestrator.errors import InputError
from orchestrator.runs import layout
from orchestrator.runs.listing import Entry, entry_of_state, list_runs, stored_entry
from orchestrator.runs.state import LIVE
from orchestrator.storage import Folder

_DISK_SCAN_SECONDS = 1.0
_STORE_SCAN_SECONDS = 10.0
_REST_PER_SCAN = 5
"""A large folder is left alone for this many times as long as its last scan took."""
_PATIENCE_SECONDS = 0.3
"""How long a page waits for a scan before it shows the one before."""
_KEEP_SECONDS = 120
"""A run's state stays in memory for this long after it was last looked at."""


class NotFound(InputError):
    """The address names a run or a trial that is not there."""


class Catalog:
    """A run's name is its path below the root. No other text is ever made into a path."""

    def __init__(self, root: Folder) -> None:
        self.root = root
        self._entries: dict[str, Entry] = {}
        self._ended: dict[Folder, tuple[JournalFiles, Entry]] = {}
        self._live: dict[str, LiveRun] = {}
        self._lock = threading.Lock()
        self._scanned = threading.Event()
        self._scan: threading.Thread | None = None
        self._next_scan = 0.0

    def entries(self) -> dict[str, Entry]:
        """Return all runs by name, as of the latest scan."""
        scan = self.start_scan()
        if scan:
            scan.join(_PATIENCE_SECONDS)
        self._scanned.wait()
        return self._entries

    def run(self, name: str) -> LiveRun:
        entry = self._entries.get(name) or self.entries().get(name)
        if not entry:
            raise NotFound(f"There is no run {name} in {self.root}.")
        return self._follow(entry.run)

    def start_scan(self) -> threading.Thread | None:
        """Look through the folder in the background, if that is due."""
        with self._lock:
            if time.monotonic() < self._next_scan or (self._scan and self._scan.is_alive()):
                return None
            self._scan = threading.Thread(target=self._scan_folder, name="scan", daemon=True)
            self._scan.start()
            return self._scan

    def _scan_folder(self) -> None:
        began = time.monotonic()
        try:
            found = list_runs(self.root, self._describe, lambda f: is_inside(self.root, f))
            self._entries = {self._name(entry.run): entry for entry in found}
        finally:
            now = time.monotonic()
            rest = _DISK_SCAN_SECONDS if self.root.local else _STORE_SCAN_SECONDS
            self._next_scan = now + max(rest, _REST_PER_SCAN * (now - began))
            self._scanned.set()

    def _describe(self, folder: Folder) -> Entry:
        files = journal_files(self.root, folder)
        known_files, entry = self._ended.get(folder, (None, None))
        if entry and files == known_files:
            return entry
        may_read = is_inside(self.root, folder / layout.RESULT)
        entry = stored_entry(folder) if may_read else None
        if not entry:
            run = self._follow(folder)
            try:
                with run.current():
                    entry = entry_of_state(folder, run.state)
            except NotBegun:
                return Entry(folder, "starting", updated=time.time())
        if entry.status not in LIVE:
            self._ended[folder] = files, entry
        return entry

    def _follow(self, folder: Folder) -> LiveRun:
        name = self._name(folder)
        with self._lock:
            oldest = time.monotonic() - _KEEP_SECONDS
            self._live = {key: run for key, run in self._live.items() if run.last_used > oldest}
            if name not in self._live:
                self._live[name] = LiveRun(self.root, folder, name)
            return self._live[name]

    def _name(self, folder: Folder) -> str:
        parts = []
        while folder not in (self.root, folder.parent):
            parts.append(folder.name)
            folder = folder.parent
        return "/".join(reversed(parts)) or self.root.name or "."
