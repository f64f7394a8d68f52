"""A plain module as a task: with the loss that it returns, or else with the standard one."""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orchestrator.datainfo import DataInfo
from orchestrator.errors import InputError
from orchestrator.task import Batch, Prediction, Step, Task
from orchestrator.training.arguments import parameters_of
from orchestrator.training.batch_norm import keeping_statistics
from orchestrator.training.batches import rows_of
from orchestrator.training.devices import device_of
from orchestrator.training.randomness import keeping_random_state

_LABEL_NAMES = ("labels", "label", "targets", "target", "y", "y_true", "ground_truth")
_UNUSED_LOSS = (
    "The model returns a loss that does not depend on the labels. It is left out, and the model is "
    "trained on the standard loss alone. To add it, subclass orchestrator.Task."
)
_LOSS_TOLERANCE = 1e-3
_Loss = Literal["standard", "own", "next token"]


class ModuleTask(Task):
    def __init__(self, module: nn.Module, info: DataInfo, standard_loss: bool = False) -> None:
        super().__init__()
        self.module = module
        self._info = info
        self.keywords = tuple(name for name in info.named_inputs if name != "inputs")
        self._label_name, self._needs_labels = _label_parameter(module, info)
        self._losses: dict[bool, _Loss] = {}
        """This has the kind of loss for each value of `training`, once a batch has shown it."""
        if standard_loss or (info.problem and not self._label_name):
            self._losses = {True: "standard", False: "standard"}
        self.remark: str | None = None
        """This tells the user if the module may have meant another loss than it is trained on."""

    def step(self, batch: Batch) -> Step:
        kind = self.loss_kind(batch)
        if kind == "standard" or "soft_logits" in batch:
            found = self.predict(batch)
            return self.score(found if isinstance(found, Tensor) else found.outputs, batch)
        labels = batch.get("labels")
        loss, outputs = _loss_and_outputs(self._call(batch, labels))
        assert loss is not None
        if labels is None:
            return Step(loss)
        if kind == "next token" and outputs is not None:
            outputs, labels = outputs[:, :-1], labels[:, 1:]
        classes = self._info.problem == "classification"
        step = Step(loss, count=(labels != self._info.ignore_label).sum() if classes else None)
        if outputs is not None:
            with contextlib.suppress(InputError):  # They need not be predictions of the labels.
                scored = self.score(outputs.detach(), {"labels": labels})
                step.metrics, step.observed = scored.metrics, scored.observed
        return step

    @property
    def evaluates_standard_loss(self) -> bool:
        """Whether an evaluation is known to score just the outputs of `predict`."""
        return self._losses.get(False) == "standard"

    def loss_kind(self, batch: Batch) -> _Loss:
        """Return which loss the module has in its present mode. The first batch shows it."""
        if self.training not in self._losses:
            find_loss = self._find_loss
            # As a decorator, `disable` would make every command import the compiler, for seconds.
            if "torch._dynamo" in sys.modules:
                find_loss = torch.compiler.disable(find_loss)
            self._losses[self.training] = find_loss(batch)
        return self._losses[self.training]

    def predict(self, batch: Batch) -> Tensor | Prediction:
        blanks = None
        if self._needs_labels:
            dtype = torch.int64 if self._info.problem == "classification" else torch.float32
            shape = (rows_of(batch), *self._info.label_shape)
            blanks = torch.zeros(shape, dtype=dtype, device=device_of(self))
        result = self._call(batch, blanks)
        if isinstance(result, Tensor | Prediction):
            return result
        loss, outputs = _loss_and_outputs(result)
        if loss is not None and self._losses.get(True) == "standard":
            self.remark = self.remark or _UNUSED_LOSS
        if outputs is None:
            raise InputError(
                f"model: it returned a {type(result).__name__}. It should return a tensor of "
                "logits or values, a tuple that starts with one, or a mapping with `logits`."
            )
        return outputs

    def _call(self, batch: Batch, labels: Tensor | None) -> Any:
        inputs = (batch["inputs"],) if "inputs" in batch else ()
        given = {self._label_name: labels} if self._label_name and labels is not None else {}
        return self.module(*inputs, **{name: batch[name] for name in self.keywords}, **given)

    def _find_loss(self, batch: Batch) -> _Loss:
        labels = batch.get("labels")
        try:
            loss, outputs = self._probe(batch, labels)
        except Exception as error:
            if self._needs_labels or "labels" in parameters_of(self.module.forward):
                raise
            self.remark = (
                f"The model is trained on the standard loss. Given the labels as "
                f"`{self._label_name}`, its forward raised {error!r}."
            )
            return "standard"
        if loss is not None and labels is not None and not self._needs_labels:
            with contextlib.suppress(Exception):  # It may need them after all.
                without = self._probe(batch, None)[0]
                if without is not None and torch.allclose(without, loss):
                    return "standard"  # It is an auxiliary loss, such as a router's.
        if loss is None and self._needs_labels:
            raise InputError(
                f"model: its forward needs `{self._label_name}`, and returns no loss. Return one, "
                'as {"loss": …, "logits": …}, or subclass orchestrator.Task.'
            )
        if loss is None:
            return "standard"
        return "next token" if self._is_next_token(loss, outputs, labels) else "own"

    def _probe(self, batch: Batch, labels: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        """Make one more forward pass, which leaves no trace."""
        with (
            keeping_random_state(device_of(self)),
            keeping_statistics(list(self.modules())),
            torch.autocast(device_of(self).type, enabled=False),
        ):
            loss, outputs = _loss_and_outputs(self._call(batch, labels))
        return (
            loss if loss is None else loss.detach(),
            outputs if outputs is None else outputs.detach(),
        )

    def _is_next_token(self, loss: Tensor, logits: Tensor | None, labels: Tensor | None) -> bool:
        """Whether the model shifts its labels, as causal language models do."""
        if logits is None or labels is None or labels.is_floating_point():
            return False
        if labels.ndim != 2 or logits.shape[:-1] != labels.shape:
            return False

        def distance(logits: Tensor, labels: Tensor) -> Tensor:
            flat = logits.flatten(0, 1).float(), labels.flatten().long()
            return (F.cross_entropy(*flat, ignore_index=self._info.ignore_label) - loss).abs()

        shifted = distance(logits[:, :-1], labels[:, 1:])
        return bool(shifted < distance(logits, labels) and shifted < _LOSS_TOLERANCE * loss)


def _label_parameter(module: nn.Module, info: DataInfo) -> tuple[str | None, bool]:
    """Return the name under which `forward` takes labels, and whether it must have them."""
    parameters = list(parameters_of(module.forward).values())
    if not info.problem:
        return None, False
    for parameter in parameters[1:]:
        if parameter.name in _LABEL_NAMES and parameter.name not in info.named_inputs:
            return parameter.name, parameter.default is parameter.empty
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
        return "labels", False
    return None, False


def _loss_and_outputs(result: Any) -> tuple[Tensor | None, Tensor | None]:
    """In a tuple the loss has no axis, or follows the outputs in shape [1], for DataParallel."""
    if isinstance(result, Mapping):
        loss, outputs = result.get("loss"), result.get("logits")
    elif hasattr(result, "logits") or hasattr(result, "loss"):
        loss, outputs = getattr(result, "loss", None), getattr(result, "logits", None)
    else:
        members = result if isinstance(result, tuple | list) else [result]
        tensors = [member for member in members if isinstance(member, Tensor)]
        single = [t for t in tensors if not t.ndim] + [t for t in tensors[1:] if t.shape == (1,)]
        loss = next((tensor for tensor in single if tensor.is_floating_point()), None)
        outputs = next((t for t in tensors if t.ndim and t is not loss), None)
    return (
        loss.squeeze() if isinstance(loss, Tensor) else None,
        outputs if isinstance(outputs, Tensor) else None,
    )
