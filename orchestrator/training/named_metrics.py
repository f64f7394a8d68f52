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
"""Also their name in `Step.observed`."""
_FROM_THE_DATA = ("task", "num_classes", "num_outputs")
_OF_PROBABILITIES = ("auc", "average_precision")


def standard_metrics(info: DataInfo) -> list[str]:
    """Those that the standard losses always report."""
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
        self._info, standard = info, standard_metrics(info)
        self.configs = [c for c in configs if not (c.name == c.label and c.name in standard)]
        self._needs_probabilities = any(
            is_reference(config.name) or config.name in _OF_PROBABILITIES for config in self.configs
        )

    def of_classes(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """What to keep of a batch until the split is done."""
        logits = logits[:, : self._info.num_classes]
        return logits if self._needs_probabilities else logits.argmax(1), labels

    def of_values(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """As `of_classes`: both as [items, targets], in the units that metrics are reported in."""
        info = self._info
        scale = torch.tensor(info.target_scale or (1.0,), dtype=torch.float64)
        mean = torch.tensor(info.target_mean or (0.0,), dtype=torch.float64)
        width = info.output_size if labels.shape[-1] == info.output_size and labels.ndim > 1 else 1
        predicted, true = (
            v.cpu().double().reshape(-1, width) * scale + mean for v in (outputs, labels)
        )
        return predicted, true

    def compute(self, predicted: Tensor, true: Tensor) -> dict[str, float]:
        results: dict[str, float] = {}
        for config in self.configs if len(true) else ():
            if is_reference(config.name):
                results |= self._users(config, predicted, true)
                continue
            name, info = str(config.name), self._info
            if info.masks_gaps and true.isnan().any():
                value = _of_measured(name, predicted, true)
            elif info.problem == "regression":
                value = _of_values(name, predicted, true)
            elif name in _OF_PROBABILITIES:
                value = _of_probabilities(name, predicted.double().softmax(1), true, info.positive)
            else:
                chosen = predicted if predicted.ndim == 1 else predicted.argmax(1)
                value = _of_classes(name, chosen, true, info, **config.arguments)
            results |= {} if value is None else {config.label: float(value)}
        return results

    def _users(self, config: MetricConfig, predicted: Tensor, true: Tensor) -> dict[str, float]:
        from torchmetrics import Metric

        factory, info = checked_metric(config), self._info
        known: dict[str, Any] = {"num_outputs": info.output_size}
        if info.problem == "classification":
            task = "binary" if info.num_classes == 2 else "multiclass"
            known = {"task": task, "num_classes": info.num_classes}
        taken = {key: value for key, value in known.items() if key in parameters_of(factory)}
        metric = factory(**taken | config.arguments)
        if not isinstance(metric, Metric):
            raise InputError(
                f"{KEY}: {describe(config.name)} gave a {type(metric).__name__}, not a "
                "torchmetrics.Metric."
            )
        if info.problem == "regression":
            metric.set_dtype(torch.float64)
            if info.masks_gaps:
                complete = ~true.isnan().any(1)
                predicted, true = predicted[complete], true[complete]
            if not len(true):
                return {}
            return replay(config.label, metric, [(predicted.squeeze(1), true.squeeze(1))])
        probabilities = predicted.softmax(1)
        if any(
            re.match(r"torchmetrics\..*:Binary", describe(kind)) for kind in type(metric).__mro__
        ):
            if info.num_classes != 2:
                raise InputError(f"{KEY}: {describe(config.name)} needs a target of 2 classes.")
            probabilities, true = probabilities[:, info.positive], (true == info.positive).long()
        return replay(config.label, metric, [(probabilities, true)])


def replay(name: str, metric: Any, updates: Sequence[tuple[Tensor, ...]]) -> dict[str, float]:
    """A torchmetrics object's value in this process alone, with a name for each of its numbers."""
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
    """From three counts for each class. A confusion matrix would grow with their square."""
    size = max(info.num_classes, int(true.max()) + 1)
    hits, predicted, actual = (
        labels.bincount(minlength=size).double() for labels in (true[chosen == true], chosen, true)
    )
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
    among = {"precision": predicted, "recall": actual, "f1": (predicted + actual) / 2}[name]
    each = (hits / among).nan_to_num()
    if info.num_classes == 2 and not average:
        return each[info.positive]
    if average == "weighted":
        return each @ actual / items
    return each[predicted + actual > 0].mean()


def _of_probabilities(
    name: str, probabilities: Tensor, true: Tensor, positive: int
) -> Tensor | None:
    """Each class against the rest, or of two the positive. Rows of one class have no ranking."""
    from torchmetrics.functional import classification as of

    if len(present := true.unique().tolist()) < 2:
        return None
    function = of.binary_auroc if name == "auc" else of.binary_average_precision
    places = [positive] if probabilities.shape[1] == 2 else present
    return torch.stack([function(probabilities[:, c], (true == c).long()) for c in places]).mean()


def _of_measured(name: str, predicted: Tensor, true: Tensor) -> Tensor | None:
    """Where `true` is NaN for a series' missing targets."""
    measured = ~true.isnan()
    if name in ("mse", "rmse", "mae"):
        return _of_values(name, predicted[measured], true[measured])
    each = (
        _of_values(name, predicted[rows, target, None], true[rows, target, None])
        for target, rows in enumerate(measured.T)
    )
    known = [value for value in each if value is not None]
    return torch.stack(known).mean() if known else None


def _of_values(name: str, predicted: Tensor, true: Tensor) -> Tensor | None:
    from torchmetrics.functional import regression as of

    if name in ("mse", "rmse"):
        return of.mean_squared_error(predicted, true, squared=name == "mse")
    if name == "mae":
        return of.mean_absolute_error(predicted, true)
    if name == "mape":
        return of.mean_absolute_percentage_error(predicted, true)
    if len(true) < 2:
        return None
    # These do not depend on the unit, but torchmetrics takes small sums of squares for 0.
    mean, deviation = true.mean(0), true.std(0)
    unit = deviation.where(deviation > 0, 1.0)
    functions: dict[str, Callable[..., Tensor]] = {
        "r2": of.r2_score,
        "pearson": of.pearson_corrcoef,
        "spearman": of.spearman_corrcoef,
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
