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
    """Passed to a model that has a parameter called `data`. Shapes are those of one row.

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
    """Of `inputs`, or for texts the most; empty where the inputs have names of their own."""
    problem: Literal["classification", "regression"] | None = None
    """None without labels."""
    label_shape: tuple[int, ...] = ()
    classes: tuple[Label, ...] = ()
    """The user's own labels, in the order of the logits."""
    positive: int = 1
    """Of two classes, the place of the one that precision, recall and F1 are about."""
    named_inputs: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """What a plain module gets as keywords: a dataset's named tensors, or `lengths`."""
    vocab_size: int | None = None
    padding_token: int | None = None
    """Text: the token that the tokenizer pads with. A batch is padded with 0 all the same."""
    ignore_label: int = -100
    """A label that counts in no loss and no metric."""
    target_channels: tuple[int, ...] = ()
    """Series: where each target lies among the input channels; empty unless all are inputs."""
    masks_gaps: bool = False
    """Series: where targets are missing, a batch has `label_mask`, which is false for them."""
    target_scale: tuple[float, ...] = ()
    """What turns an error on each scaled target into the units that metrics are reported in."""
    target_mean: tuple[float, ...] = ()
    """`labels * target_scale + target_mean` is in the user's units. A series has none."""
    pixel_mean: tuple[float, ...] = ()
    pixel_std: tuple[float, ...] = ()
    """Images: `inputs * pixel_std + pixel_mean` lies in [0, 1]."""
    category_sizes: tuple[int, ...] = ()
    """With `data.categories: ordinal`, for each input: how many codes it has, or 0 for a number."""
    bin_edges: tuple[tuple[float, ...], ...] = ()
    """With it too, for each input: up to 257 rising quantiles of a number, or none for codes."""

    @property
    def next_token(self) -> bool:
        """Text without a target: the label of each token is the one after it."""
        return self.kind == "text" and self.problem == "classification" and not self.classes

    @property
    def num_classes(self) -> int:
        return (self.vocab_size or 0) if self.next_token else len(self.classes)

    @property
    def output_size(self) -> int:
        """The last dimension of a model's output: one logit per class, or one value per target."""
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
