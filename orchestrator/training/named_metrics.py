"""`train.metrics`: metrics over the predictions for a whole split."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from orchestrator.config.references import describe, is_reference
from orchestrator.config.train import METRICS, MetricConfig
from orchestrator.datainfo import DataInfo
from orchestrator.errors import InputError
from orchestrator.training.arguments import check_arguments, parameters_of
from orchestrator.usercode.resolving import resolve

KEY = "train.metrics"
"""This is also their name in `Step.observed`."""
_FROM_THE_DATA = ("task", "num_classes", "num_outputs")
_OF_PROBABILITIES = ("auc", "average_precision")


def standard_metrics(info: DataInfo) -> list[str]:
    """Return the names of the metrics that the standard losses always report."""
    if info.next_token:
        return ["accuracy", "perplexity"]
    if info.problem == "classification":
        return ["accuracy", "auc"] if info.num_classes == 2 else ["accuracy"]
    return ["mse", "mae"] if info.problem else []


def checked_metric(config: MetricConfig) -> Callable[..., Any]:
    """Find the class or function and check its arguments, without calling it."""
    factory = resolve(config.name, KEY)
    if describe(factory).startswith("sklearn."):
        raise InputError(
            f"{KEY}: {describe(config.name)} is no torchmetrics.Metric. Name a built-in metric, "
            "or a class such as torchmetrics:F1Score."
        )
    filled = [name for name in _FROM_THE_DATA if name not in config.arguments]
    check_arguments(factory, config.arguments, KEY, ours=filled)
    return factory


class NamedMetrics:
    """Loads torchmetrics, which is slow, only when there is something to compute."""

    def __init__(self, configs: Sequence[MetricConfig], info: DataInfo) -> None:
        for config in configs:
            _check_fit(config, info)
        self._info = info
        standard = standard_metrics(info)
        self.configs = [c for c in configs if not (c.name == c.label and c.name in standard)]
        self._needs_probabilities = any(
            is_reference(config.name) or config.name in _OF_PROBABILITIES for config in self.configs
        )

    def of_classes(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return what to keep of a classifier's batch until the split is done."""
        logits = logits[:, : self._info.num_classes]
        if self._needs_probabilities:
            return logits, labels
        return logits.argmax(1), labels

    def of_values(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """Return a regression's outputs and labels as [items, targets], in the reported units."""
        info = self._info
        scale = torch.tensor(info.target_scale or (1.0,), dtype=torch.float64)
        mean = torch.tensor(info.target_mean or (0.0,), dtype=torch.float64)
        has_target_axis = labels.shape[-1] == info.output_size and labels.ndim > 1
        width = info.output_size if has_target_axis else 1
        predicted = outputs.cpu().double().reshape(-1, width) * scale + mean
        true = labels.cpu().double().reshape(-1, width) * scale + mean
        return predicted, true

    def compute(self, predicted: Tensor, true: Tensor) -> dict[str, float]:
        results: dict[str, float] = {}
        if len(true) == 0:
            return results
        for config in self.configs:
            if is_reference(config.name):
                results |= self._compute_user_metric(config, predicted, true)
                continue
            value = self._compute_built_in(config, predicted, true)
            if value is not None:
                results[config.label] = float(value)
        return results

    def _compute_built_in(
        self, config: MetricConfig, predicted: Tensor, true: Tensor
    ) -> Tensor | None:
        name, info = str(config.name), self._info
        if info.masks_gaps and true.isnan().any():
            return _of_measured(name, predicted, true)
        if info.problem == "regression":
            return _of_values(name, predicted, true)
        if name in _OF_PROBABILITIES:
            return _of_probabilities(name, predicted.double().softmax(1), true, info.positive)
        chosen = predicted if predicted.ndim == 1 else predicted.argmax(1)
        return _of_classes(name, chosen, true, info, **config.arguments)

    def _compute_user_metric(
        self, config: MetricConfig, predicted: Tensor, true: Tensor
    ) -> dict[str, float]:
        info = self._info
        metric = self._build_user_metric(config)
        if info.problem == "regression":
            metric.set_dtype(torch.float64)
            if info.masks_gaps:
                complete = ~true.isnan().any(1)
                predicted, true = predicted[complete], true[complete]
            if not len(true):
                return {}
            return replay(config.label, metric, [(predicted.squeeze(1), true.squeeze(1))])
        probabilities = predicted.softmax(1)
        if _is_binary_metric(metric):
            if info.num_classes != 2:
                raise InputError(f"{KEY}: {describe(config.name)} needs a target of 2 classes.")
            probabilities = probabilities[:, info.positive]
            true = (true == info.positive).long()
        return replay(config.label, metric, [(probabilities, true)])

    def _build_user_metric(self, config: MetricConfig) -> Any:
        """Build a torchmetrics object, with the arguments that it takes and the data can supply."""
        from torchmetrics import Metric

        factory, info = checked_metric(config), self._info
        known: dict[str, Any] = {"num_outputs": info.output_size}
        if info.problem == "classification":
            task = "binary" if info.num_classes == 2 else "multiclass"
            known = {"task": task, "num_classes": info.num_classes}
        taken = {key: value for key, value in known.items() if key in parameters_of(factory)}
        metric = factory(**(taken | config.arguments))
        if not isinstance(metric, Metric):
            raise InputError(
                f"{KEY}: {describe(config.name)} gave a {type(metric).__name__}, not a "
                "torchmetrics.Metric."
            )
        return metric


def _is_binary_metric(metric: Any) -> bool:
    names = map(describe, type(metric).__mro__)
    return any(re.match(r"torchmetrics\..*:Binary", name) for name in names)


def replay(name: str, metric: Any, updates: Sequence[tuple[Tensor, ...]]) -> dict[str, float]:
    """Compute a torchmetrics object in this process alone, and name each of its numbers."""
    metric.cpu().reset()
    for part in metric.modules():
        part.distributed_available_fn = lambda: False
    for values in updates:
        metric.update(*values)
    value = metric.compute()
    if isinstance(value, Mapping):
        return {f"{name}_{key}": float(each) for key, each in value.items()}
    if isinstance(value, Tensor) and value.numel() > 1:
        return {f"{name}_{index}": each for index, each in enumerate(value.flatten().tolist())}
    return {name: float(value)}


def _of_classes(
    name: str, chosen: Tensor, true: Tensor, info: DataInfo, average: str | None = None
) -> Tensor:
    """Compute a metric from three counts per class. A confusion matrix would grow quadratically."""
    size = max(info.num_classes, int(true.max()) + 1)
    hits = true[chosen == true].bincount(minlength=size).double()
    predicted = chosen.bincount(minlength=size).double()
    actual = true.bincount(minlength=size).double()
    items = float(len(true))
    beyond_chance = hits.sum() * items - predicted @ actual
    if name == "accuracy" or average == "micro":
        return hits.sum() / items
    if name == "balanced_accuracy":  # A class that is only predicted has no recall.
        return (hits / actual)[actual > 0].mean()
    if name == "kappa":
        return beyond_chance / (items**2 - predicted @ actual)
    if name == "mcc":
        spread = (items**2 - predicted @ predicted) * (items**2 - actual @ actual)
        return beyond_chance / spread.sqrt() if spread else torch.zeros(())
    denominators = {"precision": predicted, "recall": actual, "f1": (predicted + actual) / 2}
    by_class = (hits / denominators[name]).nan_to_num()
    if info.num_classes == 2 and not average:
        return by_class[info.positive]
    if average == "weighted":
        return by_class @ actual / items
    return by_class[predicted + actual > 0].mean()


def _of_probabilities(
    name: str, probabilities: Tensor, true: Tensor, positive: int
) -> Tensor | None:
    """Score each class against the rest, or the positive of two. One class alone has no score."""
    from torchmetrics.functional import classification

    present = true.unique().tolist()
    if len(present) < 2:
        return None
    function: Callable[..., Tensor] = classification.binary_average_precision
    if name == "auc":
        function = classification.binary_auroc
    classes = [positive] if probabilities.shape[1] == 2 else present
    scores = [function(probabilities[:, index], (true == index).long()) for index in classes]
    return torch.stack(scores).mean()


def _of_measured(name: str, predicted: Tensor, true: Tensor) -> Tensor | None:
    """Compute a metric of a series, whose missing targets are NaN in `true`."""
    measured = ~true.isnan()
    if name in ("mse", "rmse", "mae"):
        return _of_values(name, predicted[measured], true[measured])
    scores = []
    for target, rows in enumerate(measured.T):
        score = _of_values(name, predicted[rows, target, None], true[rows, target, None])
        if score is not None:
            scores.append(score)
    return torch.stack(scores).mean() if scores else None


def _of_values(name: str, predicted: Tensor, true: Tensor) -> Tensor | None:
    from torchmetrics.functional import regression

    if name in ("mse", "rmse"):
        return regression.mean_squared_error(predicted, true, squared=name == "mse")
    if name == "mae":
        return regression.mean_absolute_error(predicted, true)
    if name == "mape":
        return regression.mean_absolute_percentage_error(predicted, true)
    if len(true) < 2:
        return None
    # These do not depend on the unit, but torchmetrics takes small sums of squares for 0.
    mean, deviation = true.mean(0), true.std(0)
    unit = deviation.where(deviation > 0, 1.0)
    functions: dict[str, Callable[..., Tensor]] = {
        "r2": regression.r2_score,
        "pearson": regression.pearson_corrcoef,
        "spearman": regression.spearman_corrcoef,
    }
    pairs = zip(((predicted - mean) / unit).T, ((true - mean) / unit).T, strict=True)
    return torch.stack([functions[name](*pair) for pair in pairs]).mean()


def _check_fit(config: MetricConfig, info: DataInfo) -> None:
    if not info.problem or (info.next_token and config.name != "accuracy"):
        raise InputError(f"{KEY}: they need a target of classes or numbers in data.target.")
    if not is_reference(config.name) and config.name not in METRICS[info.problem]:
        raise InputError(
            f"{KEY}: {config.name} does not fit a {info.problem} target. "
            f"Choose from: {', '.join(METRICS[info.problem])}."
        )
    if config.name == "mape" and info.kind == "series":
        raise InputError(f"{KEY}: a series is scored on z-scores, of which mape means nothing.")
