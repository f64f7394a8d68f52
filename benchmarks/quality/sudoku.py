"""TRM on 9x9 Sudoku boards with 30 blanks, made from real puzzles. The target is 0.80 solved.

Each puzzle is solved, and cells are revealed until 30 blanks are left. More clues cannot add a
solution, so each board has one. No two solved grids are symmetries of each other.
"""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from training import train

from orchestrator import InputError
from orchestrator.models.sudoku import BLANK, augment
from orchestrator.models.sudoku_solver import Board, solutions
from orchestrator.models.trm import TinyRecursiveModel
from orchestrator.storage import Folder
from orchestrator.training.evaluation import evaluate
from orchestrator.training.saved_model import load_model

BLANKS = 30
PUZZLES = {"train": 1000, "validation": 500, "test": 2000}
COPIES = 32
"""Boards from each training puzzle, each with its own blanks and its own symmetry."""


def run(data: Path, out: Path) -> dict[str, float]:
    folders = write_boards(data / "sudoku" / "diabolical.txt", out / "boards")
    metrics = train("sudoku", folders, out)
    return {
        "exact_accuracy": metrics["test/exact_accuracy"],
        "exact_accuracy_one_step": solved_in_one_step(out / "sudoku", folders["test"]),
        "validation_exact_accuracy": metrics["val/exact_accuracy"],
        "rows": int(metrics["test/rows"]),
    }


def solved_in_one_step(run_folder: Path, boards: Path) -> float:
    task = load_model(Folder.at(run_folder / "best")).task
    assert isinstance(task, TinyRecursiveModel)
    task.eval_steps = 1
    inputs, labels = (
        torch.from_numpy(np.load(boards / f"all__{name}.npy")).long().split(250)
        for name in ("inputs", "labels")
    )
    batches = ({"inputs": x, "labels": y} for x, y in zip(inputs, labels, strict=True))
    return evaluate(task, batches)["exact_accuracy"]


def write_boards(source: Path, root: Path) -> dict[str, Path]:
    """One folder of .npy files for each split, from successive puzzles of the file."""
    puzzles, rng = unrelated_puzzles(source), np.random.default_rng(0)
    torch.manual_seed(0)
    for split, count in PUZZLES.items():
        taken = list(itertools.islice(puzzles, count))
        if len(taken) < count:
            raise InputError(f"{source} has too few puzzles.")
        if split == "train":
            boards = [augment(*reveal(*solved, rng)) for solved in taken * COPIES]
        else:
            boards = [reveal(*solved, rng) for solved in taken]
        (root / split).mkdir(parents=True)
        for name, rows in zip(("inputs", "labels"), zip(*boards, strict=True), strict=True):
            np.save(root / split / f"all__{name}.npy", torch.stack(rows).numpy().astype(np.uint8))
        description = {"vocab_size": 11, "seq_len": 81, "ignore_label_id": 0}
        (root / split / "dataset.json").write_text(json.dumps(description))
    return {split: root / split for split in PUZZLES}


def unrelated_puzzles(source: Path) -> Iterator[tuple[Board, Board]]:
    """(puzzle, grid) for the puzzles with one solution that is unlike every earlier one."""
    seen = set()
    for line in source.read_text().splitlines():
        puzzle = np.array([int(digit) for digit in line.split()[1]])
        grids = list(itertools.islice(solutions(puzzle), 2))
        if len(grids) == 1 and (puzzle == 0).sum() >= BLANKS:
            if (mark := invariant(grids[0])) not in seen:
                yield puzzle, grids[0]
            seen.add(mark)


def invariant(grid: Board) -> frozenset[tuple[int, ...]]:
    """What no symmetry changes: the cycles of the permutations between two rows or two columns."""
    marks = []
    for lines in (grid.reshape(9, 9), grid.reshape(9, 9).T):
        moves = lines.argsort(axis=1)[:, lines - 1]  # [a, b, i]: where a has digit i of b
        power, fixed = moves, np.zeros((9, 9), dtype=np.int64)
        for _ in range(3):  # The fixed points of the powers 2 to 4 count the short cycles.
            power = np.take_along_axis(moves, power, axis=2)
            fixed = 10 * fixed + (power == np.arange(9)).sum(axis=2)
        marks.append(tuple(sorted(fixed.flatten().tolist())))
    return frozenset(marks)


def reveal(
    puzzle: Board, grid: Board, rng: np.random.Generator
) -> tuple[torch.Tensor, torch.Tensor]:
    """Inputs and labels as tokens, with all but `BLANKS` of the puzzle's blanks filled in."""
    board = grid.copy()
    board[rng.choice(np.flatnonzero(puzzle == 0), BLANKS, replace=False)] = 0
    return torch.from_numpy(board + BLANK), torch.from_numpy(grid + BLANK)
