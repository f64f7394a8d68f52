"""The standard losses and metrics, behind `Task.score`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from orchestrator.config.train import DistillConfig, LossConfig, TrainConfig
from orchestrator.datainfo import DataInfo
from orchestrator.errors import InputError
from orchestrator.task import Batch, Step
from orchestrator.training import named_metrics
from orchestrator.training.batches import label_mask, row_weights
from orchestrator.training.class_weights import in_class_order
from orchestrator.training.named_loss import NamedLoss

_LOSSES = {"classification": ("cross_entropy", "binary"), "regression": ("mse", "mae", "huber")}


class Objective:
    """Scores outputs against `batch["labels"]`, in fp32 whatever the autocast.

    With gradients on it is the training loss, with label smoothing and distillation. With
    gradients off it is the hard loss, and adds the metrics that only evaluation reports.

    Class and row weights count in both losses, and in no metric. The step's count is then the sum
    of its weights, so that micro-batches and workers add up to the weighted mean of all items.
    """

    def __init__(self, info: DataInfo, train: TrainConfig) -> None:
        _check_settings(info, train)
        self.info = info
        self.loss = train.loss
        self.huber_delta = train.huber_delta
        self.distill = train.distill or DistillConfig()
        self.smoothing = train.label_smoothing
        self.metrics = named_metrics.NamedMetrics(train.metrics, info)
        self.trained = False
        """It has given a loss that has a gradient."""
        self.weighted_rows = False
        """One of those had row weights."""
        assert train.class_weights != "balanced", "see with_balanced_weights"
        self.by_class = in_class_order(train.class_weights, info) if train.class_weights else None
        if self.smoothing and self.by_class and not all(self.by_class):
            raise InputError("train.class_weights: with train.label_smoothing none can be 0.")
        self._device: torch.device | None = None
        self._class_weights: Tensor | None = None
        self._named: NamedLoss | None = None
        # A table's training rows all have a target, and masking them slows a small model down.
        self._every_label_counts = info.kind == "table" and info.ignore_label < 0

    def place(self, device: torch.device) -> None:
        """Make what the loss needs there. A model that only predicts never imports its loss."""
        self._device = torch.empty(0, device=device).device  # with its index
        if self.by_class:
            self._class_weights = torch.tensor(self.by_class, device=device)
        if isinstance(self.loss, LossConfig):
            self._named = NamedLoss(self.loss, self.info, device)

    def __call__(self, outputs: Tensor, batch: Batch) -> Step:
        if (self.by_class or isinstance(self.loss, LossConfig)) and outputs.device != self._device:
            self.place(outputs.device)
        weights = row_weights(batch, self.info)
        if outputs.requires_grad:
            self.trained = True
            if weights is not None:
                self.weighted_rows = True
        if self.info.problem is None or "labels" not in batch:
            raise InputError(
                "data.target: the standard losses need labels, and this data has none. "
                "Name a target, or subclass orchestrator.Task for a loss without one."
            )
        if outputs.is_complex():
            raise InputError("model: its output is complex. Return its abs() or its real part.")
        if outputs.dtype != torch.float64:
            outputs = outputs.float()
        if self.info.problem == "regression":
            outputs = _shaped_as(batch["labels"], outputs)
            labels = batch["labels"].to(outputs.dtype)
            if (mask := label_mask(batch, self.info)) is not None:
                return self._regress_measured(outputs, labels, mask)
            return self._regress(outputs, labels, weights)
        return self._classify(outputs, batch, weights)

    def _classify(self, outputs: Tensor, batch: Batch, weights: Tensor | None) -> Step:
        logits = self._logits(outputs, batch["labels"])  # [items, classes]
        labels = batch["labels"].flatten().long()  # [items]
        training = torch.is_grad_enabled()
        smoothing = self.smoothing if training else 0.0
        teacher = batch["soft_logits"] if training and "soft_logits" in batch else None
        plain = weights is None and not self.by_class and self._named is None
        if training and plain and self._every_label_counts and teacher is None and labels.numel():
            accuracy = (logits.argmax(1) == labels).mean(dtype=torch.float32)
            loss = F.cross_entropy(logits, labels, label_smoothing=smoothing)
            return Step(loss, {"accuracy": accuracy}, labels.numel())
        ignored = self.info.ignore_label
        counted = labels != ignored
        items = count = counted.sum()
        if plain:
            shares = None
            loss = F.cross_entropy(
                logits, labels, ignore_index=ignored, reduction="sum", label_smoothing=smoothing
            )
        else:
            one_logit = outputs.numel() < logits.numel()
            loss, shares = self._weighted_sum(
                logits, labels, counted, weights, smoothing, one_logit
            )
            count = shares.sum()
        if teacher is not None:
            soft = self._soft_loss(logits, teacher).where(counted, 0)
            loss = torch.lerp(
                loss, (soft if shares is None else soft * shares).sum(), self.distill.alpha
            )
        accuracy = ((logits.argmax(1) == labels) & counted).sum() / items.clamp(min=1)
        observed = {}
        if not training and logits.shape[1] == 2:
            observed["auc"] = (logits.diff()[counted, 0], labels[counted])
        if not training and self.metrics.configs:
            observed[named_metrics.KEY] = self.metrics.of_classes(logits[counted], labels[counted])
        metrics = {"accuracy": accuracy if plain else (accuracy, items)}
        return Step(_mean(loss, count), metrics, count, observed)

    def _weighted_sum(
        self,
        logits: Tensor,
        labels: Tensor,
        counted: Tensor,
        weights: Tensor | None,
        smoothing: float,
        one_logit: bool,
    ) -> tuple[Tensor, Tensor]:
        """The weighted sum of the items' losses, and each item's weight."""
        labels, by_class = labels.where(counted, 0), self._class_weights
        rows = shares = counted.to(logits.dtype) * (1.0 if weights is None else weights)
        if by_class is not None:  # The model may have spare logits.
            by_class = F.pad(by_class, (0, logits.shape[1] - len(by_class)), value=1.0)
            by_class = by_class.to(logits.dtype)
            shares = rows * by_class[labels]
        if self._named is None:
            each = F.cross_entropy(
                logits, labels, by_class, reduction="none", label_smoothing=smoothing
            )
            return (each.where(counted, 0) * rows).sum(), shares
        each = self._named.of_classes(logits, labels, one_logit)
        if each.ndim:
            return (each.where(counted, 0) * shares).sum(), shares
        self._refuse_weights(weights)
        if not self._every_label_counts:
            each = self._named.of_classes(logits[counted], labels[counted], one_logit)
        return each * shares.sum(), shares

    def _refuse_weights(self, weights: Tensor | None) -> None:
        if weights is not None or self.by_class:
            raise InputError(
                f"{'train.class_weights' if self.by_class else 'data.weight'} needs a loss for "
                "each row, and train.loss returns their mean. Return the losses before the mean."
            )

    def _logits(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """One row of logits per label. One logit s becomes (0, s), whose softmax is its sigmoid."""
        classes = self.info.num_classes
        if classes == 2 and outputs.shape in (labels.shape, (*labels.shape, 1)):
            return F.pad(outputs.reshape(-1, 1), (1, 0))
        # A vocabulary, or a dataset's classes, may be larger than the part that the data shows.
        open_ended = self.info.kind in ("tokens", "dataset") or self.info.next_token
        width = outputs.shape[-1] if outputs.ndim else 0
        if outputs.shape[:-1] != labels.shape or (
            width < classes if open_ended else width != classes
        ):
            raise InputError(
                f"model: its output has shape {list(outputs.shape)}, but labels of shape "
                f"{list(labels.shape)} with {classes} classes need {[*labels.shape, classes]}"
                f"{', or one logit for each label' if classes == 2 else ''}."
            )
        return outputs if outputs.ndim == 2 else outputs.reshape(-1, width)

    def _soft_loss(self, logits: Tensor, teacher: Tensor) -> Tensor:
        """τ²·KL(teacher ‖ student) of each item."""
        teacher = teacher.reshape(-1, teacher.shape[-1]).to(logits.dtype)
        if teacher.shape != logits.shape:
            raise InputError(
                f"train.distill: the teacher gives logits of shape {list(teacher.shape)}, "
                f"and the model {list(logits.shape)}."
            )
        heat = self.distill.temperature
        student = F.log_softmax(logits / heat, 1)
        return F.kl_div(student, F.softmax(teacher / heat, 1), reduction="none").sum(1) * heat**2

    def _regress(self, outputs: Tensor, labels: Tensor, weights: Tensor | None) -> Step:
        count = None
        if self._named:
            loss = self._named.of_values(outputs, labels)
        else:
            loss = self._standard_loss(outputs, labels, "mean" if weights is None else "none")
        if not loss.ndim:
            self._refuse_weights(weights)
        elif weights is None:
            loss = loss.mean()
        else:
            each, count = loss.flatten(1).mean(1) if loss.ndim > 1 else loss, weights.sum()
            loss = _mean((each * weights).sum(), count)
        if torch.is_grad_enabled():
            return Step(loss, count=count)
        errors = self._errors(outputs, labels)
        means = {"mse": errors.square().mean(), "mae": errors.abs().mean()}
        metrics = {k: v if count is None else (v, len(labels)) for k, v in means.items()}
        further = self.metrics.configs
        observed = {named_metrics.KEY: self.metrics.of_values(outputs, labels)} if further else {}
        return Step(loss, metrics, count, observed)

    def _regress_measured(self, outputs: Tensor, labels: Tensor, mask: Tensor) -> Step:
        """Every mean is over the measured targets, which are therefore the step's count."""
        if mask.numel() != labels.numel():
            raise InputError(
                f"model: it scores labels of shape {list(labels.shape)} with the label_mask of "
                f"shape {list(mask.shape)}. Cut both alike."
            )
        mask = mask.reshape(labels.shape)
        if self._named:
            total, count = self._named.of_measured(outputs, labels, mask)
        else:
            each = self._standard_loss(outputs, labels, "none")
            total, count = each.where(mask, 0).sum(), mask.sum()
        step = Step(_mean(total, count), count=count)
        if torch.is_grad_enabled():
            return step
        errors = self._errors(outputs, labels)[mask.cpu()]
        step.metrics = {
            "mse": (errors.square().mean(), len(errors)),
            "mae": (errors.abs().mean(), len(errors)),
        }
        if self.metrics.configs:
            with_gaps = labels.where(mask, torch.nan)
            step.observed = {named_metrics.KEY: self.metrics.of_values(outputs, with_gaps)}
        return step

    def _standard_loss(self, outputs: Tensor, labels: Tensor, reduction: str) -> Tensor:
        if self.loss == "huber":
            return F.huber_loss(outputs, labels, reduction, self.huber_delta)
        function = F.l1_loss if self.loss == "mae" else F.mse_loss
        return function(outputs, labels, reduction=reduction)

    def _errors(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """[rows, ..., targets], in the units that metrics are reported in."""
        errors = (outputs - labels).cpu().double()
        if self.info.target_scale:
            errors = errors * errors.new_tensor(self.info.target_scale)
        return errors


def _shaped_as(labels: Tensor, outputs: Tensor) -> Tensor:
    """They may differ by a last axis of one place."""
    if outputs.shape == labels.shape:
        return outputs
    if (*outputs.shape, 1) != labels.shape and outputs.shape != (*labels.shape, 1):
        raise InputError(
            f"model: its output has shape {list(outputs.shape)}, "
            f"but the targets have shape {list(labels.shape)}."
        )
    return outputs.reshape(labels.shape)


def _mean(total: Tensor, count: Tensor) -> Tensor:
    """0 where nothing counts."""
    return total / (count + (count == 0))


def _check_settings(info: DataInfo, train: TrainConfig) -> None:
    if isinstance(train.loss, str) and info.problem and train.loss not in _LOSSES[info.problem]:
        raise InputError(
            f"train.loss: {train.loss} does not fit a {info.problem} target. "
            f"Choose from: {', '.join(_LOSSES[info.problem])}."
        )
    if train.loss == "binary" and info.problem and info.num_classes != 2:
        raise InputError(
            f"train.loss: binary needs 2 classes, and the target has {info.num_classes}."
        )
    if train.distill and info.problem != "classification":
        raise InputError("train.distill: distillation is for classifiers, and this is not one.")
    if train.label_smoothing and info.problem != "classification":
        raise InputError("train.label_smoothing: it is for classifiers, and this is not one.")
