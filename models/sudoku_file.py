"""Sudoku puzzles from a text file, one on each line, as a dataset."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from orchestrator import InputError

from .sudoku import BLANK, augment
from .sudoku_solver import Board, solutions

_PUZZLE = re.compile(r"(?<![0-9.])[0-9.]{81}(?![0-9.])")
Solved = tuple[Board, Board]
"""A puzzle and its solution."""


class Puzzles(Dataset[tuple[Tensor, Tensor]]):
    """First the held-out puzzles as they are, and then `draws` items for training.

    Each of those is, whenever it is read, a random training puzzle under a random symmetry. With
    `blanks`, clues are added to it until a number drawn from [least, most] is left.
    """

    def __init__(
        self,
        held_out: Sequence[Solved],
        train: Sequence[Solved],
        draws: int,
        blanks: Sequence[int] | None = None,
    ) -> None:
        self._held_out = held_out
        self._train = train
        self._draws = draws
        self._blanks = blanks

    def __len__(self) -> int:
        return len(self._held_out) + self._draws

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        if not 0 <= index < len(self):
            raise IndexError(index)
        if index < len(self._held_out):
            return as_tokens(self._held_out[index])
        solved = self._train[int(torch.randint(len(self._train), ()))]
        if self._blanks:
            rng = np.random.default_rng(int(torch.randint(2**62, ())))
            solved = eased(solved, int(rng.integers(self._blanks[0], self._blanks[1] + 1)), rng)
        return augment(*as_tokens(solved))


def puzzles(
    path: str | None = None,
    *,
    train: int = 1000,
    held_out: int = 2500,
    draws: int = 15_360,
    train_blanks: Sequence[int] | None = None,
    held_out_blanks: int | None = None,
) -> Puzzles:
    """For `data.train`. The file's first `train` puzzles are for training, and the next held out.

    The held-out ones are the dataset's first rows, for `data.validation` and `data.test` to take.
    """
    if not isinstance(path, str):
        raise InputError(
            "data.train.path: name a file of Sudoku puzzles, with 81 digits on each line."
        )
    for key, value in {"train": train, "held_out": held_out, "draws": draws}.items():
        if type(value) is not int or value < 1:
            raise InputError(f"data.train.{key}: expected a whole number from 1, not {value!r}.")
    if held_out_blanks is not None and not _are_blanks([held_out_blanks] * 2):
        raise InputError(f"data.train.held_out_blanks: expected 0 to 81, not {held_out_blanks!r}.")
    if train_blanks is not None and not _are_blanks(train_blanks):
        raise InputError(
            f"data.train.train_blanks: expected [least, most] within 0 to 81, not {train_blanks!r}."
        )
    found = list(islice(read(Path(path).expanduser()), train + held_out))
    if len(found) < train + held_out:
        raise InputError(
            f"{path} has {len(found):,} different puzzles, and data.train.train and "
            f"data.train.held_out ask for {train + held_out:,}."
        )
    held, rng = found[train:], np.random.default_rng(0)
    if held_out_blanks is not None:
        held = [eased(solved, held_out_blanks, rng) for solved in held]
    return Puzzles(held, found[:train], draws, train_blanks)


def read(file: Path) -> Iterator[Solved]:
    """A line's puzzle is its first run of 81 digits, with 0 or a full stop for a blank.

    A puzzle whose solution is an earlier one's is left out. The first line may be a header.
    """
    try:
        lines = file.read_text("utf-8-sig").splitlines()
    except (OSError, UnicodeError) as error:
        raise InputError(f"data.train.path: {file} cannot be read: {error}") from None
    seen = set()
    for number, line in enumerate(lines, 1):
        found = _PUZZLE.search(line)
        if not found:
            if number == 1 or not line.strip() or line.startswith("#"):
                continue
            raise InputError(f"{file}, line {number}: there is no puzzle of 81 digits.")
        puzzle, grids = _solve(found[0])
        if len(grids) != 1:
            count = "several solutions" if grids else "no solution"
            raise InputError(f"{file}, line {number}: the puzzle has {count}.")
        if grids[0].tobytes() not in seen:
            seen.add(grids[0].tobytes())
            yield puzzle, grids[0]


@lru_cache(maxsize=50_000)  # A job makes its dataset several times.
def _solve(cells: str) -> tuple[Board, list[Board]]:
    puzzle = np.array([int(cell) for cell in cells.replace(".", "0")])
    return puzzle, list(islice(solutions(puzzle), 2))


def eased(solved: Solved, blanks: int, rng: np.random.Generator) -> Solved:
    """Return the puzzle with at most so many blanks. More clues cannot add a solution."""
    puzzle, grid = solved
    board = grid.copy()
    board[rng.permutation(np.flatnonzero(puzzle == 0))[:blanks]] = 0
    return board, grid


def as_tokens(solved: Solved) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(solved[0] + BLANK), torch.from_numpy(solved[1] + BLANK)


def _are_blanks(pair: object) -> bool:
    if not isinstance(pair, list | tuple) or [type(each) for each in pair] != [int, int]:
        return False
    return bool(0 <= pair[0] <= pair[1] <= 81)
