"""The steps of torch's element-wise optimizers, with every number of theirs as a tensor.

Torch's own take all but the rate as constants, which would make a graph for each trial. These work
on the optimizer's own state, so eager updates and checkpoints go on from compiled ones.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import SGD, Adagrad, Adam, AdamW, Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from orchestrator.training.scalars import Flag

Group = Mapping[str, Any]
State = Mapping[str, Tensor]
Changes = list[tuple[Tensor, Tensor]]
"""Each pair is a tensor and its next value."""


def _adam_numbers(group: Group, step: float) -> list[float]:
    rate, (first, second) = group["lr"], group["betas"]
    decay = group["weight_decay"]
    return [
        1 - rate * decay if group["decoupled_weight_decay"] else decay,
        1 - first,
        second,
        1 - second,
        rate / (1 - first**step),
        1 / math.sqrt(1 - second**step),
        group["eps"],
    ]


def _adam(
    group: Group, state: State, weight: Tensor, grad: Tensor, numbers: list[Tensor]
) -> Changes:
    decay, mean_share, square_kept, square_share, step_size, square_correction, eps = numbers
    decayed = weight
    if group["decoupled_weight_decay"]:
        decayed = weight * decay
    else:
        grad = grad + decay * weight
    mean = state["exp_avg"] + mean_share * (grad - state["exp_avg"])
    square = square_kept * state["exp_avg_sq"] + square_share * grad * grad
    moved = decayed - step_size * mean / (square.sqrt() * square_correction + eps)
    return [(weight, moved), (state["exp_avg"], mean), (state["exp_avg_sq"], square)]


def _sgd_numbers(group: Group, step: float) -> list[float]:
    return [group["lr"], group["weight_decay"], group["momentum"], 1 - group["dampening"]]


def _sgd(
    group: Group, state: State, weight: Tensor, grad: Tensor, numbers: list[Tensor]
) -> Changes:
    rate, decay, momentum, undamped = numbers
    grad = grad + decay * weight
    if not group["momentum"]:
        return [(weight, weight - rate * grad)]
    velocity = momentum * state["momentum_buffer"] + undamped * grad
    direction = grad + momentum * velocity if group["nesterov"] else velocity
    return [(weight, weight - rate * direction), (state["momentum_buffer"], velocity)]


def _adagrad_numbers(group: Group, step: float) -> list[float]:
    rate = group["lr"] / (1 + (step - 1) * group["lr_decay"])
    return [rate, group["weight_decay"], group["eps"]]


def _adagrad(
    group: Group, state: State, weight: Tensor, grad: Tensor, numbers: list[Tensor]
) -> Changes:
    rate, decay, eps = numbers
    grad = grad + decay * weight
    total = state["sum"] + grad * grad
    return [(weight, weight - rate * grad / (total.sqrt() + eps)), (state["sum"], total)]


class _Formula(NamedTuple):
    numbers: Callable[[Group, float], list[float]]
    """These are computed on the host, from a group and the number of the coming step."""
    changes: Callable[[Group, State, Tensor, Tensor, list[Tensor]], Changes]


_FORMULAS: dict[type, _Formula] = {
    Adam: _Formula(_adam_numbers, _adam),
    AdamW: _Formula(_adam_numbers, _adam),
    SGD: _Formula(_sgd_numbers, _sgd),
    Adagrad: _Formula(_adagrad_numbers, _adagrad),
}


def has_formula(optimizer: Optimizer) -> bool:
    """Whether its step is one of these as it stands, with no hook and no rare option."""
    if type(optimizer) not in _FORMULAS or "step" in vars(optimizer):
        return False
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        return False
    if _global_optimizer_pre_hooks or _global_optimizer_post_hooks:
        return False
    for group in optimizer.param_groups:
        if group.get("amsgrad") or group["maximize"] or isinstance(group["lr"], Tensor):
            return False
    return True


def has_state(optimizer: Optimizer) -> bool:
    """Whether a step has made the optimizer's state, or it needs none."""
    if any(state and state.get("step", 1) for state in optimizer.state.values()):
        return True
    return type(optimizer) is SGD and not any(group["momentum"] for group in optimizer.param_groups)


class OptimizerFormula:
    """Stands in for `OptimizerStep` in a trace. The state must exist, as it does after a step."""

    on_device = True

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._formula = _FORMULAS[type(optimizer)]
        self._groups = [(group, self._counters(group)) for group in optimizer.param_groups]
        self.traced_numbers: Iterator[Tensor] = iter(())
        """During a trace this yields `numbers`, as inputs of the graph."""

    def structure(self) -> list[bool]:
        """Return what decides the formula besides the optimizer's switches."""
        return [bool(group.get("momentum")) for group, _ in self._groups]

    def is_in_step(self) -> bool:
        """Whether all parameters of a group have had as many steps, as `numbers` assumes."""
        return all(len(set(map(Tensor.item, counters))) <= 1 for _, counters in self._groups)

    def numbers(self) -> list[float]:
        """Return the numbers of the coming step, for all groups."""
        numbers = []
        for group, counters in self._groups:
            numbers += self._formula.numbers(group, counters[0].item() + 1 if counters else 1)
        return numbers

    @torch.no_grad()
    def __call__(self, skip: Flag) -> None:
        for group, _ in self._groups:
            numbers = [next(self.traced_numbers) for _ in self._formula.numbers(group, 1)]
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                state = self._optimizer.state.get(weight, {})
                changes = self._formula.changes(group, state, weight, weight.grad, numbers)
                if "step" in state:
                    changes.append((state["step"], state["step"] + 1))
                for tensor, value in changes:
                    tensor.copy_(tensor.where(skip, value) if isinstance(skip, Tensor) else value)

    def _counters(self, group: Group) -> list[Tensor]:
        """Return the step counts of those of a group's parameters that have had a gradient."""
        states = [self._optimizer.state.get(weight, {}) for weight in group["params"]]
        return [state["step"] for state in states if state.get("step")]
