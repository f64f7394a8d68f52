"""Cells as text, for categories, classes and groups."""

import contextlib
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from orchestrator.data.columns.numerals import TRUTHS, is_number_type, read_numerals
from orchestrator.data.io import Chunk, arrays
from orchestrator.errors import InputError

UNKNOWN, ABSENT = -1, -2


def as_text(chunk: Chunk, name: str) -> pa.Array:
    column = arrays.whole(chunk.table[name])
    if pa.types.is_floating(column.type):
        column = arrays.without(column, np.isnan(arrays.floats(column)))
    if not (column.type.num_fields or pa.types.is_binary(column.type)):
        with contextlib.suppress(pa.ArrowException):
            return column.cast(pa.string())
    raise InputError(f"{chunk.file}: column {name!r} holds {column.type}, not text or numbers.")


def number_key(value: float) -> str:
    """Spell a number. A fraction gets seven digits, so that float32 and float64 agree."""
    return str(int(value)) if value.is_integer() else f"{value:.7g}"


def loose_key(text: str) -> str:
    """Give one key to spellings that a spreadsheet mixes up: `TRUE` and `true`, 007 and 7.0."""
    if re.fullmatch(r"[-+]?\d{1,15}([.,]\d+)?", text):
        return number_key(float(text.replace(",", ".")))
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def looser_key(text: str) -> str:
    """Do as `loose_key`, and also ignore full stops at the end."""
    return loose_key(text.rstrip("."))


def label_keys(chunk: Chunk, column: str) -> pa.Array:
    """Return a key for each cell, which is equal for 1, 1.0 and 1E+00, and null for a gap."""
    spellings, places = arrays.distinct(as_text(chunk, column))
    keys = np.array(spellings.to_pylist(), object)
    truths = arrays.among(pc.utf8_lower(spellings), list(TRUTHS))
    keys[truths] = [key.lower() for key in keys[truths]]
    cells = chunk.table[column]
    if arrays.is_text(cells) or is_number_type(cells.type):
        examples = np.zeros(len(keys) + 1, np.intp)
        examples[places] = np.arange(len(places))
        numerals = read_numerals(_cells_at(chunk, column, examples[:-1]), column)
        keeps_spelling = arrays.matches(spellings, r"^(-?\d+|true|false)$")
        for has_unit in numerals.units.values():
            keeps_spelling = keeps_spelling | has_unit
        numeric = np.isfinite(numerals.values) & ~keeps_spelling
        keys[numeric] = [f"{value:.15g}" for value in numerals.values[numeric].tolist()]
    is_gap = places == len(keys)
    return arrays.texts(keys.tolist()).take(arrays.without(arrays.to_arrow(places), is_gap))


def _cells_at(chunk: Chunk, column: str, indices: NDArray[np.intp]) -> Chunk:
    table = chunk.table.select([column]).take(arrays.to_arrow(indices))
    return replace(chunk, table=table, rows=chunk.rows[indices])


def look_up(
    chunk: Chunk, name: str, known: Sequence[str], numeric: bool, fold: Callable[[str], str]
) -> NDArray[np.int64]:
    """Return each cell's index in `known`, or UNKNOWN or ABSENT.

    A spelling that is not there stands for the one that `fold` makes equal to it, if only one.
    """
    exact = {key: place for place, key in enumerate(known)}
    if numeric:
        return _look_up_numbers(chunk, name, exact)
    spellings, places = arrays.distinct(as_text(chunk, name))
    keys = spellings.to_pylist()
    found = [exact.get(key, UNKNOWN) for key in keys]
    if UNKNOWN in found:
        folded: dict[str, int] = {}
        for key, place in exact.items():
            folded_key = fold(key)
            folded[folded_key] = UNKNOWN if folded_key in folded else place
        found = [exact[key] if key in exact else folded.get(fold(key), UNKNOWN) for key in keys]
    return np.array([*found, ABSENT], np.int64)[places]


def _look_up_numbers(chunk: Chunk, name: str, exact: dict[str, int]) -> NDArray[np.int64]:
    numerals = read_numerals(chunk, name)
    values, places = np.unique(numerals.values, return_inverse=True)
    found = np.array([exact.get(number_key(x), UNKNOWN) for x in values.tolist()], np.int64)
    result = np.where(np.isfinite(numerals.values), found[places], ABSENT)
    return np.where(numerals.other | numerals.doubtful, UNKNOWN, result)
