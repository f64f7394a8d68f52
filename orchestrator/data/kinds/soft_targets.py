"""A teacher's probabilities in a table's columns, as logits."""

import re

import numpy as np

from orchestrator.config.data import DataConfig
from orchestrator.data.columns import match_column, numbers
from orchestrator.data.io import Chunk
from orchestrator.data.io.blocks import Array
from orchestrator.datainfo import DataInfo, Label
from orchestrator.errors import DataSettingError, InputError, suggest

_KEY = "data.soft_targets"
_SMALLEST = 1e-6


def columns_of(config: DataConfig) -> list[str]:
    given = config.soft_targets or []
    if isinstance(given, dict):
        return list(given.values())
    return [given] if isinstance(given, str) else given


def by_class(config: DataConfig, info: DataInfo) -> dict[Label, str]:
    """Map each class to its column. Of two classes, one may have none."""
    names = columns_of(config)
    if not names:
        return {}
    if info.problem != "classification":
        raise DataSettingError(f"{_KEY} are probabilities of classes, but the target is a number.")
    if isinstance(config.soft_targets, dict):
        column_of = {
            _class_named(key, info.classes): name for key, name in config.soft_targets.items()
        }
    else:
        column_of = {_class_in_suffix(name, info, alone=len(names) == 1): name for name in names}
    absent = [label for label in info.classes if label not in column_of]
    if len(column_of) < len(names):
        raise DataSettingError(f"{_KEY}: two columns belong to one class. Write {{class: column}}.")
    if absent and len(info.classes) > 2:
        raise DataSettingError(f"{_KEY} has no column for the class {absent[0]!r}.")
    return column_of


def logits(config: DataConfig, chunk: Chunk, info: DataInfo) -> Array:
    """Read the teacher's probabilities as logits of the shape [rows, classes]."""
    probabilities = {}
    for label, name in by_class(config, info).items():
        values = numbers(chunk, match_column(name, chunk.table.column_names, _KEY), unit="")
        is_probability = np.abs(values - 0.5) <= 0.5 + _SMALLEST  # NaN is none.
        if not is_probability.all():
            row = int(is_probability.argmin())
            raise InputError(f"{chunk.where(row)}: {name!r} is {values[row]}, not a probability.")
        probabilities[label] = values
    rest = 1 - sum(probabilities.values())
    stacked = np.stack([probabilities.get(label, rest) for label in info.classes], axis=1)
    return np.asarray(np.log(stacked.clip(_SMALLEST, 1)), np.float32)


def _class_named(key: object, classes: tuple[Label, ...]) -> Label:
    for label in classes:
        if str(label) == str(key):
            return label
    for label in classes:
        if str(label).lower() == str(key).lower():
            return label
    raise DataSettingError(
        f"{_KEY}: there is no class {key!r}. {suggest(str(key), map(str, classes))}"
    )


def _class_in_suffix(name: str, info: DataInfo, alone: bool) -> Label:
    classes = info.classes
    endings = [c for c in classes if re.search(rf"(?i)(^|[\W_]){re.escape(str(c))}$", name)]
    if endings:
        return max(endings, key=lambda label: len(str(label)))
    if alone and len(classes) == 2:
        return classes[info.positive]
    raise DataSettingError(
        f"{_KEY}: the column {name!r} does not end in the name of a class. Tie each column to its "
        f"class, as in {{{classes[0]}: {name}}}."
    )
