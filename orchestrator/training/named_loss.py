"""A `train.loss` that names a class or a function, as the loss of each item."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orchestrator.config.references import describe
from orchestrator.config.train import LossConfig
from orchestrator.datainfo import DataInfo
from orchestrator.errors import InputError
from orchestrator.training.arguments import check_arguments, parameters_of
from orchestrator.usercode.resolving import resolve

_KEY = "train.loss"
_OF_TORCH = ("torch.nn.modules.loss", "torch.nn.functional")
# Torch's others would run too, by broadcasting or on standardised targets, and mean nothing.
_SUITED: dict[str | None, dict[Any, Any]] = {
    "classification": {
        nn.CrossEntropyLoss: F.cross_entropy,
        nn.NLLLoss: F.nll_loss,
        nn.MultiMarginLoss: F.multi_margin_loss,
        nn.BCEWithLogitsLoss: F.binary_cross_entropy_with_logits,
    },
    "regression": {
        nn.MSELoss: F.mse_loss,
        nn.L1Loss: F.l1_loss,
        nn.SmoothL1Loss: F.smooth_l1_loss,
        nn.HuberLoss: F.huber_loss,
    },
}
# Each changes what torch's mean divides by.
_REFUSED_ARGUMENTS = {
    "weight": "Use train.class_weights or data.weight.",
    "ignore_index": "The data says which label is ignored.",
    "size_average": "The trainer takes the mean.",
    "reduce": "The trainer takes the mean.",
}
_Takes = Literal["each value", "values in any shape", "whole windows"]


def checked_loss(config: LossConfig) -> Callable[..., Any]:
    """Find the class or function and check its arguments, without calling it."""
    found, given = resolve(config.name, _KEY), config.arguments
    tensors = [] if isinstance(found, type) else [*parameters_of(found)][:2]
    check_arguments(found, given, _KEY, ours=tensors)
    if _is_torchs(found):
        for key in given:
            if key in _REFUSED_ARGUMENTS:
                raise InputError(f"{_KEY}.{key} is not taken. {_REFUSED_ARGUMENTS[key]}")
    if given.get("reduction", "mean") not in ("mean", "none"):
        raise InputError(f"{_KEY}.reduction: the trainer takes the mean. Leave it out.")
    return found


class NamedLoss:
    """Gives a loss for each item, or their mean if the user's code gives nothing else."""

    def __init__(self, config: LossConfig, info: DataInfo, device: torch.device) -> None:
        found, arguments = checked_loss(config), config.arguments
        self.name = describe(config.name).rpartition(":")[2]
        self._torchs = _is_torchs(found)
        self._binary = found in (nn.BCEWithLogitsLoss, F.binary_cross_entropy_with_logits)
        self._first_is_positive = info.positive == 0
        self._takes: _Takes | None = None
        self._of_logs = found in (nn.NLLLoss, F.nll_loss)
        if self._torchs:
            self._check_fit(found, info)
        if "reduction" in parameters_of(found):
            arguments["reduction"] = "none"
        if self._binary and arguments.get("pos_weight") is not None:
            arguments["pos_weight"] = torch.tensor(arguments["pos_weight"]).float().to(device)
        self._loss: Any
        if isinstance(found, type):
            self._loss = found(**arguments)
        else:
            self._loss = functools.partial(found, **arguments)
        if not callable(self._loss):
            raise InputError(f"{_KEY}: a {self.name} cannot be called with (outputs, labels).")
        if isinstance(self._loss, nn.Module):
            if any(parameter.requires_grad for parameter in self._loss.parameters()):
                raise InputError(
                    f"{_KEY}: {self.name} has parameters, which would be neither trained nor "
                    "saved. Make it part of an orchestrator.Task."
                )
            self._loss.to(device)

    def of_classes(self, logits: Tensor, labels: Tensor, one_logit: bool) -> Tensor:
        """`logits` is [items, classes], even if the model gave `one_logit` for each label."""
        if self._binary and self._first_is_positive:  # `pos_weight` is for the positive class.
            return self.of_values(logits[:, 0] - logits[:, 1], 1 - labels.to(logits.dtype))
        if self._binary or (one_logit and not self._torchs):
            return self.of_values(logits[:, 1] - logits[:, 0], labels.to(logits.dtype))
        return self.of_values(logits.log_softmax(1) if self._of_logs else logits, labels)

    def of_values(self, outputs: Tensor, labels: Tensor) -> Tensor:
        loss = self._call(outputs, labels)
        return loss.flatten(1).mean(1) if loss.ndim > 1 else loss

    def of_measured(self, outputs: Tensor, labels: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Return the sum of the losses of the targets under `mask`, and how many those are."""
        self._takes = self._takes or self._find_what_it_takes(outputs, labels)
        if self._takes == "each value":
            outputs = outputs.where(mask, outputs.detach())  # No NaN comes back from the others.
            return self._call(outputs, labels).where(mask, 0).sum(), mask.sum()
        if self._takes == "values in any shape":
            outputs = _one_to_a_row(outputs)
            labels = _one_to_a_row(labels)
            mask = _one_to_a_row(mask)
        complete = mask.reshape(len(mask), -1).all(1)
        count = mask[complete].sum()
        if not count:
            return outputs.sum() * 0, count
        return self._call(outputs[complete], labels[complete]).mean() * count, count

    @torch.no_grad()
    def _find_what_it_takes(self, outputs: Tensor, labels: Tensor) -> _Takes:
        """A loss that averages by itself gets single values, if that makes no difference to it."""
        loss = self._call(outputs, labels)
        if loss.shape == labels.shape:
            return "each value"
        with contextlib.suppress(Exception):  # It may well need the steps of a window.
            one_by_one = self._call(_one_to_a_row(outputs), _one_to_a_row(labels))
            if torch.allclose(one_by_one.mean(), loss.mean(), rtol=1e-4):
                return "values in any shape"
        return "whole windows"

    def _call(self, outputs: Tensor, labels: Tensor) -> Tensor:
        with torch.autocast(outputs.device.type, enabled=False):
            loss = self._loss(outputs, labels)
        if not isinstance(loss, Tensor) or (loss.ndim and len(loss) != len(labels)):
            gave = f"shape {list(loss.shape)}" if isinstance(loss, Tensor) else f"{loss!r:.60}"
            raise InputError(
                f"{_KEY}: {self.name} returned {gave} for {len(labels)} items. It should return "
                "a tensor with a loss for each, or their mean."
            )
        return loss

    def _check_fit(self, found: Any, info: DataInfo) -> None:
        if info.problem == "regression" and info.kind == "dataset":
            return  # Its targets come as the user made them.
        suited = _SUITED.get(info.problem, {})
        if suited and found not in (*suited, *suited.values()):
            raise InputError(
                f"{_KEY}: {self.name} does not fit a {info.problem} target, which it would get as "
                f"{'logits and class indices' if info.classes else 'z-scores'}. Of torch's losses, "
                f"choose from: {', '.join(kind.__name__ for kind in suited)}."
            )
        if self._binary and info.num_classes != 2:
            raise InputError(
                f"{_KEY}: {self.name} needs 2 classes, and the target has {info.num_classes}."
            )


def _one_to_a_row(values: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (values.ndim - 1))


def _is_torchs(found: Any) -> bool:
    return getattr(found, "__module__", None) in _OF_TORCH
