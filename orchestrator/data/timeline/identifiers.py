"""The columns that tell several series in one table apart."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from orchestrator.data.columns.keys import as_text
from orchestrator.data.columns.kinds import has_id_name
from orchestrator.data.columns.numerals import is_number_type, read_numerals
from orchestrator.data.io import Chunk, arrays
from orchestrator.data.io.blocks import Array
from orchestrator.data.io.names import loose
from orchestrator.data.timeline.clock import has_time_name

_MOST_SUSPECTS = 8
_FEW = 20
_ENTITY = re.compile(
    r"(series|store|shop|ticker|symbol|sensor|station|unit|engine|machine|device|meter|item|sku"
    r"|product|city|country|region|site|location|patient|subject|client|customer|user|entity)"
    r"(id|name|code|no|nr|nbr|num|number)?"
)


def names_an_entity(name: str) -> bool:
    return has_id_name(name) or _ENTITY.fullmatch(loose(name)) is not None


@dataclass
class Codes:
    """A column's values as numbers, counted from 0 in the order in which they first come."""

    name: str
    is_text: bool = False
    values: list[Any] = field(default_factory=list)
    _known: dict[str | None, int] = field(default_factory=dict)
    _pieces: list[Array] = field(default_factory=list)

    def add(self, chunk: Chunk) -> None:
        keys, places = arrays.distinct(as_text(chunk, self.name))  # 1.10 is not 1.1
        spelt, codes = [*keys.to_pylist(), None], np.zeros(len(keys) + 1, np.int32)
        for row in np.sort(np.unique(places, return_index=True)[1]).tolist():
            if spelt[places[row]] not in self._known:
                self._known[spelt[places[row]]] = len(self.values)
                self.values.append(chunk.table[self.name][row].as_py())
            codes[places[row]] = self._known[spelt[places[row]]]
        self._pieces.append(codes[places])

    @property
    def of_rows(self) -> Array:
        return np.concatenate(self._pieces)


def combined(columns: Sequence[Codes]) -> Array:
    """One number for each combination of values, in the order in which they first come."""
    codes = columns[0].of_rows.astype(np.int64)
    for column in columns[1:]:
        pairs = arrays.to_arrow(codes * len(column.values) + column.of_rows)
        codes = arrays.distinct(pairs)[1].astype(np.int64)
    return codes


def suspects(first: Chunk, excluded: Sequence[str]) -> list[Codes]:
    """Columns that could name series, likeliest first: words, whole numbers, or a few others."""
    found = []
    for name in first.table.column_names:
        column = arrays.whole(first.table[name])
        readable = arrays.is_text(column) or is_number_type(column.type)
        if name in excluded or has_time_name(name) or not readable:
            continue
        numerals = read_numerals(first, name)
        is_text = bool(numerals.other.any())
        repeats = len(column.unique()) <= max(1, len(column) / 2)
        is_key = is_text or not (numerals.values % 1 > 0).any() or len(column.unique()) <= _FEW
        if is_key and (repeats or names_an_entity(name)):
            found.append(Codes(name, is_text))
    found.sort(key=lambda codes: (not names_an_entity(codes.name), not codes.is_text))
    return found[:_MOST_SUSPECTS]


def groupings(columns: Sequence[Codes]) -> Iterator[tuple[list[str], Array]]:
    """By each column, and then by each two, as a shop and an item."""
    varying = [column for column in columns if len(column.values) > 1]
    for chosen in (*itertools.combinations(varying, 1), *itertools.combinations(varying, 2)):
        series = combined(chosen)
        if 2 * (series.max() + 1) <= len(series):
            yield [column.name for column in chosen], series


def is_laid_out_as_series(series: Array, least_rows: int) -> bool:
    """Whether the values come in one long block each, or in strict turns."""
    count = int(series.max()) + 1
    if count < 2 or len(series) < count * least_rows:
        return False
    in_blocks = np.count_nonzero(np.diff(series)) == count - 1
    return bool(in_blocks or np.mean(series[count:] == series[:-count]) > 0.95 > _kept(series))


def _kept(series: Array) -> float:
    return float(np.mean(np.diff(series) == 0))


def describe(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value!r}" for name, value in values.items())
