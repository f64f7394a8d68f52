"""Building the optimizer: its parameter groups, and a second one for those it cannot take."""

import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from orchestrator.config.optimizer import OptimizerConfig
from orchestrator.config.references import describe
from orchestrator.errors import InputError, suggest
from orchestrator.task import Task
from orchestrator.training.arguments import check_arguments, parameters_of
from orchestrator.training.build import own_module
from orchestrator.training.finetune import matching_parameters
from orchestrator.training.scalars import on_host
from orchestrator.training.sparse import sparse_layers
from orchestrator.usercode.resolving import resolve

_BUILT_IN: dict[str, Callable[..., Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adam": torch.optim.Adam,
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
}
_GROUP_KEYS = ("params", "weight_decay", "lr_scale")


def build_optimizer(
    config: OptimizerConfig,
    task: Task,
    lr_scales: Mapping[str, float],
    notice: Callable[[str], None],
    trained: Callable[[nn.Parameter], torch.Tensor] = lambda parameter: parameter,
    for_graphs: bool = False,
) -> Optimizer:
    """Build the optimizer over the parameters that are not frozen, which are on their device.

    `trained` gives what this worker updates of a parameter.
    """
    groups = _groups(task, config.lr, lr_scales)
    groups = [group | {"params": list(map(trained, group["params"]))} for group in groups]
    if isinstance(config.name, str) and config.name in _BUILT_IN:
        return _built_in_optimizer(config.name, config.arguments, groups, task, for_graphs)
    return _user_optimizer(config, groups, task, notice)


def _built_in_optimizer(
    name: str, arguments: dict[str, Any], groups: list[dict[str, Any]], task: Task, for_graphs: bool
) -> Optimizer:
    betas = arguments.get("betas")
    if isinstance(betas, list):
        arguments["betas"] = tuple(float(beta) if type(beta) is int else beta for beta in betas)
    arguments.update(_fastest(name, arguments, task, for_graphs))
    try:
        return _with_momentum(_BUILT_IN[name](groups, **arguments))
    except (ValueError, TypeError, IndexError, RuntimeError) as error:
        raise InputError(f"optimizer: {name} refuses its settings. {error}") from None


def _user_optimizer(
    config: OptimizerConfig, groups: list[dict[str, Any]], task: Task, notice: Callable[[str], None]
) -> Optimizer:
    try:
        optimizer = _with_fallback(checked_factory(config), groups, config.arguments, task, notice)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(
            f"optimizer: {describe(config.name)} refuses its settings or the model. {error}"
        ) from None
    if not isinstance(optimizer, Optimizer):
        raise InputError(f"optimizer.name: {describe(config.name)} is no torch optimizer.")
    closure = parameters_of(optimizer.step).get("closure")
    if closure and closure.default is closure.empty:
        raise InputError(
            f"optimizer.name: {describe(config.name)} evaluates the loss several times in a step, "
            "which the trainer does not do."
        )
    return optimizer


def checked_factory(config: OptimizerConfig) -> Callable[..., Any]:
    """Return the class or function that the user named, with its arguments' names checked."""
    factory = resolve(config.name, "optimizer.name")
    check_arguments(factory, config.arguments, "optimizer", ours=list(parameters_of(factory))[:1])
    return factory


def _groups(task: Task, lr: float, lr_scales: Mapping[str, float]) -> list[dict[str, Any]]:
    """Make a group for each pair of decay and rate. The user's scales multiply the model's own."""
    declared: dict[nn.Parameter, Mapping[str, Any]] = {}
    for group in task.parameter_groups():
        unknown = group.keys() - _GROUP_KEYS
        if unknown:
            key = min(unknown)
            raise InputError(f"model: a parameter group has {key!r}. {suggest(key, _GROUP_KEYS)}")
        declared.update(dict.fromkeys(group["params"], group))
    scales: dict[nn.Parameter, float] = {}
    for pattern, scale in lr_scales.items():
        found = matching_parameters(own_module(task), pattern, "train.lr_scales")
        scales.update(dict.fromkeys(found, scale))
    members: dict[tuple[float | None, float], list[nn.Parameter]] = {}
    for parameter in task.parameters():
        if parameter.requires_grad:
            group = declared.get(parameter, {})
            scale = group.get("lr_scale", 1.0) * scales.get(parameter, 1.0)
            members.setdefault((group.get("weight_decay"), scale), []).append(parameter)
    if not members:
        raise InputError("model: it has no parameter to train, or train.freeze covers them all.")
    groups = []
    for (decay, scale), parameters in members.items():
        settings: dict[str, Any] = {"params": parameters, "lr": lr * scale}
        if decay is not None:
            settings["weight_decay"] = decay
        groups.append(settings)
    return groups


def _fastest(
    name: str, arguments: Mapping[str, Any], task: Task, for_graphs: bool
) -> dict[str, bool]:
    """Return the options for the fused kernel wherever that is safe, unless the user chose."""
    if sparse_layers(task) or "fused" in arguments or "foreach" in arguments:
        return {}
    parameters = [p for p in task.parameters() if p.requires_grad]
    device = parameters[0].device
    on_device = for_graphs and not on_host(device)
    # Fused kernels assume that a parameter and its state have one layout, and a loaded state is
    # contiguous.
    if not all(p.is_floating_point() and p.is_contiguous() for p in parameters):
        return {"foreach": True}
    if arguments.get("momentum") and (arguments.get("dampening") or not on_device):
        return {"foreach": True}
    if name == "adagrad" and device.type != "cpu":
        return {"foreach": True}
    return {"fused": True}


def _with_momentum(optimizer: Optimizer) -> Optimizer:
    """Fused SGD fails if only some parameters have a momentum yet. Undamped, 0 is as none."""
    for group in optimizer.param_groups:
        if group.get("momentum") and group["fused"] and not group["dampening"]:
            for parameter in group["params"]:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


class CombinedOptimizer(Optimizer):
    """Makes several optimizers act as one. They work on its groups and its state."""

    def __init__(self, parts: Sequence[Optimizer], lr: float) -> None:
        super().__init__([group for part in parts for group in part.param_groups], {"lr": lr})
        self.parts = parts
        self._share()

    def step(self, closure: Any = None) -> Any:
        for part in self.parts:
            part.step()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._share()

    def _share(self) -> None:
        groups = iter(self.param_groups)
        for part in self.parts:
            part.state = self.state
            part.param_groups = [next(groups) for _ in part.param_groups]


def _with_fallback(
    factory: Callable[..., Any],
    groups: list[dict[str, Any]],
    arguments: Mapping[str, Any],
    model: nn.Module,
    notice: Callable[[str], None],
) -> Any:
    """Build the optimizer, with a second one for the parameters that it cannot take.

    Muon takes only real matrices, and SparseAdam only sparse embeddings.
    """
    kind = factory
    if not isinstance(kind, type):
        try:
            return factory([dict(group) for group in groups], **arguments)
        except ValueError as error:
            if not _muon_got_other_than_matrices(error):
                raise
            kind = torch.optim.Muon
    parameters = [p for group in groups for p in group["params"]]
    fallback: Callable[..., Optimizer]
    if issubclass(kind, torch.optim.Muon):
        suited = {p for p in parameters if p.ndim == 2 and not p.is_complex()}
        fallback, shared = torch.optim.AdamW, ("lr", "weight_decay")
    elif issubclass(kind, torch.optim.SparseAdam) and sparse_layers(model):
        suited = {layer.weight for layer in sparse_layers(model)}.intersection(parameters)
        fallback, shared = torch.optim.Adam, ("lr", "betas", "eps", "maximize")  # type: ignore[assignment]
    else:
        suited = set(parameters)
    if len(suited) == len(parameters):
        return factory(groups, **arguments)

    notice(
        f"{kind.__name__} trains {len(suited)} of the model's {len(parameters)} tensors. It cannot "
        f"take the others, which {fallback.__name__} trains at the same rate."
    )
    parts = [factory(_restricted(groups, suited), **arguments)] if suited else []
    shared_arguments = {key: value for key, value in arguments.items() if key in shared}
    parts.append(fallback(_restricted(groups, set(parameters) - suited), **shared_arguments))
    return CombinedOptimizer(parts, arguments["lr"])


def _muon_got_other_than_matrices(error: ValueError) -> bool:
    """Torch has no error type for this, so look at the Muon that the error came from, if any."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        optimizer = frame.f_locals.get("self")
        if isinstance(optimizer, torch.optim.Muon):
            groups = getattr(optimizer, "param_groups", [])  # It checks its settings first.
            return any(p.ndim != 2 for group in groups for p in group["params"])
    return False


def _restricted(groups: list[dict[str, Any]], wanted: set[Any]) -> list[dict[str, Any]]:
    """Return the groups with only the wanted parameters, leaving out those that have none."""
    restricted = []
    for group in groups:
        parameters = [parameter for parameter in group["params"] if parameter in wanted]
        if parameters:
            restricted.append({**group, "params": parameters})
    return restricted
