"""A folder that the transformers library's `from_pretrained` opens."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from orchestrator.checkpoint.model_folder import read_description, require_single
from orchestrator.config.model import NAME
from orchestrator.config.references import SHIPPED_MODELS
from orchestrator.data.kinds.text_encoder import TextEncoder
from orchestrator.data.prepare.preprocessor import Preprocessor
from orchestrator.errors import InputError
from orchestrator.storage import Folder
from orchestrator.training.saved_model import load_model


def write_transformers(folder: Folder, adapter: bool, path: Path) -> None:
    name = read_description(require_single(folder, "export"))["model"]["name"]
    if name not in (NAME, SHIPPED_MODELS[NAME]):
        raise InputError(f"The transformers format is for model: transformers, and this is {name}.")
    saved = load_model(folder)
    encoder = Preprocessor.from_json(saved.preprocessing).encoder
    task: Any = saved.task
    assert isinstance(encoder, TextEncoder)
    targets = encoder.columns
    if targets.scales:
        means = targets.decode_targets(np.zeros(len(targets.scales))).tolist()
        if not task.use_units(targets.targets, targets.target_scale, means):
            _add_means_in_last_norm(task.model, means, targets.target_scale)
    side = task.prepare_export(encoder.tokenizer.padding)
    task.save_pretrained(path, adapter)
    for file, content in encoder.tokenizer.files(encoder.max_length, side).items():
        (path / file).write_text(content, "utf-8")


@torch.no_grad()
def _add_means_in_last_norm(
    model: nn.Module, means: Sequence[float], scales: Sequence[float]
) -> None:
    """Add the targets' means through the last norm's bias, since a decoder's head has none."""
    called: list[nn.Module] = []
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.LayerNorm)]

    def record_call(layer: nn.Module, *_: Any) -> None:
        called.append(layer)

    hooks = [layer.register_forward_hook(record_call) for layer in layers]
    tokens = torch.ones(1, 2, dtype=torch.int64)
    wanted = model(input_ids=tokens).logits.double() + torch.tensor(means)
    for hook in hooks:
        hook.remove()
    norm, head = called[-2:]
    if isinstance(norm, nn.LayerNorm) and norm.bias is not None and isinstance(head, nn.Linear):
        shift = torch.linalg.pinv(head.weight.double()) @ torch.tensor(means).double()
        norm.bias.add_(shift.to(norm.bias))
    errors = (model(input_ids=tokens).logits.double() - wanted).abs()
    if (errors > 1e-3 * torch.tensor(scales) + 1e-5 * wanted.abs()).any():
        raise InputError(
            "This regression cannot be exported as --format transformers: its architecture has no "
            "bias that could hold the target's mean, so every output would be off by "
            f"{', '.join(f'{mean:.6g}' for mean in means)}. Use --format mlflow."
        )
