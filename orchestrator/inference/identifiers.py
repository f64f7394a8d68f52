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
_IDS = "left out: IDs"
"""How training describes a column of IDs, and begins to describe one that may be free text."""


class IdColumns(NamedTuple):
    names: Sequence[str] = ()
    keep_types: bool = False


def id_columns(preprocessor: Preprocessor, columns: Sequence[str]) -> list[str]:
    """Those of a table's columns that identify its rows, or the entities that they belong to."""
    if preprocessor.info.kind == "series":
        return []
    config = preprocessor.kind.config
    inputs = pair_up(preprocessor.input_columns, columns).values()
    targets = pair_up(config.targets, columns).values()
    known = [name for name, how in _descriptions(preprocessor) if _held_ids(name, how)]
    if config.group:
        known.append(config.group)
    named = pair_up(known, columns).values()

    def identifies(name: str) -> bool:
        if name == _UNNAMED:
            return False
        if name in named or loose(name) == "id":
            return True
        return has_id_name(name) and name not in inputs

    found = [name for name in columns if name not in targets and identifies(name)]
    if found or not columns or columns[0] in (*inputs, *targets, _UNNAMED):
        return found
    return [columns[0]] if _may_identify(preprocessor, columns[0]) else []


def _may_identify(preprocessor: Preprocessor, name: str) -> bool:
    """In a table's first column, less than a name such as `id` is needed."""
    distinct = [column for column, how in _descriptions(preprocessor) if how.startswith(_IDS)]
    return rank_of_name(name) is not None or bool(pair_up(distinct, [name]))


def key_columns(preprocessor: Preprocessor) -> list[str]:
    """The IDs and times that lead the predictions for rows like those of the training data."""
    config, encoder = preprocessor.kind.config, preprocessor.encoder
    if isinstance(encoder, SeriesEncoder):
        return [*(config.series_id or ()), *(encoder.spacing.columns if encoder.spacing else ())]
    names = [name for name, _ in _descriptions(preprocessor)] + list(config.ignore)
    if config.group:
        names.append(config.group)
    return id_columns(preprocessor, list(dict.fromkeys(names)))


def keeps_types(data: Any) -> bool:
    """Whether a column is sure to have one type throughout. Other IDs are written as text."""
    if (location := location_of(data)) is None:
        return True
    files = find_files(location)
    return len(files) == 1 and format_of(files[0].location) in ("parquet", "arrow")


class CarriedIds:
    """Holds the IDs of the rows that were read until their predictions come."""

    def __init__(self, columns: IdColumns) -> None:
        self._columns, self._keep_types = columns
        self._waiting: pa.Table | None = None

    def taken_from(self, chunks: Iterable[Any]) -> Iterator[Any]:
        for chunk in chunks:
            if self._columns:
                ids = pa.table({name: self._cells(chunk, name) for name in self._columns})
                waiting = [self._waiting, ids] if self._waiting else [ids]
                self._waiting = pa.concat_tables(waiting, promote_options="permissive")
            yield chunk

    def added_to(self, predictions: pa.Table) -> pa.Table:
        if self._waiting is None:
            return predictions
        rows = predictions.num_rows
        ids, self._waiting = self._waiting.slice(0, rows), self._waiting.slice(rows)
        return with_leading(ids, predictions)

    def _cells(self, chunk: Any, name: str) -> Any:
        column = chunk.table[name]
        if self._keep_types:
            return column
        if column.type.num_fields or pa.types.is_binary(column.type):
            cells = [None if cell is None else str(cell) for cell in column.to_pylist()]
            return pa.array(cells, pa.string())
        return as_text(chunk, name)


def with_leading(keys: pa.Table, predictions: pa.Table) -> pa.Table:
    """A column that is both, such as a series' time that is also a channel, is taken as a key."""
    for name in predictions.column_names:
        if name not in keys.column_names:
            keys = keys.append_column(name, predictions[name])
    return keys


def _descriptions(preprocessor: Preprocessor) -> list[tuple[str, str]]:
    columns = getattr(preprocessor.encoder, "columns", None)
    return columns.descriptions if columns else []


def _held_ids(name: str, description: str) -> bool:
    if description == _IDS:
        return True
    return description.startswith(_IDS) and names_an_entity(name)
