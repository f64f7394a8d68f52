"""Cleaning cells: stray spaces, and the spellings of a missing value."""

import json
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.io import arrays

MISSING = (
    *("NA", "N/A", "n/a", "NaN", "nan", "NAN", "NaT", "null", "NULL", "Null", "<NA>", "?", "\\N"),
    *("#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"),
)
NO_NUMBER = frozenset(spelling.lower() for spelling in MISSING) | {
    *("none", "nil", "missing", "unknown", "n.a.", "-nan", "-", "--", "---", "–", "—", ".", ".."),
}
"""These mean a gap among numbers and dates, in any letter case. Among text they are values."""
STRAY = " \t\r\n\v\f\0\x1a\u00a0\u2007\u2009\u200b\u202f\u3000\ufeff"


def plain(column: pa.Array) -> pa.Array:
    """Unwrap extension types and dictionaries, and make each kind of string a plain one."""
    if isinstance(column.type, pa.BaseExtensionType):
        column = column.storage
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_string_view(column.type) or pa.types.is_large_string(column.type):
        column = column.cast(pa.string())
    return column


def trim(column: pa.Array, gaps: Sequence[str] = ()) -> pa.Array:
    """Strip stray spaces, compose accents, and put null for cells that are empty or `gaps`."""
    if not arrays.is_text(column):
        return column
    column = pc.utf8_trim(column, STRAY)
    content = np.frombuffer(column.buffers()[2] or b"", np.uint8)
    if content.max(initial=0) > 127:  # It is not all ASCII.
        values, places = arrays.distinct(column)
        composed = [unicodedata.normalize("NFC", value) for value in values.to_pylist()]
        column = arrays.texts([*composed, ""]).take(arrays.to_arrow(places))
    if not arrays.may_be_among(column, gaps):
        return column
    return arrays.without(column, arrays.among(column, ["", *gaps]))


def clean(column: pa.Array, missing: Sequence[str | float] | None) -> pa.Array:
    """Trim the cells, and put null for each spelling of a missing value."""
    if missing is None:
        return trim(plain(column), MISSING)
    spellings = [str(value).strip() for value in missing]
    column = trim(plain(column), spellings)
    codes = [float(text) for text in spellings if re.fullmatch(r"-?\d+(\.\d+)?", text)]
    if arrays.is_text(column):
        for code in codes:  # -999 also stands for -999.0 and -999,00.
            digits = f"{code:.15g}".replace(".", "[.,]")
            zeros = "([.,]0*)?" if code % 1 == 0 else "0*"
            column = arrays.without(column, arrays.matches(column, f"^{digits}{zeros}$"))
    elif codes and (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
        held = np.array(codes, np.float32 if column.type == pa.float32() else np.float64)
        return arrays.without(column, np.isin(arrays.floats(column), held))
    return column


def listed_numbers(missing: Sequence[str | float] | None) -> tuple[float, ...] | None:
    """Return the numbers among the spellings of a missing value."""
    if missing is None:
        return None
    spellings = (str(value).strip() for value in missing)
    return tuple(float(s) for s in spellings if re.fullmatch(r"-?\d+(\.\d+)?([eE]\+?\d+)?", s))


def count_na(column: pa.Array) -> int:
    """Count the cells that read `NA`, in a column that is not yet cleaned."""
    column = plain(column)
    return int(arrays.among(column, ["NA", " NA"]).sum()) if arrays.is_text(column) else 0


def from_values(values: Sequence[Any]) -> pa.Array:
    """Make a column of Python values. It has their type if they share one, and else is text."""
    kinds = {type(value) for value in values} - {type(None)}
    if kinds <= {str}:
        empty = np.array([value is None for value in values], bool)
        return arrays.without(arrays.texts([value or "" for value in values]), empty)
    if kinds <= {int, float, bool} and (bool not in kinds or len(kinds) == 1):
        numbers = np.array([0 if value is None else value for value in values])
        # numpy turns integers that are too large for int64 into floats or objects.
        is_exact = numbers.dtype != object and (numbers.dtype.kind == "f") == (float in kinds)
        if is_exact:
            column = arrays.to_arrow(numbers.astype(bool) if bool in kinds else numbers)
            return arrays.without(column, np.array([value is None for value in values]))
    elif not kinds & {str, int, float, bool}:
        try:
            return pa.array(values)
        except (pa.ArrowException, OverflowError, TypeError, ValueError):
            pass
    return from_values([None if value is None else _as_text(value) for value in values])


def _as_text(value: Any) -> str:
    return json.dumps(value, default=str) if isinstance(value, list | dict) else str(value)
