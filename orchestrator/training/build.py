"""Building a task from the `model` section."""

import copy

from torch import nn

from orchestrator.config.model import ModelConfig
from orchestrator.config.references import describe
from orchestrator.config.train import TrainConfig
from orchestrator.datainfo import DataInfo
from orchestrator.errors import InputError
from orchestrator.task import Task
from orchestrator.training.arguments import parameters_of
from orchestrator.training.model_factory import check_model_arguments
from orchestrator.training.module_task import ModuleTask
from orchestrator.training.objective import Objective
from orchestrator.training.randomness import keeping_random_state, seed_all
from orchestrator.training.sparse import train_values_of_sparse_parameters

_WIDTH_NAMES = ("d_model", "hidden_size", "width", "dim", "embed_dim", "hidden_dim", "hidden")


def own_module(task: Task) -> nn.Module:
    """Return the module as its author wrote it. Saved weights and name patterns refer to this."""
    return task.module if isinstance(task, ModuleTask) else task


def build_task(
    model: ModelConfig, info: DataInfo, train: TrainConfig | None = None, seed: int = 0
) -> Task:
    """Build a task on the CPU. Its weights depend on `seed`, and on no other random state."""
    objective = Objective(info, train or TrainConfig())
    with keeping_random_state():
        factory = check_model_arguments(model)
        ours = {"data": info} if "data" in parameters_of(factory) else {}
        seed_all(seed)
        module = factory(**{**ours, **copy.deepcopy(model.arguments)})
    if not isinstance(module, nn.Module):
        raise InputError(
            f"model.name: {describe(model.name)} gave a {type(module).__name__}, "
            "not a torch.nn.Module."
        )
    train_values_of_sparse_parameters(module)
    standard_loss = bool(train and (train.loss or train.distill))
    task = module if isinstance(module, Task) else ModuleTask(module, info, standard_loss)
    task.objective = objective
    return task


def model_width(model: ModelConfig, task: Task) -> int | None:
    """Return the model's `model_size`, or else an argument with a usual name for a width."""
    size = getattr(own_module(task), "model_size", None)
    if isinstance(size, int):
        return size
    parameters = parameters_of(check_model_arguments(model))
    values = {name: parameter.default for name, parameter in parameters.items()}
    values.update(model.arguments)
    for name in _WIDTH_NAMES:
        width = values.get(name)
        if type(width) is int:
            return width
    return None
