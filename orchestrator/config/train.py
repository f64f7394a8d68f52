"""The `train` section, with its losses and metrics."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, ConfigDict, Field, field_validator, model_validator

from orchestrator.config import lossless
from orchestrator.config.direction import Mode, required_mode
from orchestrator.config.references import describe, is_reference
from orchestrator.config.section import (
    Count,
    Interval,
    Listed,
    Named,
    Positive,
    Real,
    Reference,
    Section,
    Whole,
    path_as_text,
)
from orchestrator.errors import suggest

Loss = Literal["cross_entropy", "binary", "mse", "mae", "huber"]
LOSSES = get_args(Loss)

METRICS = {
    "classification": (
        "accuracy",
        "balanced_accuracy",
        "f1",
        "precision",
        "recall",
        "auc",
        "average_precision",
        "mcc",
        "kappa",
    ),
    "regression": ("mse", "mae", "rmse", "mape", "r2", "pearson", "spearman"),
}
METRIC_NAMES = (*METRICS["classification"], *METRICS["regression"])
AVERAGES = ("macro", "weighted", "micro")
_AVERAGED = ("f1", "precision", "recall")


class _LossOrMetric(Named):
    model_config = ConfigDict(extra="allow")

    name: Reference

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @model_validator(mode="after")
    def _can_be_built_again(self) -> Self:
        is_instance = hasattr(self.name, "state_dict") and not isinstance(self.name, type)
        if is_instance or not lossless.is_plain(self.arguments):
            raise ValueError(
                "give the class and plain arguments, as {name: Class, key: value}, so that a "
                "resume can build it again"
            )
        return self


class LossConfig(_LossOrMetric):
    """A loss of torch's or of your own. Any further key is an argument."""

    name: Reference
    """A loss class, or a function of (outputs, labels). Any other key goes to it."""


class MetricConfig(_LossOrMetric):
    """One further metric. `as` names it, and any other key is an argument."""

    name: Reference
    """A built-in metric, or a `torchmetrics.Metric` class. `as` gives it another name, and any
    other key goes to it."""

    @property
    def arguments(self) -> dict[str, Any]:
        return {key: value for key, value in super().arguments.items() if key != "as"}

    @property
    def label(self) -> str:
        """The metric's name after `val/`. For a class that is its name in snake case."""
        own = re.split("[:.]", describe(self.name))[-1]
        words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", own)
        return str((self.model_extra or {}).get("as", words.lower()))

    @model_validator(mode="after")
    def _check_name_and_arguments(self) -> Self:
        if not re.fullmatch(r"\w+", self.label) or self.label in ("loss", "rows"):
            raise ValueError(f"a metric cannot be called {self.label!r}. Name it with `as: NAME`")
        if is_reference(self.name):
            return self
        if self.name not in METRIC_NAMES:
            raise ValueError(
                f"{self.name!r} is no built-in metric. {suggest(str(self.name), METRIC_NAMES)} "
                "Any other is written file.py:Class or torchmetrics:Class"
            )
        for key, value in self.arguments.items():
            if key != "average" or self.name not in _AVERAGED:
                raise ValueError(f"{self.name} takes no argument {key!r}")
            if value not in AVERAGES:
                raise ValueError(f"average should be {', '.join(AVERAGES)}, not {value!r}")
        return self


LOSS_KEYS = ("loss", "huber_delta", "class_weights")
"""The settings that change what `val/loss` measures. Distillation and label smoothing do not."""

PARAMETERS = "model/parameters"
"""A metric of every validation: how many numbers the model's parameters hold."""


Location = Annotated[str, BeforeValidator(path_as_text), Field(min_length=1)]
Patterns = Annotated[list[str], Listed]


class DistillConfig(Section):
    """Learning from a teacher's run folder, or from `data.soft_targets`."""

    teacher: Location | None = None
    """The run folder of a classifier with the same classes."""
    temperature: Positive = 3.0
    """Softens both distributions."""
    alpha: Annotated[Real, Field(ge=0, le=1)] = 0.5
    """The weight of the soft loss; the hard loss has the rest."""


class InitConfig(Named):
    """Weights to start from. A bare path is short for `{path: …}`."""

    bare_key = "path"
    path: Location
    """A run folder, a model folder or a `.safetensors` file."""
    skip: Patterns = Field(default=[])
    """Name patterns of tensors to leave as the model made them."""


class CallbackConfig(Named):
    """One callback. Any further key goes to its constructor."""

    model_config = ConfigDict(extra="allow")

    name: Reference
    """A subclass of `orchestrator.Callback`."""

    @field_validator("name", mode="before")
    @classmethod
    def _no_instance(cls, name: Any) -> Any:
        if not isinstance(name, str) and not callable(name):
            raise ValueError("should be file.py:Class or the class itself; each run makes its own")
        return name


