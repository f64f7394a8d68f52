import itertools

import numpy as np
import pytest
import torch

from orchestrator import InputError
from orchestrator.models import sudoku
from orchestrator.models.sudoku_solver import count_solutions, solutions

BOX = {4: (2, 2), 6: (2, 3), 9: (3, 3)}


def units(side):
    """The cells of each row, column and box."""
    cells, (height, width) = np.arange(side**2).reshape(side, side), BOX[side]
    corners = itertools.product(range(0, side, height), range(0, side, width))
    boxes = [cells[r : r + height, c : c + width].flatten() for r, c in corners]
    return [unit.tolist() for unit in (*cells, *cells.T, *boxes)]


def is_solved(grid, side):
    digits = list(range(1, side + 1))
    return all(sorted(int(grid[cell]) for cell in unit) == digits for unit in units(side))


def by_backtracking(board, side):
    """Every solution, by trying each digit in the first blank."""
    board, all_units = [int(digit) for digit in board], units(side)

    def fill():
        if 0 not in board:
            yield tuple(board)
            return
        cell = board.index(0)
        taken = {board[peer] for unit in all_units if cell in unit for peer in unit}
        for digit in set(range(1, side + 1)) - taken:
            board[cell] = digit
            yield from fill()
        board[cell] = 0

    return list(fill())


def test_the_empty_4x4_board_has_its_288_solutions():
    empty = np.zeros(16, dtype=np.int64)
    assert count_solutions(empty, limit=1000) == 288
    assert count_solutions(empty) == 2


@pytest.mark.parametrize(("side", "blanks"), [(4, 13), (6, 24), (9, 45)])
def test_the_solver_finds_what_backtracking_finds(side, blanks):
    rng = np.random.default_rng(0)
    counts = []
    for grid in sudoku.generate(4, side=side, blanks=0).tensors[1].numpy() - 1:
        grid[rng.permutation(side**2)[:blanks]] = 0
        expected = by_backtracking(grid, side)
        assert sorted(tuple(found.tolist()) for found in solutions(grid)) == sorted(expected)
        counts.append(len(expected))
    assert max(counts) > 1


@pytest.mark.parametrize("clues", [{0: 1, 3: 1}, {0: 1, 12: 1}, {0: 1, 5: 1}, {0: 1, 1: 2, 6: 3}])
def test_contradicting_clues_have_no_solution(clues):
    board = np.zeros(16, dtype=np.int64)
    board[list(clues)] = list(clues.values())
    assert count_solutions(board) == 0


@pytest.mark.parametrize("board", [[0] * 80, [0] * 25, [5] + [0] * 15, [-1] + [0] * 15])
def test_the_solver_refuses_what_is_no_board(board):
    with pytest.raises(InputError, match="Sudoku board"):
        count_solutions(np.array(board))


@pytest.mark.parametrize(("side", "blanks"), [(4, 11), (6, 23), (9, 30), (9, 44)])
def test_each_generated_puzzle_has_one_solution_and_that_is_its_label(side, blanks):
    for inputs, labels in sudoku.generate(6, side=side, blanks=blanks):
        assert inputs.dtype == labels.dtype == torch.int64
        assert (inputs == 1).sum() == blanks
        assert is_solved(labels - 1, side)
        assert by_backtracking(inputs - 1, side) == [tuple((labels - 1).tolist())]


def test_the_seed_alone_decides_the_puzzles():
    first, again, other = (sudoku.generate(5, seed=seed).tensors for seed in (3, 3, 4))
    assert torch.equal(first[0], again[0])
    assert len(torch.cat([first[1], other[1]]).unique(dim=0)) == 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"side": 5}, "side"),
        ({"blanks": 81}, "blanks"),
        ({"rows": 0}, "rows"),
        ({"side": 4, "blanks": 13}, "Ask for fewer"),  # A 4x4 puzzle needs 4 clues.
    ],
)
def test_the_generator_refuses_the_impossible(arguments, message):
    with pytest.raises(InputError, match=message):
        sudoku.generate(**{"rows": 1} | arguments)


@pytest.mark.parametrize("side", [4, 6, 9])
def test_an_augmented_puzzle_is_solved_by_its_augmented_label_alone(side):
    torch.manual_seed(0)
    puzzle, solution = sudoku.generate(1, side=side, blanks=2 * side)[0]
    for _ in range(20):
        inputs, labels = sudoku.augment(puzzle, solution)
        assert (inputs == 1).sum() == 2 * side
        assert is_solved(labels - 1, side)
        assert by_backtracking(inputs - 1, side) == [tuple((labels - 1).tolist())]


def test_augmentation_reaches_every_symmetry_of_the_cells():
    """2 bands, 2 stacks and 4 pairs of lines can each be swapped, and the board transposed."""
    torch.manual_seed(0)
    marks = -1 - torch.arange(16)  # No tokens, so they only move.
    orders = {tuple(sudoku.augment(marks, marks)[1].tolist()) for _ in range(1500)}
    assert len(orders) == 2**7


def test_augmentation_relabels_digits_and_keeps_padding_blanks_and_types():
    torch.manual_seed(0)
    board = torch.tensor([0, 1, 1, 1] + [2] * 12, dtype=torch.uint8)
    seen = set()
    for _ in range(40):
        inputs, _ = sudoku.augment(board, board)
        assert inputs.dtype == torch.uint8
        assert inputs.sort().values[:4].tolist() == [0, 1, 1, 1]
        seen.add(int(inputs.max()))
    assert seen == {2, 3, 4, 5}
