"""Whether equal rows are copies of each other, or equal by chance.

Three columns of a few categories allow only so many rows, and new data will repeat them too.
"""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from orchestrator.data.columns.dates import read_dates
from orchestrator.data.columns.kinds import has_id_name
from orchestrator.data.columns.numerals import read_numerals
from orchestrator.data.io import Chunk, arrays
from orchestrator.data.io.blocks import Array
from orchestrator.data.prepare.entities import rank_of_name
from orchestrator.data.prepare.row_keys import RowKeys, cell_hashes, number_hashes
from orchestrator.data.prepare.sketch import Sketch

_NEGLIGIBLE = 1e-20
_MOST_PLACES = 200
_MOST_WORDS = 30
_LONG_WORD = 20
_FEW_ROWS = 20


def without_row_ids(head: Chunk, names: Sequence[str]) -> list[str]:
    """Leave out the columns of row IDs, since a copy of a row often has an ID of its own."""
    return [name for name in names if not _numbers_the_rows(head, name)] or list(names)


def _numbers_the_rows(head: Chunk, name: str) -> bool:
    is_named_like_an_id = has_id_name(name) or rank_of_name(name) is not None
    if not (is_named_like_an_id or _holds_codes(head, name)):
        return False
    return len(np.unique(cell_hashes(head, name))) > 0.9 * len(head)


def _holds_codes(head: Chunk, name: str) -> bool:
    """Tell whether a column holds single words with letters, which are not dates or numbers."""
    column = arrays.whole(head.table[name])
    if not arrays.is_text(column):
        return False
    if not arrays.matches(column.slice(0, 10), r"^[\w-]*[A-Za-z][\w-]*$").all():
        return False
    return bool(read_dates(head, name).other.any() and read_numerals(head, name).other.any())


def chance_of_a_match(head: Any, keys: RowKeys) -> float:
    """Estimate the probability that two unrelated rows are equal.

    The rows' columns, words or values are taken to be independent.
    """
    _, first_of_each = np.unique(keys.of(head), return_index=True)
    is_original = np.zeros(len(head), bool)
    is_original[first_of_each] = True
    chance = 1.0
    for values, is_precise in _places(head, keys.names):
        # Two precise measurements are hardly ever equal, so their copies must not count.
        counted = values[is_original] if is_precise else values
        counts = np.array(list(Counter(counted.tolist()).values()))
        rows = len(counted)
        if rows > 1:
            chance *= float((counts * (counts - 1)).sum() / (rows * (rows - 1)))
        if chance < _NEGLIGIBLE:
            return 0.0
    return chance


def _places(head: Any, names: Sequence[str]) -> Iterator[tuple[Array, bool]]:
    """Yield the values of each column, word or place of an array, and whether they are precise."""
    if isinstance(head, Chunk):
        for name in _without_conversions(head, names):
            yield from _places_in_column(head, name)
        return
    inputs = head.arrays[names[0]]
    if inputs.dtype.kind not in "biuf":
        yield RowKeys(names).of(head), True
        return
    flat = inputs.reshape(len(inputs), -1)
    step = math.ceil(flat.shape[1] / _MOST_PLACES)
    for values in flat[:, ::step].T.astype(np.float64):
        yield number_hashes(values), _has_many_digits(values)


def _without_conversions(head: Chunk, names: Sequence[str]) -> Iterator[str]:
    """Skip each column that ranks the rows as an earlier one does, such as a price with tax."""
    orders = set()
    for name in names:
        numerals = read_numerals(head, name)
        order = np.unique(numerals.values, return_inverse=True)[1].tobytes()
        if numerals.other.any() or order not in orders:
            yield name
        orders.add(order)


def _places_in_column(head: Chunk, name: str) -> Iterator[tuple[Array, bool]]:
    numerals = read_numerals(head, name)
    if not (arrays.is_text(head.table[name]) and numerals.other.any()):
        is_precise = bool(numerals.other.any()) or _has_many_digits(numerals.values)
        yield cell_hashes(head, name), is_precise
        return
    texts = [(cell or "").split(maxsplit=_MOST_WORDS) for cell in head.table[name].to_pylist()]
    for words in itertools.zip_longest(*texts, fillvalue=""):
        yield np.array(words, object), max(map(len, words)) > _LONG_WORD


def _has_many_digits(values: Array) -> bool:
    """Tell whether one of the first values has more than four significant digits."""
    for value in values[np.isfinite(values)][:50].tolist():
        rounded = float(f"{value:.4g}")
        if f"{value:.6g}" != f"{rounded:.6g}":
            return True
    return False


def are_copies(rows: Sketch, chance: float) -> bool:
    """Whether more rows are equal than `chance_of_a_match` explains."""
    equal_pairs = float((rows.rows * (rows.rows - 1.0)).sum() / 2 / rows.sampled_share)
    count = float(rows.rows.sum() / rows.sampled_share)
    if len(rows.keys) <= min(_FEW_ROWS, count / 5) or chance * count >= 0.5:
        return False
    # Columns that depend on each other make a match likelier.
    return equal_pairs > 3 * chance * count * (count - 1) / 2
