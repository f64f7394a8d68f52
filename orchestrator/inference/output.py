"""Writing predictions to a CSV or Parquet file, whole or not at all, and never over user data."""

import contextlib
import csv
import io
import itertools
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
from pyarrow import fs

from orchestrator.data.io import arrays
from orchestrator.data.io.files import File, find_files
from orchestrator.data.io.names import pair_up
from orchestrator.data.timeline.clock import has_time_name
from orchestrator.data.timeline.identifiers import names_an_entity
from orchestrator.durable import drafting
from orchestrator.errors import InputError, RunError
from orchestrator.overwriting import making_parents, not_ours
from orchestrator.storage import Folder
from orchestrator.training.evaluation import BATCHES_KEPT_APART

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_SUFFIXES = (*_SEPARATORS, ".parquet", ".pq")
_ROW_GROUP_BYTES = 16 * 2**20
_CSV_BLOCK_BYTES = 2**20
_INSPECTED_BYTES = 16 * 2**20
_EXTRA_COLUMNS = ("probability", "embedding", "file")
_FORMULA = r"^\s*[-+=@]"
_NUMBER_OR_SIGN = r"^[-+]((\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?%?)?$"


def check_output(output: Folder, data: Any) -> None:
    """Refuse an output that is neither CSV nor Parquet, or that is one of the input's files."""
    shown = File(output.location)
    if _suffix(output) not in _SUFFIXES or output.is_folder():
        raise InputError(f"The output {shown} should be a file that ends in .csv or .parquet.")
    inputs: list[File] = []
    if isinstance(data, str | os.PathLike) and output.exists():
        with contextlib.suppress(InputError):  # The data need not be a table.
            inputs = find_files(data)
    if any(_is_same_file(file, output) for file in inputs):
        raise InputError(f"The output {shown} is also the input. Name another file.")


def check_replaceable(
    output: Folder, raw: bool, inputs: Sequence[str], first_tables: Sequence[pa.Table]
) -> None:
    """Refuse to replace a file unless its header is that of earlier predictions.

    `inputs` are the columns that the model reads. `first_tables` holds the first predictions to
    be written, or the whole of a forecast.
    """
    if not first_tables or not output.exists() or output.info().size == 0:
        return
    existing = _inspect(output)
    for table in first_tables:
        written = _for_csv(table, raw) if _separator(output) else table
        if existing is None or not _holds_predictions(existing, written, inputs):
            raise not_ours(File(output.location), "a file of predictions")


def write_tables(
    tables: Iterator[pa.Table], output: Folder, raw: bool = False, inputs: Sequence[str] = ()
) -> None:
    """Write the tables to one file, which may replace only earlier predictions."""
    first = next(tables)
    check_replaceable(output, raw, inputs, [first])
    tables = compacted(itertools.chain([first], tables))
    with _draft_of(output) as draft:
        if separator := _separator(output):
            options = pyarrow.csv.WriteOptions(delimiter=separator)
            schema = _for_csv(first, raw).schema
            with pyarrow.csv.CSVWriter(str(draft), schema, write_options=options) as writer:
                for block in _concatenated(tables, _CSV_BLOCK_BYTES):
                    writer.write_table(_for_csv(block.combine_chunks(), raw))
        else:
            with pyarrow.parquet.ParquetWriter(draft, first.schema) as writer:
                for row_group in _concatenated(tables, _ROW_GROUP_BYTES):
                    writer.write_table(row_group)


