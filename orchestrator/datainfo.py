"""What a model is told about its data."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Label = str | int | float | bool

LABEL_MASK = "label_mask"
"""In a batch of a series that has gaps: which `labels` were measured, and not filled in."""


@dataclass(frozen=True, kw_only=True)
class DataInfo:
    """A model with a parameter called `data` gets this. It has the data's `kind`, and shapes
    that are those of one row.

    | kind    | `inputs`                      | `labels`                                 |
    |---------|-------------------------------|------------------------------------------|
    | table   | float32 [features], or shape  | int64 [], or float32 [targets]           |
    | arrays  | float32, as stored            | int64 [] or [time]; float32 [..., targets] |
    | series  | float32 [window, channels]    | float32 [horizon, targets]               |
    | tokens  | int64 [length]                | int64 [length] or []                     |
    | text    | int64 [length], and `lengths` | as a table, or the next tokens           |
    | images  | float32 [channels, h, w]      | int64 [], or absent                      |
    | dataset | the user's, with their dtypes | the user's                               |
    """

    kind: Literal["table", "series", "tokens", "text", "images", "arrays", "dataset"]
    input_shape: tuple[int, ...]
    """This is the shape of `inputs`, or for texts the greatest. It is empty for named inputs."""
    problem: Literal["classification", "regression"] | None = None
    """This is `classification`, `regression`, or None without labels."""
    label_shape: tuple[int, ...] = ()
    classes: tuple[Label, ...] = ()
    """These are your own labels, in the order of the logits."""
    positive: int = 1
    """Of two classes, this is the index of the one that precision, recall and F1 are about."""
    named_inputs: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """These are the shapes of a module's keyword inputs, such as `lengths`."""
    vocab_size: int | None = None
    padding_token: int | None = None
    """The tokenizer pads with this token, though a batch is padded with 0."""
    ignore_label: int = -100
    """This label counts in no loss and no metric."""
    target_channels: tuple[int, ...] = ()
    """These are the input channels of a series' targets, if all targets are inputs."""
    masks_gaps: bool = False
    """If this is set, a batch with missing targets has a `label_mask` that is false for them."""
    target_scale: tuple[float, ...] = ()
    """This turns an error on each scaled target into the units of the metrics."""
    target_mean: tuple[float, ...] = ()
    """`labels * target_scale + target_mean` is in your units. A series has none."""
    pixel_mean: tuple[float, ...] = ()
    pixel_std: tuple[float, ...] = ()
    """For images, `inputs * pixel_std + pixel_mean` lies in [0, 1]."""
    category_sizes: tuple[int, ...] = ()
    """With ordinal categories, this is each input's number of codes, or 0 for a number."""
    bin_edges: tuple[tuple[float, ...], ...] = ()
    """With ordinal categories, each numeric input has up to 257 quantiles here."""

    @property
    def next_token(self) -> bool:
        """This is true for text without a target, where each token's label is the next token."""
        return self.kind == "text" and self.problem == "classification" and not self.classes

    @property
    def num_classes(self) -> int:
        return (self.vocab_size or 0) if self.next_token else len(self.classes)

    @property
    def output_size(self) -> int:
        """A model's output has this last dimension: one for each class or target."""
        if self.problem == "regression":
            return self.label_shape[-1] if self.label_shape else 1
        return self.num_classes

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "DataInfo":
        values: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in stored.items()
        }
        values["named_inputs"] = {k: tuple(shape) for k, shape in stored["named_inputs"].items()}
        values["bin_edges"] = tuple(map(tuple, stored.get("bin_edges", ())))
        return cls(**values)
