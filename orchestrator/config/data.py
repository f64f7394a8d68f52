"""The `data` section: where the rows come from, and how they are split and read."""

import os
import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainSerializer, PlainValidator, model_validator

from orchestrator.config.references import WithArguments, stored
from orchestrator.config.section import Count, Listed, Positive, Real, Section, Whole
from orchestrator.storage import Folder, is_uri

Kind = Literal["table", "series", "tokens", "text", "images", "arrays", "dataset"]

BUILTIN_PREFIX = "builtin:"
OBJECT_PREFIX = "<python object: "
"""In a saved experiment, the placeholder for data that was passed in memory begins so."""
IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")

_FUNCTION = re.compile(r"(.+\.py|[^\W\d][\w.]*):[^\W\d][\w.]*")
_READER_KEYS = {
    "columns",
    "separator",
    "decimal",
    "encoding",
    "missing",
    "date_order",
    "quoted",
    "sheet",
}
_COMMON_KEYS = {
    "train",
    "validation",
    "test",
    "folds",
    "kind",
    "seed",
    "shuffle",
    "transform",
    "collate",
    "loader_workers",
    "positive",
    "split",
}
_KEYS_BY_KIND: dict[Kind, set[str]] = {
    "table": _READER_KEYS
    | {"target", "features", "ignore", "categorical", "problem", "normalize", "shape"}
    | {"soft_targets", "group", "categories", "weight", "time"},
    "series": _READER_KEYS
    | {"target", "features", "ignore", "normalize", "window", "horizon", "stride"}
    | {"series_id", "time"},
    "tokens": _READER_KEYS - {"decimal", "date_order"} | {"target", "features", "group"},
    "text": _READER_KEYS - {"date_order"}
    | {"target", "features", "ignore", "problem", "group", "time", "tokenizer", "max_length"},
    "images": {"target", "features", "normalize", "shape", "mean", "std", "group"},
    "arrays": {"problem", "normalize", "shape", "group"},
    "dataset": {"target", "problem"},
}
"""The keys that each kind of data uses, besides the common ones."""


def is_function(source: object) -> bool:
    """Whether a source of data is, or names, a function of the user's that makes it."""
    if isinstance(source, str):
        plain = is_uri(source) or source.startswith(BUILTIN_PREFIX)
        return not plain and _FUNCTION.fullmatch(source) is not None
    return callable(source) or isinstance(source, WithArguments)


class RowRange(Section):
    """Rows of `data.train`, counted from 0 without the header."""

    rows: tuple[Whole, Whole]
    """The first row, and the one after the last."""


def _validate_function(value: Any) -> Any:
    if value is None or isinstance(value, str | WithArguments) or callable(value):
        return value
    if isinstance(value, dict):
        name = value.get("name")
        if is_function(name) or "." in str(name):
            return WithArguments(**value)
    raise ValueError("should be file.py:function, or {name: file.py:function, key: value}")


