"""New SQLite stores, and the connections that MLflow keeps to its databases."""

import contextlib
import functools
import sqlite3
import tempfile
from pathlib import Path

import sqlalchemy
from mlflow import MlflowClient

from orchestrator.tracking.schema import BUSY_SECONDS
from orchestrator.tracking.uri import SQLITE, connection_uri

_engines: set[sqlalchemy.Engine] = set()


@functools.cache
def blank_store() -> bytes:
    """Return the content of an empty SQLite store. MLflow takes a second to make one."""
    with tempfile.TemporaryDirectory(prefix="orchestrator-mlflow-") as scratch:
        file = Path(scratch, "blank.db")
        MlflowClient(connection_uri(f"{SQLITE}{file}")).search_experiments()
        with contextlib.closing(sqlite3.connect(file)) as database:
            # The default one names this working directory. MLflow adds it to a store that lacks it.
            with database:
                database.execute("DELETE FROM experiments")
            return database.serialize()


def fill_if_empty(file: Path) -> None:
    """Fill an empty store in one transaction. A kill in MLflow's migrations would break it."""
    with contextlib.closing(sqlite3.connect(file, timeout=BUSY_SECONDS)) as store:
        if store.execute("SELECT 1 FROM sqlite_master").fetchall():
            return
        with contextlib.closing(sqlite3.connect(":memory:")) as blank:
            blank.deserialize(blank_store())
            blank.backup(store)


def disconnect() -> None:
    """Close MLflow's connections, which it would keep even to a file that has been replaced."""
    while _engines:
        _engines.pop().dispose()


def _note_engine(connection: sqlalchemy.Connection) -> None:
    _engines.add(connection.engine)


sqlalchemy.event.listen(sqlalchemy.Engine, "engine_connect", _note_engine)
