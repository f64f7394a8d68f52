from functools import partial

import pytest

from orchestrator.data.io import shards
from orchestrator.data.loader import order
from tests.data.helpers import overlap_allowed, prepared_in  # noqa: F401


@pytest.fixture
def make(tmp_path):
    """Prepares the `data` settings that it is given."""
    return partial(prepared_in, tmp_path / "cache")


@pytest.fixture
def streamed(monkeypatch):
    """Makes a few thousand rows count as too large for memory."""
    monkeypatch.setattr(shards, "MEMORY_BYTES", 1000)
    monkeypatch.setattr(shards, "PIECE_BYTES", 64)
    monkeypatch.setattr(order, "WINDOW_PIECES", 32)


@pytest.fixture
def in_files(tmp_path):
    """Writes a frame as a folder of CSV files, each of which is a part of its own."""

    def write(frame, files, name="table"):
        folder, step = tmp_path / name, -(-len(frame) // files)
        folder.mkdir()
        for number, start in enumerate(range(0, len(frame), step)):
            frame[start : start + step].to_csv(folder / f"part-{number}.csv", index=False)
        return folder

    return write
