"""SQLite stores that another version of MLflow has written.

MLflow refuses some of those, and migrates others in place with no backup, as it opens them.
"""

import contextlib
import functools
import itertools
import shlex
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from importlib import resources
from pathlib import Path

import filelock

from orchestrator.errors import InputError, RunError
from orchestrator.runs.permissions import close_to_others
from orchestrator.storage import Folder
from orchestrator.tracking.uri import SQLITE, connection_uri, is_own_store, sqlite_file

BUSY_SECONDS = 60


def store_lock(file: Path) -> filelock.BaseFileLock:
    """Return the lock that keeps two commands from creating or upgrading a store at once."""
    return filelock.FileLock(file.with_name(f".{file.name}.lock"))


def ensure_current(uri: str, run: Folder | None) -> str | None:
    """Upgrade our own store before MLflow opens it, and return a notice if that was needed."""
    file = sqlite_file(uri)
    if not file or not file.is_file() or not is_outdated(file):
        return None
    with store_lock(file):
        if not is_outdated(file):  # Another command was creating it, or has upgraded it.
            return None
        if not is_own_store(uri, run):
            raise InputError(
                f"The MLflow store {file} has the schema of an older MLflow. Take a backup of "
                f"it, and then run: mlflow db upgrade {shlex.quote(connection_uri(uri))}"
            )
        backup = upgrade(file)
    return f"Upgraded the MLflow store {file} to this MLflow. The earlier one is kept as {backup}."


def is_outdated(file: Path) -> bool:
    """Return whether an older MLflow wrote the store. Refuse one from a newer MLflow."""
    with contextlib.closing(sqlite3.connect(file, timeout=BUSY_SECONDS)) as database:
        try:
            tables = database.execute("SELECT 1 FROM sqlite_master WHERE name = 'alembic_version'")
            if not tables.fetchall():
                return False  # MLflow has yet to set it up.
            rows = database.execute("SELECT version_num FROM alembic_version").fetchall()
        except sqlite3.DatabaseError as error:
            raise RunError(f"Cannot read the MLflow store {file}: {error}.") from None
    if not rows:
        return False
    latest, *earlier = _revisions()
    if (found := rows[0][0]) != latest and found not in earlier:
        raise InputError(
            f"The MLflow store {file} was written by a newer MLflow. Run `pip install --upgrade "
            "mlflow`, or name another store in tracking.uri."
        )
    return bool(found != latest)


def upgrade(file: Path) -> Path:
    """Upgrade a store to the installed MLflow's schema, and return the backup.

    MLflow's migrations are no transactions, so they run on a copy, which SQLite then writes over
    the store in one. Jobs that have the store open are locked out meanwhile, and lose nothing.
    """
    with (
        contextlib.closing(sqlite3.connect(file, timeout=BUSY_SECONDS)) as store,
        tempfile.TemporaryDirectory(prefix=f".{file.name}-", dir=file.parent) as scratch,
    ):
        earlier, migrated = Path(scratch, "earlier.db"), Path(scratch, "migrated.db")
        try:
            store.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT;")
            with contextlib.closing(sqlite3.connect(earlier)) as copy:
                store.backup(copy)
            shutil.copyfile(earlier, migrated)
            _migrate(migrated, file)
            shutil.copymode(file, earlier)
            close_to_others(earlier)
            backup = file.with_name(free_backup_name(Folder.at(file.parent), file.name))
            earlier.rename(backup)
            with contextlib.closing(sqlite3.connect(migrated)) as copy:
                copy.backup(store)
        except sqlite3.Error as error:
            raise RunError(f"Cannot upgrade the MLflow store {file}: {error}.") from None
    return backup


def _migrate(copy: Path, file: Path) -> None:
    command = [sys.executable, "-P", "-m", "mlflow", "db", "upgrade"]
    command.append(connection_uri(f"{SQLITE}{copy}"))
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode:
        cause = " ".join(done.stderr.splitlines()[-4:])
        raise RunError(f"MLflow could not upgrade its store {file}, which is unchanged: {cause}")


def free_backup_name(folder: Folder, name: str) -> str:
    names = (f"{name}.backup-{number}" for number in itertools.count(1))
    return next(candidate for candidate in names if not folder.exists(candidate))


@functools.cache
def _revisions() -> list[str]:
    """Return the schema's revisions that the installed MLflow knows, the latest first."""
    from alembic.script import ScriptDirectory

    scripts = ScriptDirectory(str(resources.files("mlflow") / "store" / "db_migrations"))
    return [script.revision for script in scripts.walk_revisions()]
