"""What the user's dataset, transform and collate function make of a few rows."""

from dataclasses import replace
from typing import Any

import torch

from orchestrator.data.loader.hooks import Hooks
from orchestrator.data.loader.rows import SplitRows
from orchestrator.data.loader.stores import MemoryStore
from orchestrator.data.prepare.prepared import Prepared
from orchestrator.datainfo import LABEL_MASK

_ROWS = 16


def with_true_shapes(prepared: Prepared, dataset: Any) -> Prepared:
    """Tell the model the shapes that it will get, and warn of a random validation."""
    split, examples, hooks = (
        prepared.splits["train"],
        prepared.examples,
        Hooks(prepared.config.model_copy(update={"loader_workers": 0})),
    )
    if examples.span == 1:
        split = replace(split, shards=split.shards[:1])
    store = MemoryStore(split, examples, examples.starts(split.segments or [split.rows]))
    items = (lambda: dataset) if prepared.datasets else None
    rows = SplitRows(store, examples, hooks, training=True, dataset=items)
    batch, again = (next(rows.batches(_ROWS, seed=seed)) for seed in (0, 1))

    notes = list(prepared.notes)
    is_random = not all(torch.equal(batch[n].nan_to_num(), again[n].nan_to_num()) for n in batch)
    if is_random and prepared.config.transform and not hooks.knows_training:
        notes.append(
            "The training rows vary at random, and data.transform also sees the rows that are "
            "scored. If it augments them, give it a parameter `training` and do so only then."
        )
    shapes = {name: tuple(values.shape[1:]) for name, values in batch.items()}
    shapes.pop("soft_logits", None)
    if prepared.info.masks_gaps:
        shapes.pop(LABEL_MASK, None)
    if prepared.config.weight:  # Otherwise an input of the user's has that name.
        del shapes["weights"]
    inputs, labels = shapes.pop("inputs", ()), shapes.pop("labels", ())
    info = replace(prepared.info, input_shape=inputs, label_shape=labels, named_inputs=shapes)
    columns = prepared.columns or [
        (name, f"{values.dtype}, shape {list(values.shape[1:])}") for name, values in batch.items()
    ]
    return replace(prepared, info=info, notes=notes, columns=columns)
