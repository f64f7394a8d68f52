"""What pandas does to categories when MLflow's server reads a request, undone or refused.

The model gets only the frame, in which `None` has become a missing value and `007` the number 7.
"""

from collections import Counter
from collections.abc import Sequence

import pandas as pd

from orchestrator.data.columns.features import Category
from orchestrator.data.columns.keys import loose_key
from orchestrator.data.io.names import pair_up
from orchestrator.errors import InputError

_READ_AS_MISSING = {
    *("None", "NA", "N/A", "n/a", "NULL", "null", "NaN", "nan", "-NaN", "-nan", "<NA>"),
    *("#NA", "#N/A", "#N/A N/A", "1.#IND", "-1.#IND", "1.#QNAN", "-1.#QNAN"),
}
"""The defaults of `pandas.read_csv`."""


def with_categories_as_sent(frame: pd.DataFrame, categories: Sequence[Category]) -> pd.DataFrame:
    columns = [name for name in frame.columns if isinstance(name, str)]
    pairs = pair_up([category.name for category in categories], columns)
    frame = frame.copy(deep=False)
    for category in categories:
        if column := pairs.get(category.name):
            _refuse_merged_numbers(frame[column], category)
            frame[column] = _with_words_restored(frame[column], category)
    return frame


def _with_words_restored(cells: pd.Series, category: Category) -> pd.Series:
    words = [value for value in category.values if value in _READ_AS_MISSING]
    if not words or not cells.isna().any():
        return cells
    cells = cells.astype(object)
    # Reading CSV leaves no such word, no empty text and no None.
    if cells.isin([*_READ_AS_MISSING, ""]).any() or any(cell is None for cell in cells):
        return cells
    if len(words) > 1 or category.gaps:
        raise InputError(
            f"Column {cells.name!r} has a cell that is either missing or the category "
            f"{words[0]!r}: MLflow reads both alike from CSV. Send the rows as JSON, with "
            f'"{words[0]}" for the category and "" for a missing value.'
        )
    return cells.fillna(words[0])


def _refuse_merged_numbers(cells: pd.Series, category: Category) -> None:
    if category.numeric or not pd.api.types.is_numeric_dtype(cells):
        return
    spellings = Counter(map(loose_key, category.values))
    for key in (loose_key(str(number)) for number in cells.dropna().unique()):
        if spellings[key] > 1:
            alike = [value for value in category.values if loose_key(value) == key]
            raise InputError(
                f"Column {cells.name!r} has the number {key}, which could be any of the categories "
                f"{alike}. Send the rows as JSON, with that column as text."
            )
