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

_MOST_CANDIDATES = 8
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
        spellings = [*keys.to_pylist(), None]
        codes = np.zeros(len(spellings), np.int32)
        _, first_rows = np.unique(places, return_index=True)
        for row in np.sort(first_rows).tolist():
            spelling = spellings[places[row]]
            if spelling not in self._known:
                self._known[spelling] = len(self.values)
                self.values.append(chunk.table[self.name][row].as_py())
            codes[places[row]] = self._known[spelling]
        self._pieces.append(codes[places])

    @property
    def of_rows(self) -> Array:
        return np.concatenate(self._pieces)


def combined(columns: Sequence[Codes]) -> Array:
    """Number each combination of the columns' values, in the order in which they first come."""
    codes = columns[0].of_rows.astype(np.int64)
    for column in columns[1:]:
        pairs = arrays.to_arrow(codes * len(column.values) + column.of_rows)
        codes = arrays.distinct(pairs)[1].astype(np.int64)
    return codes


def candidates(first: Chunk, excluded: Sequence[str]) -> list[Codes]:
    """Find columns that could name series, the likeliest first.

    They hold words, whole numbers, or only a few distinct values.
    """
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
    return found[:_MOST_CANDIDATES]


def groupings(columns: Sequence[Codes]) -> Iterator[tuple[list[str], Array]]:
    """Group the rows by each column, and then by each pair, such as a shop and an item."""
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
    changes = np.diff(series) != 0
    if changes.sum() == count - 1:
        return True
    comes_round_again = np.mean(series[count:] == series[:-count]) > 0.95
    return bool(comes_round_again and np.mean(~changes) < 0.95)


def describe(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name} {value!r}" for name, value in values.items())
