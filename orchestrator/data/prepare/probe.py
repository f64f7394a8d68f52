"""What the user's dataset, transform and collate function make of a few rows."""

from dataclasses import replace
from typing import Any

from orchestrator.data.io import blocks
from orchestrator.data.loader.augmentation import (
    TRIED_ROWS,
    refuse_augmented_split,
    refuse_random_hooks,
)
from orchestrator.data.loader.hooks import BlockItems, Hooks, set_apart
from orchestrator.data.loader.order import EpochSlice
from orchestrator.data.loader.rows import SplitRows
from orchestrator.data.loader.stores import MemoryStore
from orchestrator.data.prepare.prepared import Prepared
from orchestrator.datainfo import LABEL_MASK

_ROWS = 16


def with_true_shapes(prepared: Prepared, dataset: Any) -> Prepared:
    """Tell the model the shapes that it will get, and refuse a random validation."""
    split, examples = prepared.splits["train"], prepared.examples
    hooks = Hooks(
        prepared.config.model_copy(update={"loader_workers": 0}), prepared.preprocessing["format"]
    )
    if examples.span == 1:
        split = replace(split, shards=split.shards[:1])
    store = MemoryStore(split, examples, examples.starts(split.segments or [split.rows]))
    items = (lambda: dataset) if prepared.datasets else None
    rows = SplitRows(store, examples, hooks, training=True, dataset=items)
    batch = next(rows.batches(_ROWS))

    block = examples.widen(next(store.blocks(EpochSlice(TRIED_ROWS, range(TRIED_ROWS)))))
    set_apart(block)
    if prepared.datasets:
        refuse_augmented_split(prepared.config, hooks, dataset)
        refuse_random_hooks(prepared.config, hooks, dataset, block["index"].tolist())
    else:
        every = range(blocks.length(block))
        refuse_random_hooks(prepared.config, hooks, BlockItems(block), every)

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
    return replace(prepared, info=info, columns=columns)
