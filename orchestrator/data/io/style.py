"""Telling from a file's first rows how it writes numbers and dates."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.io import arrays
from orchestrator.data.io.cells import listed_numbers
from orchestrator.data.io.chunk import Chunk, Style
from orchestrator.data.io.options import ReadOptions

_BEFORE, _AFTER = r"^[-+−(]?\p{Sc}?[ \x{a0}]?-?", r"([eE][-+]?\d+)?[^\d.,]{0,8}$"


def _only_with(point: str, other: str) -> str:
    """Make a pattern of the numbers that have `point` as their decimal mark, unlike 1.234."""
    forms = [
        rf"\d*{point}(\d{{1,2}}|\d{{4,}})",
        rf"(0?|\d{{4,}}){point}\d{{3}}",
        rf"\d{{1,3}}(({other}|[ '\x{{a0}}\x{{202f}}])\d{{3}})+{point}\d+",
        rf"[1-9]\d{{0,2}}({other}\d{{3}}){{2,}}",
    ]
    return f"{_BEFORE}({'|'.join(forms)}){_AFTER}"


_SIGNS = {
    ".": _only_with(r"\.", ","),
    ",": _only_with(",", r"\."),
    "number": rf"{_BEFORE}[\d.,][\d.,' \x{{a0}}\x{{202f}}]*{_AFTER}",
    "grouped": r"\d,\d{3}",
    "dmy": r"^(1[3-9]|2\d|3[01])[/-]\d\d?[/-]\d\d(\d\d)?\b",
    "mdy": r"^\d\d?[/-](1[3-9]|2\d|3[01])[/-]\d\d(\d\d)?\b",
}


_FIRST_CELLS = 64
_MANY_ROWS = 2000


def detect_style(chunk: Chunk, separator: str | None, options: ReadOptions) -> Chunk:
    """Return the chunk with its style, and with a note on what had to be assumed."""
    signs, number_columns = _find_signs(chunk.table)
    numeric = {name: signs[name] for name in signs if name in number_columns}
    style, doubt = _decimal_marks(numeric, separator, options)
    style = replace(
        style,
        date_orders=_date_orders(signs, options),
        format=options.format,
        missing_numbers=listed_numbers(options.missing),
        percentages=chunk.style.percentages,
    )
    chunk = replace(chunk, style=style)
    return chunk.noting(f"{chunk.file}: {doubt} If not, set data.decimal.") if doubt else chunk


def _find_signs(table: pa.Table) -> tuple[dict[str, set[str]], set[str]]:
    """Return the signs that each column of text shows, and the columns that are mostly numbers."""
    texts = {name: table[name] for name in table.column_names if arrays.is_text(table[name])}
    if len(table) >= _MANY_ROWS:
        texts = {name: _telling_cells(column) for name, column in texts.items()}
    shares = _shares(list(texts.values()))
    signs, number_columns = {}, set()
    for place, name in enumerate(texts):
        signs[name] = {sign for sign in _SIGNS if shares[sign][place] > 0}
        if shares["number"][place] >= 0.5:
            number_columns.add(name)
    return signs, number_columns


def _telling_cells(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return just the first cells of a column if the others can show no further sign.

    That is so where all cells are plain numbers and the first ones show a decimal point.
    """
    first = column.slice(0, _FIRST_CELLS)
    try:
        first.cast(pa.float64())  # Failing is slow, so fail early.
        values = column.cast(pa.float64())
    except pa.ArrowInvalid:
        return column
    if pc.all(pc.is_finite(values)).as_py() and arrays.matches(first, _SIGNS["."]).any():
        return first
    return column


def _decimal_marks(
    signs: dict[str, set[str]], separator: str | None, options: ReadOptions
) -> tuple[Style, str]:
    """Decide the decimal marks from the signs in columns of numbers, and state any doubt."""
    if options.decimal and not options.hints:
        return Style(options.decimal), ""
    marks = {name: found & {".", ","} for name, found in signs.items() if found & {".", ","}}
    if marks:
        shared = _only(set().union(*marks.values()))
        style = Style(shared, {name: _only(shown) for name, shown in marks.items()})
        if shared:
            return style, ""
        with_commas = next(name for name in marks if "," in marks[name])
        return style, f"commas in column {with_commas!r} seem to be decimal marks."
    if options.decimal and options.separator == separator:
        return Style(options.decimal), ""
    grouped = [name for name in signs if "grouped" in signs[name]]
    if grouped and separator == ",":
        return Style("."), f"commas in column {grouped[0]!r} seem to mark thousands."
    # Semicolons are what spreadsheets use where the comma is the decimal mark.
    return Style(None if separator == ";" else ".", dict.fromkeys(grouped)), ""


def _shares(columns: list[pa.ChunkedArray]) -> dict[str, arrays.Floats]:
    """Compute, for each sign, the share of each column's distinct values that show it."""
    values = [pc.unique(column).drop_null() for column in columns]
    sizes = np.array([len(distinct) for distinct in values], np.intp)
    joined = pa.concat_arrays(values) if values else arrays.texts([])
    owners = np.repeat(np.arange(len(values)), sizes)
    return {
        sign: np.bincount(owners, arrays.matches(joined, pattern), len(values)) / sizes.clip(1)
        for sign, pattern in _SIGNS.items()
    }


def _date_orders(signs: dict[str, set[str]], options: ReadOptions) -> dict[str, str]:
    given = options.date_order
    if given and not options.hints:
        return dict.fromkeys(signs, given)
    shown = {name: found & {"dmy", "mdy"} for name, found in signs.items()}
    shared = _only(set().union(*shown.values())) or given
    orders = {}
    for name in signs:
        order = _only(shown[name]) or shared
        if order:
            orders[name] = order
    return orders


def _only(found: set[str]) -> str | None:
    return next(iter(found)) if len(found) == 1 else None
