"""The columns that say which row a prediction is for, and go into the output unchanged."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from orchestrator.data.columns.keys import as_text
from orchestrator.data.columns.kinds import has_id_name
from orchestrator.data.io.files import find_files, format_of
from orchestrator.data.io.names import loose, pair_up
from orchestrator.data.kinds.series import SeriesEncoder
from orchestrator.data.prepare.entities import rank_of_name
from orchestrator.data.prepare.preprocessor import Preprocessor
from orchestrator.data.timeline.identifiers import names_an_entity
from orchestrator.inference.size_estimate import location_of

_UNNAMED = "column 1"
"""The reader's name for a first column without one, which holds row numbers."""
_LEFT_OUT_AS_IDS = "left out: IDs"
"""How training describes a column of IDs, and begins to describe one that may be free text."""


class IdColumns(NamedTuple):
    names: Sequence[str] = ()
    keep_types: bool = False


def id_columns(preprocessor: Preprocessor, columns: Sequence[str]) -> list[str]:
    """Return those of a table's columns that identify its rows, or the entities they belong to."""
    if preprocessor.info.kind == "series":
        return []
    config = preprocessor.kind.config
    inputs = pair_up(preprocessor.input_columns, columns).values()
    targets = pair_up(config.targets, columns).values()
    training_ids = pair_up(_id_columns_in_training(preprocessor), columns).values()

    def is_id(name: str) -> bool:
        if name == _UNNAMED or name in targets:
            return False
        if name in training_ids or loose(name) == "id":
            return True
        return has_id_name(name) and name not in inputs

    found = [name for name in columns if is_id(name)]
    if found or not columns:
        return found
    first = columns[0]
    if first in (*inputs, *targets, _UNNAMED) or not _may_be_id(preprocessor, first):
        return []
    return [first]


def _id_columns_in_training(preprocessor: Preprocessor) -> list[str]:
    names = []
    for name, description in _descriptions(preprocessor):
        is_ids_or_text = description.startswith(_LEFT_OUT_AS_IDS)
        if description == _LEFT_OUT_AS_IDS or (is_ids_or_text and names_an_entity(name)):
            names.append(name)
    if group := preprocessor.kind.config.group:
        names.append(group)
    return names


def _may_be_id(preprocessor: Preprocessor, first_column: str) -> bool:
    """Judge a table's first column, which needs less evidence than a name such as `id`."""
    ids_or_text = [
        name
        for name, description in _descriptions(preprocessor)
        if description.startswith(_LEFT_OUT_AS_IDS)
    ]
    return rank_of_name(first_column) is not None or bool(pair_up(ids_or_text, [first_column]))


def key_columns(preprocessor: Preprocessor) -> list[str]:
    """Return the ID and time columns that lead the predictions for rows like the training rows."""
    config, encoder = preprocessor.kind.config, preprocessor.encoder
    if isinstance(encoder, SeriesEncoder):
        time_columns = encoder.spacing.columns if encoder.spacing else ()
        return [*(config.series_id or ()), *time_columns]
    names = [name for name, _ in _descriptions(preprocessor)] + list(config.ignore)
    if config.group:
        names.append(config.group)
    return id_columns(preprocessor, list(dict.fromkeys(names)))


def keeps_types(data: Any) -> bool:
    """Tell whether each column is sure to have one type. If not, IDs are written as text."""
    if (location := location_of(data)) is None:
        return True
    files = find_files(location)
    return len(files) == 1 and format_of(files[0].location) in ("parquet", "arrow")


class IdBuffer:
    """Holds the IDs of the rows that were read until their predictions come."""

    def __init__(self, columns: IdColumns) -> None:
        self._columns, self._keep_types = columns
        self._waiting: pa.Table | None = None

    def collect_from(self, chunks: Iterable[Any]) -> Iterator[Any]:
        """Pass the chunks on, and keep the IDs of their rows."""
        for chunk in chunks:
            if self._columns:
                ids = pa.table({name: self._cells(chunk, name) for name in self._columns})
                tables = [self._waiting, ids] if self._waiting else [ids]
                self._waiting = pa.concat_tables(tables, promote_options="permissive")
            yield chunk

    def prepend_to(self, predictions: pa.Table) -> pa.Table:
        if self._waiting is None:
            return predictions
        rows = predictions.num_rows
        ids = self._waiting.slice(0, rows)
        self._waiting = self._waiting.slice(rows)
        return with_key_columns(ids, predictions)

    def _cells(self, chunk: Any, name: str) -> Any:
        column = chunk.table[name]
        if self._keep_types:
            return column
        if column.type.num_fields or pa.types.is_binary(column.type):
            cells = [None if cell is None else str(cell) for cell in column.to_pylist()]
            return pa.array(cells, pa.string())
        return as_text(chunk, name)


def with_key_columns(keys: pa.Table, predictions: pa.Table) -> pa.Table:
    """Put the keys before the predictions. A column that is in both is taken from the keys."""
    for name in predictions.column_names:
        if name not in keys.column_names:
            keys = keys.append_column(name, predictions[name])
    return keys


def _descriptions(preprocessor: Preprocessor) -> list[tuple[str, str]]:
    columns = getattr(preprocessor.encoder, "columns", None)
    return columns.descriptions if columns else []