class TrainConfig(Section):
    """The training loop. An interval is in updates, epochs (`2ep`) or percent of the run (`5%`)."""

    epochs: Count | None = 10
    """Passes over the training rows. `max_steps` alone lifts this limit."""
    max_steps: Count | None = None
    """Updates. With `epochs` too, the first reached ends the run."""
    batch_size: Count = 32
    """Rows per update, over all workers and micro-batches."""
    grad_accum_steps: Count = 1
    """Cuts each batch into this many micro-batches, to save memory."""
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    """`bf16` and `fp16` are by autocast; the weights stay fp32."""
    loss_scale: Literal["dynamic"] | Positive = "dynamic"
    """For `fp16`: `dynamic`, or a fixed factor."""
    grad_clip: Positive | None = 1.0
    """The largest global norm of the gradient; null for no clipping."""
    ema_decay: Annotated[Real, Field(gt=0, lt=1)] | None = None
    """Validate and save a moving average of the weights. The decay warms up."""
    patience: Count | None = None
    """End the run after this many validations without improvement."""
    eval_every: Interval | None = None
    """The interval between validations; null is once per epoch."""
    save_every: Interval | None = None
    """The interval between checkpoints, beside those at validations."""
    log_every: Interval = 10
    """The interval between training metrics."""
    keep_checkpoints: Annotated[Whole, Field(ge=0)] | Literal["all"] = 2
    """How many to keep, or `all`. With 0 the best model is still saved."""
    gradient_checkpointing: Count | None = None
    """Recompute activations, in segments of this many layers."""
    compile: bool | Literal["auto", "cuda_graphs"] = "auto"
    """true compiles the update. `auto` does so on a CPU, for our models and trees of stock layers,
    if the planned work repays it. `cuda_graphs` replays each update as one CUDA graph."""
    deterministic: bool = False
    """Use only kernels that give the same bits each time, as an exact resume on a GPU needs."""
    loss: Loss | LossConfig | None = None
    """`cross_entropy`, `binary`, `mse`, `mae`, `huber`, or a class or function such as
    `torch.nn:SmoothL1Loss`. By default it fits the target."""
    huber_delta: Positive = 1.0
    """Where the `huber` loss turns from squared to linear."""
    class_weights: Literal["balanced"] | dict[str, Annotated[Real, Field(ge=0)]] | None = None
    """How much each class counts in the loss: `balanced`, or {class: weight}, by default 1."""
    label_smoothing: Annotated[Real, Field(ge=0, lt=1)] = 0.0
    """The share of each label that training spreads evenly over all classes."""
    metrics: Annotated[list[MetricConfig], Listed] = Field(default=[])
    """Further metrics to report and rank by, such as `f1`, `r2` or `file.py:Metric`."""
    metric: str = "val/loss"
    """What picks the best model and counts for `patience`."""
    mode: Mode | None = None
    """`min` or `max`. By default it follows from the metric's name or class, if either says it."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """`auto` is `cuda` for a worker that has a GPU, else `cpu`."""
    init_from: InitConfig | None = None
    """Start from these weights. Tensors that do not fit are skipped and named."""
    freeze: Patterns = Field(default=[])
    """Name patterns of parameters not to train, such as `encoder.*`."""
    lr_scales: dict[str, Positive] = Field(default={})
    """Name patterns of parameters, each with a multiple of the learning rate."""
    callbacks: Annotated[list[CallbackConfig], Listed] = Field(default=[])
    """Subclasses of `orchestrator.Callback`, with their arguments."""
    max_memory_mb: Positive | None = None
    """Write a checkpoint and stop when a worker uses more: on its GPU, or else resident."""
    memory_check_every: Interval = 10
    """The interval between checks of `max_memory_mb`."""
    memory_cleanup_every: Interval | None = None
    """The interval at which to collect garbage and free GPU caches."""
    distill: DistillConfig | None = None
    """Distillation, for classifiers."""

    @property
    def direction(self) -> Mode:
        """The given `mode`, or the one that follows from the name of the metric."""
        return self.mode or required_mode(self.metric, "train.mode")

    @field_validator("loss", mode="before")
    @classmethod
    def _known_loss(cls, value: Any) -> Any:
        name = value.get("name") if isinstance(value, Mapping) else value
        if is_reference(name):
            return value
        if name not in LOSSES:
            raise ValueError(
                f"should be {', '.join(LOSSES)}, or a class such as torch.nn:SmoothL1Loss, "
                f"not {name!r}. {suggest(str(name), LOSSES)}"
            )
        if isinstance(value, Mapping) and len(value) > 1:
            hint = ". Set train.huber_delta" if name == "huber" else ""
            raise ValueError(f"{name} takes no arguments{hint}")
        return name

    @field_validator("class_weights", mode="before")
    @classmethod
    def _classes_as_text(cls, value: Any) -> Any:
        """Spell the classes as text, as JSON and dotted keys do."""
        if not isinstance(value, Mapping):
            return value
        return {str(label): weight for label, weight in value.items()} or None

    @field_validator("metrics")
    @classmethod
    def _distinct_names(cls, metrics: list[MetricConfig]) -> list[MetricConfig]:
        labels = [metric.label for metric in metrics]
        for label in labels:
            if labels.count(label) > 1:
                raise ValueError(
                    f"two are called {label!r}. Give one another name, with `as: NAME`"
                )
        return metrics

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        if self.max_steps and "epochs" not in self.model_fields_set:
            self.__dict__["epochs"] = None  # Still counts as unset.
        if not self.epochs and not self.max_steps:
            raise ValueError("give train.epochs or train.max_steps, or the run would never end")
        return self

    def idle_keys(self) -> dict[str, str]:
        unused = {}
        if self.precision != "fp16":
            unused["loss_scale"] = "only train.precision fp16 scales the loss"
        if self.loss != "huber":
            unused["huber_delta"] = "train.loss is not huber"
        if self.loss not in (None, "cross_entropy", "binary"):
            unused["label_smoothing"] = "train.loss is neither cross_entropy nor binary"
        if self.keep_checkpoints == 0:
            unused["save_every"] = "train.keep_checkpoints is 0"
        if not self.max_memory_mb:
            unused["memory_check_every"] = "train.max_memory_mb is not set"
        fields = type(self).model_fields
        return {
            key: why for key, why in unused.items() if getattr(self, key) != fields[key].default
        }
