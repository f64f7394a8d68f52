"""Telling from a file's first rows how it writes numbers and dates."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.readers import arrays
from orchestrator.data.readers.chunk import Style
from orchestrator.data.readers.options import ReadOptions

_BEFORE, _AFTER = r"^[-+−(]?\p{Sc}?[ \x{a0}]?-?", r"([eE][-+]?\d+)?[^\d.,]{0,8}$"


def _only_with(point: str, other: str) -> str:
    """Numbers that make sense with one decimal mark only: not 1.234."""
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


def detect_style(table: pa.Table, separator: str | None, options: ReadOptions) -> Style:
    names = [name for name in table.column_names if arrays.is_text(table[name])]
    shares = _shares([table[name] for name in names])
    signs = {name: {s for s in _SIGNS if shares[s][i] > 0} for i, name in enumerate(names)}
    orders = _date_orders(signs, options)
    if options.decimal and not options.hints:
        return Style(options.decimal, {}, orders)
    numeric = [name for i, name in enumerate(names) if shares["number"][i] >= 0.5]
    marks = {name: found for name in numeric if (found := signs[name] & {".", ","})}
    decimals = {name: _only(found) for name, found in marks.items()}
    if marks:
        return Style(_only(set().union(*marks.values())), decimals, orders)
    if options.decimal and options.separator == separator:
        return Style(options.decimal, {}, orders)
    if separator == ",":
        return Style(".", {}, orders)
    # Semicolons are what spreadsheets use where the comma is the decimal mark.
    doubtful = dict.fromkeys(name for name in numeric if "grouped" in signs[name])
    return Style(None if separator == ";" else ".", doubtful, orders)


def _shares(columns: list[pa.ChunkedArray]) -> dict[str, arrays.Floats]:
    """For each sign, the share of each column's distinct values that show it."""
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
    own = {name: found & {"dmy", "mdy"} for name, found in signs.items()}
    shared = _only(set().union(*own.values())) or given
    return {name: order for name in signs if (order := _only(own[name]) or shared)}


def _only(found: set[str]) -> str | None:
    return next(iter(found)) if len(found) == 1 else None