def compacted(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """Copy every few batches' tables into one, so that their own small buffers are freed."""
    tables = iter(tables)
    while few := list(itertools.islice(tables, BATCHES_KEPT_APART)):
        yield pa.concat_tables(few).combine_chunks()


def _suffix(output: Folder) -> str:
    return Path(output.name).suffix.lower()


def _separator(output: Folder) -> str | None:
    return _SEPARATORS.get(_suffix(output))


def _is_same_file(file: File, output: Folder) -> bool:
    path = Folder(file.location).local
    if path and output.local:
        return path.samefile(output.local)
    return str(file) == str(File(output.location))


@contextlib.contextmanager
def _draft_of(output: Folder) -> Iterator[Path]:
    """Yield a local file that becomes the output if the block ends without an error."""
    writing_began = False
    try:
        with tempfile.TemporaryDirectory() as scratch:
            target = output.local or Path(scratch, "rows")
            with making_parents(target), drafting(target) as draft:
                draft.touch()
                writing_began = True
                yield draft
            if not output.local:
                filesystem, path = output.arrow()
                fs.copy_files(str(target), path, destination_filesystem=filesystem)
    except OSError as error:
        error_type = RunError if writing_began else InputError
        raise error_type(f"Cannot write {File(output.location)}: {error}") from None


def _concatenated(tables: Iterable[pa.Table], min_bytes: int) -> Iterator[pa.Table]:
    """Join small tables, so that each but the last has at least `min_bytes`."""
    pending, size = [], 0
    for table in tables:
        pending.append(table)
        size += table.nbytes
        if size >= min_bytes:
            yield pa.concat_tables(pending)
            pending, size = [], 0
    if pending:
        yield pa.concat_tables(pending)


def _for_csv(table: pa.Table, raw: bool) -> pa.Table:
    """Flatten the columns, and unless `raw`, escape what a spreadsheet would run as a formula."""
    names = table.column_names
    columns = [_flattened(column) for column in table.columns]
    if not raw:
        names = _escaped(pa.array(names)).to_pylist()
        columns = [_escaped(column) if arrays.is_text(column) else column for column in columns]
    return pa.table(columns, names=names)


def _flattened(column: pa.ChunkedArray) -> pa.Array:
    """Convert lists to JSON, bytes to hexadecimal, and times to text without a zero fraction."""
    if column.type.num_fields:
        return pa.array([json.dumps(cell, ensure_ascii=False) for cell in column.to_pylist()])
    if pa.types.is_binary(column.type) or pa.types.is_fixed_size_binary(column.type):
        return pa.array([cell.hex() if cell else None for cell in column.to_pylist()], pa.string())
    if pa.types.is_timestamp(column.type):
        return pc.replace_substring_regex(column.cast(pa.string()), r"\.0+($|[-+Z])", r"\1")
    return column


def _escaped(cells: pa.Array) -> pa.Array:
    escaped = pc.replace_substring_regex(cells, _FORMULA, r"'\0", max_replacements=1)
    return pc.if_else(pc.match_substring_regex(cells, _NUMBER_OR_SIGN), cells, escaped)


class _ExistingFile(NamedTuple):
    columns: list[str]
    rows: int
    """A text file's rows are counted in its first `_INSPECTED_BYTES` only."""
    in_our_style: bool
    """Every name is in quotes, or the Parquet file has no other program's metadata."""


def _inspect(file: Folder) -> _ExistingFile | None:
    """Read the header of the file at the output's place. Return None if it has none."""
    try:
        separator = _separator(file)
        return _inspect_csv(file, separator) if separator else _inspect_parquet(file)
    except (ValueError, OSError, csv.Error, pa.ArrowException):
        return None


def _inspect_csv(file: Folder, separator: str) -> _ExistingFile:
    filesystem, path = file.arrow()
    with filesystem.open_input_stream(path, compression=None) as stream:
        text = stream.read(_INSPECTED_BYTES).decode("utf-8-sig", errors="replace")
    columns = next(csv.reader(io.StringIO(text, newline=""), delimiter=separator), [])
    quoted_header = separator.join('"' + name.replace('"', '""') + '"' for name in columns)
    return _ExistingFile(columns, text.count("\n") - 1, text.startswith(f"{quoted_header}\n"))


def _inspect_parquet(file: Folder) -> _ExistingFile:
    filesystem, path = file.arrow()
    with filesystem.open_input_file(path) as stream:
        stored = pyarrow.parquet.ParquetFile(stream)
        schema = stored.schema_arrow
        return _ExistingFile(schema.names, stored.metadata.num_rows, not schema.metadata)


def _holds_predictions(existing: _ExistingFile, new: pa.Table, inputs: Sequence[str]) -> bool:
    # Several targets keep their names, as they do in a file of their true values.
    same_targets = existing.in_our_style and (
        _target_columns(existing.columns) == _target_columns(new.column_names)
    )
    has_all_inputs = len(pair_up(inputs, existing.columns)) == len(inputs)
    if inputs and has_all_inputs:
        # A forecast of every column has the header of the data itself.
        return same_targets and existing.rows == new.num_rows
    if "prediction" not in existing.columns:
        return same_targets
    position = existing.columns.index("prediction")
    before, after = existing.columns[:position], existing.columns[position + 1 :]
    keys_before = all(name in new.column_names or _is_key(name) for name in before)
    extras_after = all(name in _EXTRA_COLUMNS or name.startswith("probability_") for name in after)
    return keys_before and extras_after


def _target_columns(columns: Sequence[str]) -> list[str]:
    after_keys = itertools.dropwhile(_is_key, columns)
    return [name for name in after_keys if name not in _EXTRA_COLUMNS]


def _is_key(name: str) -> bool:
    return names_an_entity(name) or has_time_name(name)
