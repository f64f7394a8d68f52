"""Inputs to try a model on before it is exported, and what it makes of them."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from orchestrator.data.prepare.preprocessor import Preprocessor, joined
from orchestrator.datainfo import DataInfo
from orchestrator.errors import InputError
from orchestrator.inference.ensemble import as_prediction
from orchestrator.task import Prediction
from orchestrator.training.saved_model import HOOKS, SavedModel

ROWS = 7


def example_inputs(saved: SavedModel, example: Any) -> dict[str, Tensor]:
    """Return `ROWS` encoded rows: the example's first, repeated if too few, or random ones."""
    if example is None:
        others = saved.preprocessing.get("others", {})
        infos = [saved.info, *(_fold_info(saved, other["info"]) for other in others.values())]
        return dict(joined(["", *others], [_random_inputs(info) for info in infos]))
    preprocessor = Preprocessor.from_json(saved.preprocessing)
    with saved.running():
        batch = next(preprocessor.batches(example, ROWS, labelled=False), None)
    if batch is None:
        raise InputError("The example has no rows.")
    if saved.info.kind == "text":
        for name in batch.keys() & {"inputs", "segments"}:
            padding = saved.info.input_shape[0] - batch[name].shape[1]
            batch[name] = F.pad(batch[name], (0, padding))
    return {name: rows[torch.arange(ROWS) % len(rows)] for name, rows in batch.items()}


def outputs_for(saved: SavedModel, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    try:
        with saved.running():
            return named_outputs(saved.task.predict(inputs))
    except NotImplementedError as error:
        raise InputError(f"This model cannot be exported: {error}.") from None


def named_outputs(result: Tensor | Prediction) -> dict[str, Tensor]:
    outputs, embeddings = as_prediction(result)
    if embeddings is None:
        return {"outputs": outputs}
    return {"outputs": outputs, "embeddings": embeddings}


def has_hooks(saved: SavedModel) -> bool:
    """Tell whether the user's `transform` or `collate` changes the encoded rows."""
    return bool(saved.preprocessing["settings"].keys() & HOOKS)


def _fold_info(saved: SavedModel, stored: Any) -> DataInfo:
    """Describe another fold's inputs. A transform must shape them as it does the first fold's."""
    info = DataInfo.from_json(stored)
    if has_hooks(saved):
        return replace(saved.info, category_sizes=info.category_sizes)
    return info


def _random_inputs(info: DataInfo) -> dict[str, Tensor]:
    if info.kind == "dataset" or set(info.named_inputs) - {"inputs", "lengths", "segments"}:
        raise InputError(
            "This model's inputs come from your own code, so only an example shows their "
            "types. Name data like the training data: --example file.py:function."
        )
    shape = (ROWS, *info.input_shape)
    generator = torch.Generator().manual_seed(0)
    if info.vocab_size is None:
        inputs = {"inputs": _with_codes(torch.randn(shape, generator=generator), info, generator)}
    else:
        inputs = {"inputs": torch.randint(info.vocab_size, shape, generator=generator)}
    if "lengths" in info.named_inputs:
        inputs["lengths"] = torch.randint(1, shape[1] + 1, (ROWS,), generator=generator)
    if "segments" in info.named_inputs:
        inputs["segments"] = torch.zeros_like(inputs["inputs"])
    return inputs


def _with_codes(numbers: Tensor, info: DataInfo, generator: torch.Generator) -> Tensor:
    """Put valid codes in the columns of categories, since a model looks them up in a table."""
    sizes = torch.tensor(info.category_sizes)
    flat = numbers.reshape(ROWS, -1)
    if not sizes.any():
        return numbers
    if len(sizes) != flat.shape[1]:
        raise InputError(
            "This model's transform changes the table's columns, so only an example shows which "
            "inputs hold a category's code. Name data like the training data: --example FILE."
        )
    codes = (torch.rand(flat.shape, generator=generator) * sizes).floor()
    return torch.where(sizes > 0, codes, flat).reshape(numbers.shape)
