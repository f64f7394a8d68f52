"""Rows that people put among the data of a CSV file or a sheet: empty ones, headers, totals."""

import bisect
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from orchestrator.data.io import arrays
from orchestrator.data.io.cells import trim
from orchestrator.data.io.chunk import Chunk
from orchestrator.data.io.samples import is_numeric
from orchestrator.data.io.spills import count_filled

_MOST_FOOTNOTES = 20
_TOTAL = re.compile(
    r"((grand |sub)?totals?|sum|summe|gesamt(summe)?|totale|totaal|итого|合计|合計):?",
    re.IGNORECASE,
)


def data_rows(chunks: Iterable[Chunk]) -> Iterator[Chunk]:
    held = None
    for raw in chunks:
        chunk = _without_headers(_without_empty_rows(raw))
        if held is not None and len(chunk) == 0:
            held = replace(held, skipped=held.skipped + chunk.skipped).noting(*chunk.notes)
            continue
        if held is not None:
            yield held
        held = chunk
    if held is not None:
        yield _without_total(_without_footnotes(held))


def data_and_empty_rows(chunks: Iterable[Chunk], keep_last: bool = True) -> Iterator[Chunk]:
    """With each empty row as a row of missing values. `keep_last` is for those at the end."""
    # They are set aside at first, as they are what marks the remarks below a table.
    empty: list[int] = []
    last_filled = 0

    def filled() -> Iterator[Chunk]:
        nonlocal last_filled
        for chunk in chunks:
            keep = has_values(chunk.table)
            empty.extend(chunk.rows[~keep].tolist())
            last_filled = chunk.rows[keep].max(initial=last_filled)
            yield chunk.filter(keep)

    held = None
    for chunk in filter(len, data_rows(filled())):
        if held is not None:
            yield held
        above = bisect.bisect(empty, chunk.rows[-1])
        held = _with_empty_rows(chunk, empty[:above])
        del empty[:above]
    if held is not None:
        has_remarks = last_filled > held.rows[-1]
        yield _with_empty_rows(held, empty) if keep_last and not has_remarks else held


def _with_empty_rows(chunk: Chunk, rows: list[int]) -> Chunk:
    return chunk.with_rows(rows, [pa.nulls(len(rows), kind) for kind in chunk.table.schema.types])


def noting_empty_rows(chunk: Chunk, rows: Sequence[int]) -> Chunk:
    if not rows:
        return chunk
    return replace(chunk, skipped=chunk.skipped + len(rows)).noting(
        f"{chunk.file}: {len(rows):,} empty row(s) were skipped, from row {rows[0]} on. For a row "
        "of missing values, write NA in it."
    )


def noting_remarks(chunk: Chunk, rows: Sequence[int]) -> Chunk:
    note = f"{chunk.file}, row {min(rows, default=0)} was taken for a remark and skipped."
    return chunk.skipping(len(rows), note)


def has_values(table: pa.Table) -> arrays.Mask:
    keep = np.zeros(len(table), bool)
    for column in table.columns:
        keep |= arrays.present(trim(arrays.whole(column)))
        if keep.all():
            break
    return keep


def _without_empty_rows(chunk: Chunk) -> Chunk:
    keep = has_values(chunk.table)
    inner = np.flatnonzero(~keep[: len(np.trim_zeros(keep, "b"))])
    return noting_empty_rows(chunk, chunk.rows[inner].tolist()).filter(keep)


def _without_headers(chunk: Chunk) -> Chunk:
    """Files that were joined end to end have a header each."""
    repeats = np.full(len(chunk), chunk.table.num_columns > 1)
    for name, column in zip(chunk.table.column_names, chunk.table.columns, strict=True):
        if not repeats.any() or not arrays.is_text(column) or is_numeric(name):
            return chunk
        repeats &= arrays.among(trim(arrays.whole(column)), [name])
    if not repeats.any():
        return chunk
    note = f"{chunk.where(int(repeats.argmax()))} repeats the header and was skipped."
    return chunk.filter(~repeats).skipping(int(repeats.sum()), note)


def _without_footnotes(chunk: Chunk) -> Chunk:
    """Last rows, below an empty one, that have only some words in their first cell."""
    gaps = np.flatnonzero(np.diff(chunk.rows) > 1)
    if chunk.table.num_columns < 2 or len(gaps) == 0 or len(chunk) - gaps[-1] > _MOST_FOOTNOTES:
        return chunk
    start = int(gaps[-1]) + 1
    for first, *others in arrays.rows(chunk.table.slice(start)):
        if count_filled(others) or not re.search(r"[^\W\d][:.,]? ", str(first)):
            return chunk
    note = f"{chunk.where(start)} and any rows below were taken for remarks and skipped."
    return chunk.filter(np.arange(len(chunk)) < start).skipping(len(chunk) - start, note)


def _without_total(chunk: Chunk) -> Chunk:
    """A last row of numbers and gaps, under a word such as Total that no other row has."""
    if len(chunk) < 2:
        return chunk
    [values] = arrays.rows(chunk.table.slice(len(chunk) - 1))
    last = ["" if value is None else str(value).strip() for value in values]
    words = [(i, cell) for i, cell in enumerate(last) if cell and not is_numeric(cell)]
    if not words or any(last[: words[0][0]]) or not _TOTAL.fullmatch(words[0][1]):
        return chunk
    place, word = words[0]
    if any(not re.search(r"\d", cell) for _, cell in words[1:]):
        return chunk
    if arrays.among(trim(arrays.whole(chunk.table.column(place))), [word]).sum() > 1:
        return chunk
    note = f"{chunk.where(len(chunk) - 1)} was taken for a row of totals and skipped."
    return chunk.filter(np.arange(len(chunk)) < len(chunk) - 1).skipping(1, note)
