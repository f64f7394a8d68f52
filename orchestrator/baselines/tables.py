"""A table's baselines, and the sample that they are fitted on."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from orchestrator.baselines.scoring import Baseline, Plan, Predict
from orchestrator.data.io import blocks
from orchestrator.data.io.blocks import Array, Block
from orchestrator.data.io.shards import StoredSplit
from orchestrator.data.prepare.prepared import Prepared
from orchestrator.datainfo import DataInfo
from orchestrator.runs.baselines import TITLES

MOST_ROWS = 50_000
MOST_COLUMNS = 500
MOST_OUTPUTS = {"linear": 500, "boosted_trees": 50}
"""The limit on classes or targets, times the folds. Boosting grows 100 trees for each."""
_MOST_CELLS = 8_000_000
"""The limit on the folds' samples together, with all their columns."""
# A tree costs time for each column, and again for each cell.
_COLUMNS_TIMES_OUTPUTS = 1000
_CELLS_TIMES_OUTPUTS = 10_000_000
_FEWEST_COLUMNS = 20
_FEWEST_ROWS = 100
_MOST_PIECES = 256


class _Budget(NamedTuple):
    """What can be fitted in a few seconds."""

    estimators: list[str]
    rows: int
    columns: dict[str, int]
    """The number of inputs that each estimator gets."""


def plan(
    folds: Sequence[Prepared], call: Callable[..., Any], class_weights: Sequence[list[float] | None]
) -> Plan:
    """Choose the baselines. `call` reaches `estimators.Models`; `class_weights` is by fold."""
    info = folds[0].info
    widths = [math.prod(fold.info.input_shape) for fold in folds]
    budget = _budget(info, widths)
    samples = [sample(fold.splits["train"], budget.rows) for fold in folds]
    notes = _budget_notes(budget, folds, max(widths))
    estimators = budget.estimators
    if info.classes and any(len(np.unique(rows["labels"])) < 2 for rows in samples):
        notes.append("No linear model and no boosted trees: the rows to fit on have one class.")
        estimators = []

    def fit(name: str) -> list[Predict]:
        for number, (fold, rows) in enumerate(zip(folds, samples, strict=True)):
            sizes = fold.info.category_sizes or (0,) * widths[number]
            flat = rows | {"inputs": _flat(rows["inputs"])}
            if by_class := class_weights[number]:
                flat["weights"] = rows.get("weights", 1) * np.array(by_class)[rows["labels"]]
            call("fit", number, name, flat, sizes, info.num_classes, budget.columns[name])
        return [partial(predict, number) for number in range(len(folds))]

    def predict(number: int, inputs: Array) -> Array:
        return np.array(call("predict", number, _flat(inputs)))

    def fit_constant() -> list[Predict]:
        return [_constant(rows, info) for rows in samples]

    baselines = [Baseline("commonest_class" if info.classes else "mean", fit_constant)]
    baselines += [Baseline(name, partial(fit, name)) for name in estimators]
    return Plan(baselines, notes)


def _budget(info: DataInfo, widths: Sequence[int]) -> _Budget:
    """Size the work. `widths` has each fold's number of inputs."""
    outputs_per_fold = 1 if info.num_classes == 2 else info.output_size
    outputs = len(widths) * outputs_per_fold
    estimators = [name for name, limit in MOST_OUTPUTS.items() if outputs <= limit]
    fitted_outputs = outputs if estimators else 1

    linear_columns = min(max(widths), MOST_COLUMNS)
    affordable_columns = max(_FEWEST_COLUMNS, _COLUMNS_TIMES_OUTPUTS // fitted_outputs)
    tree_columns = min(linear_columns, affordable_columns)
    rows_by_memory = _MOST_CELLS // sum(widths)
    rows_by_time = _CELLS_TIMES_OUTPUTS // (tree_columns * fitted_outputs)
    rows = min(MOST_ROWS, max(_FEWEST_ROWS, min(rows_by_memory, rows_by_time)))
    return _Budget(estimators, rows, {"linear": linear_columns, "boosted_trees": tree_columns})


def _budget_notes(budget: _Budget, folds: Sequence[Prepared], width: int) -> list[str]:
    """Say which rows, inputs and estimators the budget leaves out."""
    info, has_folds = folds[0].info, len(folds) > 1
    notes = []
    training_rows = max(fold.splits["train"].rows for fold in folds)
    if budget.rows < training_rows:
        share = f"{budget.rows:,} of the {training_rows:,} training rows"
        if has_folds:
            share += " of each fold"
        notes.append(f"The baselines were fitted on a sample: {share}.")
    for name in budget.estimators:
        if budget.columns[name] < width:
            notes.append(
                f"The {TITLES[name]} got the {budget.columns[name]:,} of the {width:,} inputs "
                "that are most related to the target."
            )
    left_out = [TITLES[name] for name in MOST_OUTPUTS if name not in budget.estimators]
    if left_out:
        outputs = f"{info.output_size:,} {'classes' if info.classes else 'targets'}"
        if has_folds:
            outputs += f" in {len(folds)} folds"
        notes.append(f"No {' and no '.join(left_out)}: fitting {outputs} would take too long.")
    return notes


class _Stretch(NamedTuple):
    shard: int
    pieces: list[int] | None
    """None stands for the whole shard."""
    rows: int


def sample(split: StoredSplit, rows: int) -> Block:
    """Draw at most `rows` from all over the split, the same each time, in their stored order."""
    stretches = _stretches_to_sample(split, rows)
    total = sum(stretch.rows for stretch in stretches)
    chosen = np.sort(np.random.default_rng(0).choice(total, min(rows, total), replace=False))
    taken = []
    first = 0
    for stretch in stretches:
        within = chosen[(first <= chosen) & (chosen < first + stretch.rows)] - first
        if len(within):
            block = blocks.from_arrow(split.read(stretch.shard, stretch.pieces), split.layout)
            taken.append(blocks.take(block, within))
        first += stretch.rows
    drawn = blocks.join(taken)
    return {name: drawn[name] for name in drawn if name in ("inputs", "labels", "weights")}


def _stretches_to_sample(split: StoredSplit, rows: int) -> list[_Stretch]:
    """List all shards, or of a streamed split some pieces, each a fair sample of its shard."""
    piece_rows = split.piece_rows
    if not piece_rows:
        return [_Stretch(number, None, shard.rows) for number, shard in enumerate(split.shards)]
    pieces = [
        _Stretch(number, [first // piece_rows], min(piece_rows, shard.rows - first))
        for number, shard in enumerate(split.shards)
        for first in range(0, shard.rows, piece_rows)
    ]
    count = min(len(pieces), max(_MOST_PIECES, 2 * math.ceil(rows / piece_rows)))
    spread = np.linspace(0, len(pieces), count, endpoint=False).astype(int).tolist()
    return [pieces[index] for index in spread]


def _constant(rows: Block, info: DataInfo) -> Predict:
    """Predict the classes' shares, or the targets' means. An absent class counts as half a row."""
    labels, weights = rows["labels"], rows.get("weights")
    if info.classes:
        counts = np.bincount(labels, weights, minlength=info.num_classes)
        output = np.log(np.where(counts > 0, counts / counts.sum(), 0.5 / len(labels)))
    else:
        output = np.average(labels.astype(np.float64), axis=0, weights=weights)
    return lambda inputs: np.tile(output, (len(inputs), 1))


def _flat(inputs: Array) -> Array:
    return inputs.reshape(len(inputs), -1)
