"""A fitted way from a table's rows to a model's inputs and labels, and back."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import TypeAdapter

from orchestrator.data.columns.features import FEATURES, Category, Feature, Number, Ordinal
from orchestrator.data.columns.keys import (
    ABSENT,
    UNKNOWN,
    look_up,
    loose_key,
    looser_key,
    number_key,
)
from orchestrator.data.columns.numerals import LARGEST, cell
from orchestrator.data.io import Chunk
from orchestrator.data.io.arrays import Floats
from orchestrator.data.io.names import pair_up
from orchestrator.datainfo import Label
from orchestrator.errors import InputError, check_format, suggest

FORMAT = 1
NO_LABEL = -100


@dataclass(frozen=True)
class TableEncoder:
    """Columns are found by name, in any order and letter case. Others are ignored."""

    inputs: list[Feature]
    targets: list[str]
    classes: tuple[Label, ...] = ()
    scales: list[Number] = field(default_factory=list)
    """In a regression, each target has one of these."""
    notes: list[str] = field(default_factory=list)
    """What was left out, filled in or assumed."""
    descriptions: list[tuple[str, str]] = field(default_factory=list)
    """Each column, and how it was read."""

    @property
    def problem(self) -> Literal["classification", "regression"] | None:
        if self.classes:
            return "classification"
        return "regression" if self.scales else None

    @property
    def width(self) -> int:
        return sum(feature.width for feature in self.inputs)

    @property
    def feature_columns(self) -> list[str]:
        return [feature.name for feature in self.inputs]

    @property
    def category_sizes(self) -> tuple[int, ...]:
        """For each input, how many codes it has, or 0 if it is a number."""
        sizes = []
        for feature in self.inputs:
            if isinstance(feature, Ordinal):
                sizes.append(feature.codes)
            else:
                sizes += [0] * feature.width
        return tuple(sizes)

    @property
    def target_scale(self) -> tuple[float, ...]:
        """What one unit of each scaled target is in the user's units."""
        deviations = [scale.deviation[0] if scale.deviation else 0.0 for scale in self.scales]
        return tuple(deviation or 1.0 for deviation in deviations)

    @property
    def target_mean(self) -> tuple[float, ...]:
        return tuple(scale.mean[0] for scale in self.scales)

    def features(self, chunk: Chunk) -> NDArray[np.float32]:
        """Encode the chunk's rows as a model's inputs, of the shape [rows, width]."""
        result = np.zeros((len(chunk), self.width), np.float32)
        start = 0
        for feature, column in zip(self.inputs, _find(self.feature_columns, chunk), strict=True):
            feature.write(chunk, column, result[:, start : start + feature.width])
            start += feature.width
        return result

    def unknown_categories(self, chunk: Chunk) -> dict[str, str]:
        """Return, by column, a note on the first value that has no input."""
        notes = {}
        for feature, column in zip(self.inputs, _find(self.feature_columns, chunk), strict=True):
            if isinstance(feature, Category):
                unknown = feature.places(chunk, column) == UNKNOWN
                if unknown.any():
                    notes[column] = f"{cell(chunk, column, unknown)} counts as an unknown category."
        return notes

    def labels(self, chunk: Chunk) -> NDArray[Any]:
        """Encode the classes as int64 [rows], or the scaled values as float32 [rows, targets].

        A row without a target has -100 or NaN.
        """
        if not self.classes:
            return ((self._values(chunk) - self.target_mean) / self.target_scale).astype(np.float32)
        [column] = _find(self.targets, chunk)
        places = self._label_places(chunk, column)
        unknown = places == UNKNOWN
        if unknown.any():
            label = str(chunk.table[column][int(unknown.argmax())].as_py())
            raise InputError(
                f"{cell(chunk, column, unknown)} is a label that no training row has. "
                f"{suggest(label, map(str, self.classes))} Spell each label one way in all files."
            )
        return np.where(places == ABSENT, NO_LABEL, places)

    def respelled_labels(self, chunk: Chunk) -> dict[str, str]:
        """Return, by column, a note on the first label that is matched despite its spelling."""
        column = next(iter(pair_up(self.targets, chunk.table.column_names).values()), None)
        if column is None or not self.classes or not isinstance(self.classes[0], str):
            return {}
        exact = look_up(chunk, column, list(map(str, self.classes)), numeric=False, fold=str)
        places = self._label_places(chunk, column)
        differs = exact != places
        if not differs.any():
            return {}
        label = self.classes[places[differs.argmax()]]
        return {column: f"{cell(chunk, column, differs)} counts as {label!r}."}

    def _label_places(self, chunk: Chunk, column: str) -> NDArray[np.int64]:
        numeric = not isinstance(self.classes[0], str | bool)
        known = [number_key(float(label)) if numeric else str(label) for label in self.classes]
        places = look_up(chunk, column, known, numeric, loose_key)
        if (places == UNKNOWN).any():
            looser = look_up(chunk, column, known, numeric, looser_key)
            return np.where(places == UNKNOWN, looser, places)
        return places

    def decode_targets(self, values: Any) -> NDArray[Any]:
        """Convert scaled values of the shape [..., targets] back to the user's units."""
        return np.asarray(values, np.float64) * self.target_scale + self.target_mean

    def to_json(self) -> dict[str, Any]:
        kinds = {kind: name for name, kind in FEATURES.items()}
        inputs = [{"type": kinds[type(f)], **dataclasses.asdict(f)} for f in self.inputs]
        return {"format": FORMAT, **dataclasses.asdict(self), "inputs": inputs}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "TableEncoder":
        check_format(stored, "The encoding of the columns", FORMAT)
        inputs = []
        for entry in stored["inputs"]:
            fields = dict(entry)
            feature_class = FEATURES[fields.pop("type")]
            inputs.append(feature_class(**fields))
        return TypeAdapter(cls).validate_python({**stored, "inputs": inputs})

    def _values(self, chunk: Chunk) -> Floats:
        values = np.empty((len(chunk), len(self.scales)))
        for place, column in enumerate(_find(self.targets, chunk)):
            values[:, place] = self.scales[place].read(chunk, column)
        return np.where(np.abs(values) <= LARGEST, values, np.nan)


def _find(names: Sequence[str], chunk: Chunk) -> list[str]:
    """Return the chunk's own spelling of each of these columns, all of which it must have."""
    columns = chunk.table.column_names
    pairs = pair_up(names, columns)
    absent = [name for name in names if name not in pairs]
    if absent:
        spare = [column for column in columns if column not in pairs.values()]
        more = f", nor {len(absent) - 1} more of the training data's" if absent[1:] else ""
        advice = suggest(absent[0], spare) if spare else ""
        raise InputError(f"{chunk.file} has no column {absent[0]!r}{more}. {advice}".strip())
    return [pairs[name] for name in names]
