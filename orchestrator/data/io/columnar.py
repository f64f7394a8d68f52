"""Data that has types of its own: Parquet and Arrow files, Arrow tables and pandas frames."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.parquet

from orchestrator.data.io.cells import from_values
from orchestrator.data.io.chunk import Chunk, OpenedFile, Piece
from orchestrator.data.io.files import File
from orchestrator.data.io.names import distinct_names
from orchestrator.data.io.options import PART_BYTES, chunk_rows

_TYPED_CHUNK_BYTES = PART_BYTES // 4
_UNNAMED_INDEX = re.compile(r"__index_level_\d+__")
"""The name under which pandas stores an index that has none."""
_INDEXES_OF_DATES = ("datetime64", "datetime", "date")


@dataclass(frozen=True)
class _Selection:
    """The stored columns that are data, and their tidied names."""

    name: str
    places: list[int]
    names: list[str]

    @classmethod
    def of(cls, schema: pa.Schema, name: str, notes: list[str], format: int) -> "_Selection":
        """An unnamed index is data only if it holds dates. It then comes first, as in a CSV."""
        dates, columns = [], []
        for place, field in enumerate(schema):
            if not _UNNAMED_INDEX.match(field.name):
                columns.append(place)
            elif format > 2 and _holds_dates(field.type):
                dates.append(place)
        names = [""] * len(dates) + [schema.names[place] for place in columns]
        return cls(name, dates + columns, distinct_names(names, name, notes))

    def chunks(self, batches: Iterable[Any], first: int = 1) -> Iterator[Chunk]:
        for batch in batches:
            table = pa.Table.from_arrays([batch.column(i) for i in self.places], self.names)
            step = _rows_per_chunk(table.num_rows, table.nbytes, len(self.names))
            for start in range(0, table.num_rows, step):
                yield Chunk.of(table.slice(start, step), self.name, first + start)
            first += table.num_rows


def _holds_dates(kind: pa.DataType) -> bool:
    return bool(pa.types.is_timestamp(kind) or pa.types.is_date(kind))


def _rows_per_chunk(rows: int, size: int, columns: int) -> int:
    return max(1, min(chunk_rows(columns), _TYPED_CHUNK_BYTES * rows // max(size, 1)))


def open_parquet(file: File, format: int) -> OpenedFile:
    notes: list[str] = []
    with file.open() as handle:
        stored = pyarrow.parquet.ParquetFile(handle)
        selection = _Selection.of(stored.schema_arrow, str(file), notes, format)
        groups = [stored.metadata.row_group(i) for i in range(stored.num_row_groups)]
    pieces: list[Piece] = []
    start, first, rows, size = 0, 1, 0, 0
    for end, group in enumerate(groups, 1):
        # Encoded columns can be far smaller than they are once read.
        size += max(group.total_byte_size, 4 * group.num_rows * group.num_columns)
        rows += group.num_rows
        if size >= PART_BYTES or end == len(groups):
            step = _rows_per_chunk(rows, size, group.num_columns)
            pieces.append(partial(_read_groups, file, selection, range(start, end), first, step))
            start = end
            first += rows
            rows = size = 0
    return OpenedFile(str(file), selection.names, pieces, notes)


def _read_groups(
    file: File, selection: _Selection, groups: range, first: int, step: int
) -> Iterator[Chunk]:
    with file.open() as handle:
        # Buffered, so that a huge row group is not held whole.
        stored = pyarrow.parquet.ParquetFile(handle, buffer_size=2**16, pre_buffer=False)
        yield from selection.chunks(stored.iter_batches(step, groups, use_threads=False), first)


def open_arrow(file: File, format: int) -> OpenedFile:
    notes: list[str] = []
    with file.open() as handle:
        selection = _Selection.of(_ipc_reader(handle).schema, str(file), notes, format)
    return OpenedFile(str(file), selection.names, [partial(_read_arrow, file, selection)], notes)


def _ipc_reader(handle: Any) -> Any:
    """Open Arrow's file format or its stream format, which the suffix does not tell apart."""
    try:
        return pa.ipc.open_file(handle)
    except pa.ArrowInvalid:
        handle.seek(0)
        return pa.ipc.open_stream(handle)


def _read_arrow(file: File, selection: _Selection) -> Iterator[Chunk]:
    with file.open() as handle:
        batches = reader = _ipc_reader(handle)
        if isinstance(reader, pa.ipc.RecordBatchFileReader):
            batches = map(reader.get_batch, range(reader.num_record_batches))
        yield from selection.chunks(batches)


def open_in_memory(data: Any, format: int) -> OpenedFile:
    """Open an Arrow table or batch, or a pandas frame."""
    notes: list[str] = []
    table = pa.table(data) if isinstance(data, pa.Table | pa.RecordBatch) else _from_frame(data)
    selection = _Selection.of(table.schema, "the data", notes, format)
    step = max(1, PART_BYTES * table.num_rows // max(table.nbytes, 1))
    pieces: list[Piece] = [
        InMemory(table.slice(start, step), selection, start + 1)
        for start in range(0, table.num_rows, step)
    ]
    return OpenedFile(selection.name, selection.names, pieces, notes)


def _from_frame(frame: Any) -> pa.Table:
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index(allow_duplicates=True)
    elif frame.index.name is None and frame.index.inferred_type in _INDEXES_OF_DATES:
        frame = frame.reset_index(names="__index_level_0__")
    columns = []
    for _, series in frame.items():
        try:
            columns.append(pa.array(series, from_pandas=True))
        except (pa.ArrowException, OverflowError, TypeError, ValueError):
            values = series.astype(object).where(series.notna(), None)
            columns.append(from_values([v.tolist() if hasattr(v, "tolist") else v for v in values]))
    return pa.Table.from_arrays(columns, [str(name) for name in frame.columns])


@dataclass(frozen=True)
class InMemory:
    table: pa.Table
    selection: _Selection
    first: int

    def __call__(self) -> Iterator[Chunk]:
        return self.selection.chunks([self.table], self.first)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy the rows first, since a slice is pickled with the table that it is cut from."""
        columns = [pa.concat_arrays(column.chunks) for column in self.table.columns]
        table = pa.Table.from_arrays(columns, self.table.column_names)
        return InMemory, (table, self.selection, self.first)
