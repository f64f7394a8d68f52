"""A file of predictions, which is written whole or not at all."""

import contextlib
import itertools
import json
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
from pyarrow import fs

from orchestrator.data.io import arrays
from orchestrator.data.io.files import File, find_files
from orchestrator.errors import InputError, RunError
from orchestrator.inference.earlier_output import require_predictions
from orchestrator.overwriting import making_parents
from orchestrator.storage import Folder, drafting

_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_SUFFIXES = (*_SEPARATORS, ".parquet", ".pq")
_ROW_GROUP_BYTES = 16 * 2**20
_FORMULA = r"^\s*[-+=@]"
_HARMLESS = r"^[-+]((\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?%?)?$"
"""A number, or a sign alone."""


def check_output(output: Folder, data: Any) -> None:
    shown = File(output.location)
    if _suffix(output) not in _SUFFIXES or output.is_folder():
        raise InputError(f"The output {shown} should be a file that ends in .csv or .parquet.")
    inputs: list[File] = []
    if isinstance(data, str | os.PathLike) and output.exists():
        with contextlib.suppress(InputError):  # It need not be a table.
            inputs = find_files(data)
    for file in inputs:
        path = Folder(file.location).local
        if path.samefile(output.local) if path and output.local else str(file) == str(shown):
            raise InputError(f"The output {shown} is also the input. Name another file.")


def check_replaceable(
    output: Folder, raw: bool, inputs: Sequence[str], first: Sequence[pa.Table]
) -> None:
    """As `write_tables` will, given only the first predictions."""
    separator = _SEPARATORS.get(_suffix(output))
    for table in first:
        named = _as_text(_flat(table)) if separator and not raw else table
        require_predictions(output, separator, named, inputs)


def write_tables(
    tables: Iterator[pa.Table], output: Folder, raw: bool = False, inputs: Sequence[str] = ()
) -> None:
    """Only earlier predictions are replaced. `inputs` are the columns that the model reads."""
    first = next(tables)
    check_replaceable(output, raw, inputs, [first])
    tables = itertools.chain([first], tables)
    if separator := _SEPARATORS.get(_suffix(output)):
        tables = map(_flat, tables) if raw else map(_as_text, map(_flat, tables))
    with _draft_of(output) as draft:
        first = next(tables)
        tables = itertools.chain([first], tables)
        if separator:
            options = pyarrow.csv.WriteOptions(delimiter=separator)
            writer = pyarrow.csv.CSVWriter(str(draft), first.schema, write_options=options)
        else:
            writer = pyarrow.parquet.ParquetWriter(draft, first.schema)
            tables = _row_groups(tables)
        with writer:
            for table in tables:
                writer.write_table(table)


def _suffix(output: Folder) -> str:
    return Path(output.name).suffix.lower()


@contextlib.contextmanager
def _draft_of(output: Folder) -> Iterator[Path]:
    shown, begun = File(output.location), False
    try:
        with tempfile.TemporaryDirectory() as scratch:
            target = output.local or Path(scratch, "rows")
            with making_parents(target), drafting(target) as draft:
                draft.touch()
                begun = True
                yield draft
            if not output.local:
                filesystem, path = output.arrow()
                fs.copy_files(f"{scratch}/rows", path, destination_filesystem=filesystem)
    except OSError as error:
        raise (RunError if begun else InputError)(f"Cannot write {shown}: {error}") from None


def _flat(table: pa.Table) -> pa.Table:
    return pa.table(list(map(_flat_column, table.columns)), names=table.column_names)


def _flat_column(column: pa.ChunkedArray) -> pa.Array:
    """CSV has no lists, so they are written as JSON, and bytes in hexadecimal."""
    if column.type.num_fields:
        return pa.array([json.dumps(cell, ensure_ascii=False) for cell in column.to_pylist()])
    if pa.types.is_binary(column.type) or pa.types.is_fixed_size_binary(column.type):
        return pa.array([cell.hex() if cell else None for cell in column.to_pylist()], pa.string())
    if pa.types.is_timestamp(column.type):
        return pc.replace_substring_regex(column.cast(pa.string()), r"\.0+($|[-+Z])", r"\1")
    return column


def _as_text(table: pa.Table) -> pa.Table:
    """A spreadsheet runs a cell that starts like a formula, even in quotes."""
    names = _escaped(pa.array(table.column_names)).to_pylist()
    return pa.table([_escaped(c) if arrays.is_text(c) else c for c in table.columns], names=names)


def _escaped(cells: pa.Array) -> pa.Array:
    escaped = pc.replace_substring_regex(cells, _FORMULA, r"'\0", max_replacements=1)
    return pc.if_else(pc.match_substring_regex(cells, _HARMLESS), cells, escaped)


def _row_groups(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    held, size = [], 0
    for table in tables:
        held.append(table)
        size += table.nbytes
        if size >= _ROW_GROUP_BYTES:
            yield pa.concat_tables(held)
            held, size = [], 0
    if held:
        yield pa.concat_tables(held)
