import functools

import pytest

from orchestrator.models import sudoku

_small_boards = functools.cache(sudoku.small_boards)


@pytest.fixture(autouse=True)
def _puzzles_are_generated_once(monkeypatch):
    """They take seconds, and a run asks for them to prepare its data and again to open it."""
    monkeypatch.setattr(sudoku, "small_boards", lambda: _small_boards())
