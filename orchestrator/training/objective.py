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
        """This is set once it has given a loss that has a gradient."""
        self.weighted_rows = False
        """This is set once such a loss has had row weights."""
        assert train.class_weights != "balanced", "see with_balanced_weights"
        self.by_class = in_class_order(train.class_weights, info) if train.class_weights else None
        if self.smoothing and self.by_class and not all(self.by_class):
            raise InputError("train.class_weights: with train.label_smoothing none can be 0.")
        self._device: torch.device | None = None
        self._class_weights: Tensor | None = None
        self._named: NamedLoss | None = None
        # A table's training rows all have a target, and masking them slows a small model down.
        self._every_label_counts = info.kind == "table" and info.ignore_label < 0

    def move_to(self, device: torch.device) -> None:
        """Build what the loss needs on a device.

        This is not done in `__init__`, so that a model that only predicts never imports its loss.
        """
        self._device = torch.empty(0, device=device).device  # This has the device's index too.
        if self.by_class:
            self._class_weights = torch.tensor(self.by_class, device=device)
        if isinstance(self.loss, LossConfig):
            self._named = NamedLoss(self.loss, self.info, device)

    def __call__(self, outputs: Tensor, batch: Batch) -> Step:
        needs_device = self.by_class or isinstance(self.loss, LossConfig)
        if needs_device and outputs.device != self._device:
            self.move_to(outputs.device)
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
            mask = label_mask(batch, self.info)
            if mask is not None:
                return self._regress_measured(outputs, labels, mask)
            return self._regress(outputs, labels, weights)
        return self._classify(outputs, batch, weights)

    def _classify(self, outputs: Tensor, batch: Batch, weights: Tensor | None) -> Step:
        logits = self._logits(outputs, batch["labels"])  # [items, classes]
        labels = batch["labels"].flatten().long()  # [items]
        training = torch.is_grad_enabled()
        smoothing = self.smoothing if training else 0.0
        teacher = batch["soft_logits"] if training and "soft_logits" in batch else None
        is_plain = weights is None and not self.by_class and self._named is None
        needs_no_mask = self._every_label_counts and teacher is None and labels.numel() > 0
        if training and is_plain and needs_no_mask:
            accuracy = (logits.argmax(1) == labels).mean(dtype=torch.float32)
            loss = F.cross_entropy(logits, labels, label_smoothing=smoothing)
            return Step(loss, {"accuracy": accuracy}, labels.numel())

        ignored = self.info.ignore_label
        counted = labels != ignored
        items = counted.sum()
        if is_plain:
            item_weights = None
            total = F.cross_entropy(
                logits, labels, ignore_index=ignored, reduction="sum", label_smoothing=smoothing
            )
            count = items
        else:
            one_logit = outputs.numel() < logits.numel()
            total, item_weights = self._weighted_sum(
                logits, labels, counted, weights, smoothing, one_logit
            )
            count = item_weights.sum()

        if teacher is not None:
            soft_losses = self._soft_loss(logits, teacher).where(counted, 0)
            if item_weights is not None:
                soft_losses = soft_losses * item_weights
            total = torch.lerp(total, soft_losses.sum(), self.distill.alpha)

        accuracy = ((logits.argmax(1) == labels) & counted).sum() / items.clamp(min=1)
        metrics = {"accuracy": accuracy if is_plain else (accuracy, items)}
        observed = {} if training else self._observe_classes(logits, labels, counted)
        return Step(_mean(total, count), metrics, count, observed)

    def _observe_classes(
        self, logits: Tensor, labels: Tensor, counted: Tensor
    ) -> dict[str, tuple[Tensor, ...]]:
        """Return what the metrics over a whole split need of this batch."""
        observed: dict[str, tuple[Tensor, ...]] = {}
        if logits.shape[1] == 2:
            observed["auc"] = (logits.diff()[counted, 0], labels[counted])
        if self.metrics.configs:
            observed[named_metrics.KEY] = self.metrics.of_classes(logits[counted], labels[counted])
        return observed

    def _weighted_sum(
        self,
        logits: Tensor,
        labels: Tensor,
        counted: Tensor,
        weights: Tensor | None,
        smoothing: float,
        one_logit: bool,
    ) -> tuple[Tensor, Tensor]:
        """Return the weighted sum of the items' losses, and each item's weight."""
        labels = labels.where(counted, 0)
        row_weight = counted.to(logits.dtype) * (1.0 if weights is None else weights)
        item_weights = row_weight
        class_weights = self._class_weights
        if class_weights is not None:
            spare_logits = logits.shape[1] - len(class_weights)
            class_weights = F.pad(class_weights, (0, spare_logits), value=1.0).to(logits.dtype)
            item_weights = row_weight * class_weights[labels]

        if self._named is None:
            losses = F.cross_entropy(
                logits, labels, class_weights, reduction="none", label_smoothing=smoothing
            )
            return (losses.where(counted, 0) * row_weight).sum(), item_weights

        loss = self._named.of_classes(logits, labels, one_logit)
        if loss.ndim > 0:
            return (loss.where(counted, 0) * item_weights).sum(), item_weights

        # The user's loss has taken the mean itself.
        self._refuse_weights(weights)
        if not self._every_label_counts:
            loss = self._named.of_classes(logits[counted], labels[counted], one_logit)
        return loss * item_weights.sum(), item_weights

    def _refuse_weights(self, weights: Tensor | None) -> None:
        if weights is not None or self.by_class:
            raise InputError(
                f"{'train.class_weights' if self.by_class else 'data.weight'} needs a loss for "
                "each row, and train.loss returns their mean. Return the losses before the mean."
            )

    def _logits(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return a row of logits for each label.

        A single logit s becomes (0, s), whose softmax is its sigmoid.
        """
        classes = self.info.num_classes
        if classes == 2 and outputs.shape in (labels.shape, (*labels.shape, 1)):
            return F.pad(outputs.reshape(-1, 1), (1, 0))
        # A vocabulary, or a dataset's classes, may be larger than the part that the data shows.
        open_ended = self.info.kind in ("tokens", "dataset") or self.info.next_token
        width = outputs.shape[-1] if outputs.ndim else 0
        width_fits = width >= classes if open_ended else width == classes
        if outputs.shape[:-1] != labels.shape or not width_fits:
            raise InputError(
                f"model: its output has shape {list(outputs.shape)}, but labels of shape "
                f"{list(labels.shape)} with {classes} classes need {[*labels.shape, classes]}"
                f"{', or one logit for each label' if classes == 2 else ''}."
            )
        return outputs if outputs.ndim == 2 else outputs.reshape(-1, width)

    def _soft_loss(self, logits: Tensor, teacher: Tensor) -> Tensor:
        """Return τ²·KL(teacher ‖ student) of each item."""
        teacher = teacher.reshape(-1, teacher.shape[-1]).to(logits.dtype)
        if teacher.shape != logits.shape:
            raise InputError(
                f"train.distill: the teacher gives logits of shape {list(teacher.shape)}, "
                f"and the model {list(logits.shape)}."
            )
        temperature = self.distill.temperature
        student = F.log_softmax(logits / temperature, 1)
        target = F.softmax(teacher / temperature, 1)
        return F.kl_div(student, target, reduction="none").sum(1) * temperature**2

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
            row_losses = loss.flatten(1).mean(1) if loss.ndim > 1 else loss
            count = weights.sum()
            loss = _mean((row_losses * weights).sum(), count)
        step = Step(loss, count=count)
        if torch.is_grad_enabled():
            return step
        errors = self._errors(outputs, labels)
        mse, mae = errors.square().mean(), errors.abs().mean()
        if count is None:
            step.metrics = {"mse": mse, "mae": mae}
        else:  # Row weights count in no metric.
            step.metrics = {"mse": (mse, len(labels)), "mae": (mae, len(labels))}
        if self.metrics.configs:
            step.observed = {named_metrics.KEY: self.metrics.of_values(outputs, labels)}
        return step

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
            losses = self._standard_loss(outputs, labels, "none")
            total = losses.where(mask, 0).sum()
            count = mask.sum()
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
        """Return the errors as [rows, ..., targets], in the units that metrics are reported in."""
        errors = (outputs - labels).cpu().double()
        if self.info.target_scale:
            errors = errors * errors.new_tensor(self.info.target_scale)
        return errors


def _shaped_as(labels: Tensor, outputs: Tensor) -> Tensor:
    """Reshape the outputs like the labels, from which they may differ by a last axis of size 1."""
    if outputs.shape == labels.shape:
        return outputs
    if (*outputs.shape, 1) != labels.shape and outputs.shape != (*labels.shape, 1):
        raise InputError(
            f"model: its output has shape {list(outputs.shape)}, "
            f"but the targets have shape {list(labels.shape)}."
        )
    return outputs.reshape(labels.shape)


def _mean(total: Tensor, count: Tensor) -> Tensor:
    """Divide a total by its count, giving 0 where nothing counts."""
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
