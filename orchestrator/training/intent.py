"""What a model says about its own training: kept where that can be done, and else refused."""

from collections.abc import Callable
from typing import Any

from torch import nn

from orchestrator.errors import InputError
from orchestrator.task import Task

_OWN_LOOP = ("training_step", "configure_optimizers")


def refuse_own_loop(model: Any) -> None:
    """Refuse a module, or its class, that has a training loop of its own."""
    kind = model if isinstance(model, type) else type(model)
    lightning = any(base.__name__ == "LightningModule" for base in kind.__mro__)
    if not issubclass(kind, Task) and (lightning or all(hasattr(kind, n) for n in _OWN_LOOP)):
        raise InputError(
            f"model: {kind.__name__} trains by itself, as a LightningModule does, and its "
            "training_step and configure_optimizers would be ignored here. Keep the script that "
            "builds its Trainer, and name that under `run:`. `orchestrator init train.py` writes "
            "such a file."
        )


def note_ignored_methods(module: nn.Module, notice: Callable[[str], None]) -> None:
    if isinstance(module, Task):
        return
    for name in _OWN_LOOP:
        if hasattr(module, name):
            notice(f"Warning: the model's {name} is not called. The settings take its place.")


def start_training(task: Task, module: nn.Module, notice: Callable[[str], None]) -> None:
    """Set train mode, except in the parts of `module` that its author left in eval mode.

    A module that is in eval mode as a whole, as `from_pretrained` gives it, is meant to be trained.
    """
    in_eval_mode = {name: part for name, part in module.named_modules() if not part.training}
    task.train()
    if "" in in_eval_mode:
        if any(map(_depends_on_mode, in_eval_mode.values())):
            notice("The model was in eval mode as a whole, and is put in train mode.")
        return
    for part in in_eval_mode.values():
        part.training = False
    outermost = [name for name in in_eval_mode if name.rpartition(".")[0] not in in_eval_mode]
    names = [name for name in outermost if any(map(_depends_on_mode, in_eval_mode[name].modules()))]
    if names:
        notice(
            f"The model left {', '.join(names[:5])} in eval mode, and so it stays: no dropout, and "
            "fixed batch statistics. If that is not meant, call train() on it in __init__."
        )


def _depends_on_mode(layer: nn.Module) -> bool:
    return "Dropout" in type(layer).__name__ or getattr(layer, "track_running_stats", False)
