"""Telling an earlier file of predictions, by its header, from a file of the user's."""

import csv
import io
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet

from orchestrator.data.io.files import File
from orchestrator.data.io.names import pair_up
from orchestrator.data.timeline.clock import has_time_name
from orchestrator.data.timeline.identifiers import names_an_entity
from orchestrator.overwriting import not_ours
from orchestrator.storage import Folder

_EXTRAS = ("probability", "embedding", "file")
_TEXT_BYTES = 16 * 2**20


class _Found(NamedTuple):
    columns: list[str]
    rows: int
    """Of a text file, those in its first `_TEXT_BYTES`."""
    in_our_style: bool
    """Every name is in quotes, or the Parquet file has no other program's metadata."""


def require_predictions(
    output: Folder, separator: str | None, new: pa.Table, inputs: Sequence[str]
) -> None:
    """`new` is the first table to be written there, or the whole of a forecast."""
    if not output.exists() or output.info().size == 0:
        return
    try:
        found = _read_text(output, separator) if separator else _read_parquet(output)
    except (ValueError, OSError, csv.Error, pa.ArrowException):
        found = None
    if found is None or not _holds_predictions(found, new, inputs):
        raise not_ours(File(output.location), "a file of predictions")


def _holds_predictions(found: _Found, new: pa.Table, inputs: Sequence[str]) -> bool:
    # Several targets keep their names, as they do in a file of their true values.
    same_targets = found.in_our_style and _values(found.columns) == _values(new.column_names)
    if inputs and len(pair_up(inputs, found.columns)) == len(inputs):
        # A forecast of every column has the header of the data itself.
        return same_targets and found.rows == new.num_rows
    if "prediction" not in found.columns:
        return same_targets
    place = found.columns.index("prediction")
    before, after = found.columns[:place], found.columns[place + 1 :]
    has_keys = all(name in new.column_names or _is_key(name) for name in before)
    return has_keys and all(name in _EXTRAS or name.startswith("probability_") for name in after)


def _values(columns: Sequence[str]) -> list[str]:
    return [name for name in itertools.dropwhile(_is_key, columns) if name not in _EXTRAS]


def _is_key(name: str) -> bool:
    return names_an_entity(name) or has_time_name(name)


def _read_text(file: Folder, separator: str) -> _Found:
    filesystem, path = file.arrow()
    with filesystem.open_input_stream(path, compression=None) as stream:
        text = stream.read(_TEXT_BYTES).decode("utf-8-sig", errors="replace")
    columns = next(csv.reader(io.StringIO(text, newline=""), delimiter=separator), [])
    quoted = separator.join('"' + name.replace('"', '""') + '"' for name in columns)
    return _Found(columns, text.count("\n") - 1, text.startswith(f"{quoted}\n"))


def _read_parquet(file: Folder) -> _Found:
    filesystem, path = file.arrow()
    with filesystem.open_input_file(path) as stream:
        stored = pyarrow.parquet.ParquetFile(stream)
        schema = stored.schema_arrow
        return _Found(schema.names, stored.metadata.num_rows, not schema.metadata)