def _validate_source(value: Any) -> Any:
    if isinstance(value, dict) and is_function(value.get("name")):
        return _validate_function(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    has_wrong_type = value is None or isinstance(value, int | float | dict | list | tuple | bytes)
    if has_wrong_type or (isinstance(value, str) and not value.strip()):
        raise ValueError("should be a file, folder, glob, URI, builtin:NAME or file.py:function")
    return value


def _validate_row_range(value: dict[Any, Any]) -> RowRange:
    rows = value.get("rows")
    if len(value) == 1 and isinstance(rows, list | tuple) and len(rows) == 2:
        start, stop = rows
        if type(start) is int and type(stop) is int and 0 <= start < stop:
            return RowRange(rows=(start, stop))
    raise ValueError("as a range should be {rows: [start, stop]}, with 0 <= start < stop")


def _validate_held_out(value: Any) -> Any:
    if value is None or value is False:
        return 0.0
    if isinstance(value, RowRange):
        return value
    if isinstance(value, dict) and "name" not in value:
        return _validate_row_range(value)
    if isinstance(value, int | float):
        if not 0 <= value < 1:
            raise ValueError("as a fraction should be at least 0 and below 1")
        return float(value)
    return _validate_source(value)


def _dump_source(value: Any, info: Any) -> Any:
    if isinstance(value, RowRange):
        return {"rows": list(value.rows)}
    if info.mode != "json" or isinstance(value, str | float | None):
        return value
    return stored(value) if is_function(value) else f"{OBJECT_PREFIX}{type(value).__name__}>"


def _number_as_text(value: Any) -> Any:
    """Read a number as text, since YAML makes a number of a column called 2024."""
    return str(value) if isinstance(value, int | float) and not isinstance(value, bool) else value


Source = Annotated[Any, PlainValidator(_validate_source), PlainSerializer(_dump_source)]
HeldOut = Annotated[Any, PlainValidator(_validate_held_out), PlainSerializer(_dump_source)]
Function = Annotated[Any, PlainValidator(_validate_function), PlainSerializer(_dump_source)]
Name = Annotated[str, BeforeValidator(_number_as_text)]
Names = Annotated[list[Name], Listed]


class DataConfig(Section):
    """Where the rows come from, and how they are split and read."""

    train: Source
    """A file, folder, glob, URI, builtin:NAME or file.py:function. From Python also a pandas frame,
    an Arrow table, a Ray Dataset or a torch Dataset."""
    validation: HeldOut = 0.2
    """A fraction of `train` (0 for none), its rows as {rows: [start, stop]}, or another source."""
    test: HeldOut = 0.0
    """Given as `validation` is. It is scored once, with the best model."""
    split: Literal["auto", "random", "time"] = "auto"
    """How fractions and folds are taken. `auto` keeps duplicates and the rows of one entity
    together, and holds out the latest rows of a table that a date orders. `random` draws rows, and
    `time` orders them by `time`."""
    folds: Annotated[Whole, Field(ge=2, le=100)] | None = None
    """Cross-validation in place of `validation`: stratified, by `group`, or rolling in time."""
    kind: Literal["table", "series", "tokens", "text", "images", "arrays"] | None = None
    """What the data is. Inferred where that is clear."""
    target: Name | list[Name] | None = None
    """The column to predict, or several numeric ones. For a series by default all of those."""
    features: Names | None = None
    """The input columns. By default all others."""
    ignore: Names = Field(default=[])
    """Columns to leave out."""
    categorical: Names = Field(default=[])
    """Numeric columns to read as categories."""
    categories: Literal["one_hot", "ordinal"] | None = None
    """`ordinal` makes a column of categories one input, which holds a code for the model to embed.
    The default is `ordinal` for `tabm`, and otherwise `one_hot`."""
    problem: Literal["classification", "regression"] | None = None
    """Whether the target holds classes or values. Inferred unless given."""
    positive: Name | bool | None = None
    """Of two classes, the one that precision, recall and F1 are about. By default 1, true or yes,
    and otherwise the rarer."""
    normalize: bool = True
    """Convert to z-scores, fitted on the training rows alone."""
    shape: Annotated[list[Count], Listed, Field(min_length=1)] | None = None
    """Reshape each row's features. For images, the [height, width] or [channels, height, width] to
    bring them to."""
    soft_targets: Name | list[Name] | dict[Any, Name] | None = None
    """Columns of a teacher's probabilities, as {class: column}. A bare column belongs to the class
    that ends its name, or with two classes to the positive one."""
    weight: Annotated[Name, Field(min_length=1)] | None = None
    """A table's column that says how much each row counts in the loss. It is never an input."""
    columns: Names | None = None
    """Column names for a file without a header."""
    separator: str | None = None
    """The character between cells. Detected unless given."""
    quoted: bool | None = None
    """Whether double quotes enclose cells, or are part of their text. Detected unless given."""
    sheet: Annotated[Names, Field(min_length=1)] | None = None
    """The sheet of a workbook to read, or several with the same columns."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark. Detected unless given."""
    date_order: Literal["dmy", "mdy"] | None = None
    """Whether 01/02/2024 has the day or the month first. Detected unless given."""
    encoding: str | None = None
    """The encoding of a text file. Detected unless given."""
    missing: Names | None = None
    """The spellings of a missing value. By default the usual ones. Once it is given, a number such
    as -9999 or a label `NA` that it does not list is a real value."""
    window: Count | None = None
    """Series: the rows that the model sees."""
    horizon: Count = 1
    """Series: the rows that it predicts."""
    stride: Count = 1
    """Series: the rows between two training windows."""
    series_id: Annotated[Names, Field(min_length=1)] | None = None
    """Series: the column, or columns, whose values tell several series apart."""
    time: Annotated[Names, Field(min_length=1)] | None = None
    """The column, or columns, that order the rows. Detected unless given."""
    tokenizer: Annotated[str, Field(min_length=1)] | None = None
    """Text: a hub name, perhaps with `@revision`, or a folder. By default `model.pretrained`, or
    else bytes are tokens."""
    max_length: Count | None = None
    """Text: the most tokens in a row. By default all that the model takes; without a target, texts
    are packed in rows of at most 512."""
    seed: Annotated[Whole, Field(ge=0)] | None = None
    """The seed of the split. By default the experiment's."""
    group: Name | None = None
    """A column, or an array of an .npz, whose equal values keep their rows in one split. Detected
    unless given."""
    shuffle: bool = True
    """Give each epoch a new order of the training rows."""
    mean: Annotated[list[Real], Listed] | None = None
    """Images: each channel's mean, of pixels in [0, 1]. Fitted unless given."""
    std: Annotated[list[Positive], Listed] | None = None
    """Images: each channel's standard deviation. Fitted unless given."""
    transform: Function = None
    """file.py:function, from a row's inputs to new ones. It sees every split, so a random one
    needs a parameter called `training`. With arguments: {name: …, key: value}."""
    collate: Function = None
    """file.py:function, from a list of items to a batch. A random one needs `training` too."""
    loader_workers: Annotated[Whole, Field(ge=0)] = 0
    """Processes of each worker that run your dataset, `transform` and `collate`."""

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if self.features is not None and self.ignore:
            raise ValueError("give `features` or `ignore`, not both")
        if self.features == [] or self.target == []:
            raise ValueError("`features` and `target` cannot be empty lists")
        if self.kind == "series" and self.window is None:
            raise ValueError("a series needs `window`, the number of rows that the model sees")
        if self.split == "random" and self.window:
            raise ValueError("a series is split by time, so `split` cannot be random")
        holds_out = not isinstance(self.validation, float) or self.validation
        if self.folds and "validation" in self.model_fields_set and holds_out:
            raise ValueError("`folds` takes the place of `validation`. Give one of them")
        held = (None if self.folds else self.validation, self.test)
        if sum(part for part in held if isinstance(part, float)) >= 1:
            raise ValueError("`validation` and `test` leave no rows to train on")
        ranges = sorted(part.rows for part in held if isinstance(part, RowRange))
        if ranges and self.series_id:
            raise ValueError(
                "with `series_id` each series is split along its own time, so `validation` and "
                "`test` are fractions or files, and not ranges of rows"
            )
        if len(ranges) == 2 and ranges[0][1] > ranges[1][0]:
            raise ValueError("the rows of `validation` and `test` overlap")
        return self

    @property
    def targets(self) -> list[str]:
        return [self.target] if isinstance(self.target, str) else list(self.target or [])

    def sources(self) -> dict[str, Any]:
        """Return the splits that have data of their own, by name."""
        given = {"train": self.train, "validation": self.validation, "test": self.test}
        return {k: v for k, v in given.items() if not isinstance(v, float | RowRange)}

    def inferred_kind(self) -> Kind:
        """Return `kind`, or infer it from the other settings and the names of the files."""
        if self.kind:
            return self.kind
        if self.window:
            return "series"
        if self.tokenizer or self.max_length:
            return "text"
        if isinstance(self.train, str) and not is_function(self.train):
            return _kind_of_files(self.train)
        is_frame = hasattr(type(self.train), "columns") and hasattr(type(self.train), "shape")
        return "table" if self.target or is_frame else "dataset"

    def keys_unused_by(self, kind: Kind) -> list[str]:
        return sorted(self._changed_keys() - _COMMON_KEYS - _KEYS_BY_KIND[kind])

    def idle_keys(self) -> dict[str, str]:
        given, kind = self._changed_keys(), self.inferred_kind()
        reason = f"data of the kind {kind!r} does not use it"
        idle = dict.fromkeys(self.keys_unused_by(kind), reason)
        fractions = [part for part in (self.validation, self.test) if isinstance(part, float)]
        # In a table, `group` also keeps its column out of the inputs, and is checked across splits.
        uses_group = self.folds or any(fractions) or kind in ("table", "text")
        if "group" in given and not uses_group:
            idle["group"] = "no split is a fraction of data.train"
        if self.split == "time" and "time" not in _KEYS_BY_KIND[kind]:
            idle["split"] = f"data of the kind {kind!r} has no column of times"
        if "time" in given and self.split == "random":
            idle["time"] = "data.split is random"
        has_function = self.transform or self.collate or is_function(self.train)
        if "loader_workers" in given and kind != "dataset" and not has_function:
            idle["loader_workers"] = (
                "there is no dataset, transform or collate function of yours to run"
            )
        if not self.normalize:
            idle |= dict.fromkeys(given & {"mean", "std"}, "data.normalize is false")
        return idle

    def _changed_keys(self) -> set[str]:
        """Return the keys that differ from their defaults. A saved experiment sets them all."""
        fields = type(self).model_fields
        keys = self.model_fields_set - {"train", "validation", "test"}
        return {key for key in keys if getattr(self, key) != fields[key].default}


def _kind_of_files(location: str) -> Kind:
    name = (location.partition("?")[0] if is_uri(location) else location).lower()
    if name.endswith(".npz"):
        return "arrays"
    if name.endswith(IMAGE_SUFFIXES):
        return "images"
    folder = Folder.at(location)
    try:
        if name.startswith(BUILTIN_PREFIX) or "*" in name or not folder.is_folder():
            return "table"
    except OSError:
        return "table"  # Reading it will say what is has_wrong_type.
    if any(entry.endswith("inputs.npy") for entry in _visible_names(folder)):
        return "tokens"
    return "images" if _holds_images(folder, depth=2) else "table"


def _holds_images(folder: Folder, depth: int) -> bool:
    """Look for images in a folder, and in its first few subfolders down to `depth`."""
    names = _visible_names(folder)
    if any(name.lower().endswith(IMAGE_SUFFIXES) for name in names):
        return True
    if depth == 0:
        return False
    children = [folder / name for name in names[:5]]
    return any(child.is_folder() and _holds_images(child, depth - 1) for child in children)


def _visible_names(folder: Folder) -> list[str]:
    return [name for name in folder.names() if not name.startswith(".")]
