"""An SQLite store that lives in an object store, where SQLite cannot open it."""

import contextlib
import sqlite3
import tempfile
from pathlib import Path

from orchestrator.storage import Folder
from orchestrator.tracking.schema import free_backup_name, is_outdated, upgrade


class RemoteSqlite:
    """A local copy of the store, which only the process that drives the run works on."""

    def __init__(self, uri: str) -> None:
        home = Folder.at(uri)
        self._folder, self._name = home.parent, home.name
        self.file = Path(tempfile.mkdtemp(prefix="orchestrator-mlflow-"), self._name)
        self.artifacts = self._folder / "mlflow-artifacts"
        with contextlib.suppress(FileNotFoundError):
            self.file.write_bytes(self._folder.read(self._name))
        self._backup = upgrade(self.file) if self.file.exists() and is_outdated(self.file) else None

    def save(self) -> None:
        if self._backup:
            name = free_backup_name(self._folder, self._name)
            self._folder.write(name, self._backup.read_bytes())
            self._backup = None
        with contextlib.closing(sqlite3.connect(self.file)) as database:
            self._folder.write(self._name, database.serialize())
