"""Sudoku as an exact cover, searched with Python's integers as bit sets."""

import functools
import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from orchestrator import InputError

Board = NDArray[np.int64]
"""[cells], row by row: a digit from 1, or 0 for a blank."""

BOXES = {4: (2, 2), 6: (2, 3), 9: (3, 3)}
"""For each side of a board, the height and width of its boxes."""


def side_of(cells: int) -> int:
    """The side of a board with this many cells."""
    side = math.isqrt(cells)
    if side**2 != cells or side not in BOXES:
        raise InputError(f"A Sudoku board has 16, 36 or 81 cells, not {cells}.")
    return side


def solutions(board: Board, rng: np.random.Generator | None = None) -> Iterator[Board]:
    """Every solution, one at a time; with `rng`, in a random order."""
    side = side_of(len(board))
    if board.min() < 0 or board.max() > side:
        raise InputError(f"The cells of a {side}x{side} Sudoku board hold 0 to {side}.")
    needs, rivals = _rules(side)
    allowed, made = (1 << side**3) - 1, 0
    for cell, digit in enumerate(board.tolist()):
        if digit:
            move = cell * side + digit - 1
            if not allowed >> move & 1:
                return
            allowed &= ~rivals[move]
            made |= 1 << move
    unmet = [need for need in needs if not need & made]
    for moves in _search(unmet, allowed, made, rivals, rng):
        yield np.array([move % side + 1 for move in _members(moves)], dtype=np.int64)


def count_solutions(board: Board, limit: int = 2) -> int:
    """How many solutions there are, counting no further than `limit`."""
    return sum(1 for _ in zip(range(limit), solutions(board), strict=False))


def _search(
    unmet: list[int], allowed: int, made: int, rivals: list[int], rng: np.random.Generator | None
) -> Iterator[int]:
    """The sets of moves that meet every need once. The need with the fewest moves goes first."""
    if not unmet:
        yield made
        return
    tightest, fewest = 0, math.inf
    for need in unmet:
        count = (need & allowed).bit_count()
        if count < fewest:
            tightest, fewest = need, count
            if count <= 1:
                break
    moves = list(_members(tightest & allowed))
    if rng is not None:
        rng.shuffle(moves)
    for move in moves:
        bit = 1 << move
        rest = [need for need in unmet if not need & bit]
        yield from _search(rest, allowed & ~rivals[move], made | bit, rivals, rng)


@functools.cache
def _rules(side: int) -> tuple[list[int], list[int]]:
    """The sets of moves of which exactly one must be made, and what each move rules out.

    Move `cell * side + d` writes the digit d + 1 into the cell.
    """
    height, width = BOXES[side]
    needs: dict[tuple[object, ...], int] = {}
    for move, (row, column, digit) in enumerate(np.ndindex(side, side, side)):
        box = (row // height, column // width)
        for key in (
            ("cell", row, column),
            ("row", row, digit),
            ("column", column, digit),
            ("box", box, digit),
        ):
            needs[key] = needs.get(key, 0) | 1 << move
    rivals = [0] * side**3
    for need in needs.values():
        for move in _members(need):
            rivals[move] |= need
    return list(needs.values()), rivals


def _members(bits: int) -> Iterator[int]:
    """The positions of the set bits, from the lowest."""
    while bits:
        lowest = bits & -bits
        yield lowest.bit_length() - 1
        bits ^= lowest
