"""Numbers from cells, as people and spreadsheets write them."""

import unicodedata
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from orchestrator.data.io import Chunk, arrays
from orchestrator.data.io.arrays import Floats, Mask
from orchestrator.data.io.cells import NO_NUMBER
from orchestrator.errors import InputError

LARGEST = float(np.finfo(np.float32).max)
"""Anything larger counts as infinite."""
TRUTHS = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
TICKS_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}

_MOST_UNITS = 20

_EXPONENT = r"(?:[eE][-+]?\d+)?"
_PLAIN = rf"^[-+]?((\d+\.?\d*|\.\d+){_EXPONENT}|(?i:inf|infinity))$"
_EITHER_MARK = r"^[1-9]\d{0,2}[.,]\d{3}$"
_FORMATTED = (
    r"^(?P<open>\(?)(?P<sign>[-+]?)(?P<currency>(?:\p{Sc}|(?:R|US)\$)?) ?(?P<inner>-?)"
    rf"(?P<digits>[\d.,' ]*\d[.,]?|(?i:inf|infinity))(?P<exponent>{_EXPONENT}) ?"
    r"(?P<unit>(?:[\p{Sc}%]|[\p{L}°][\p{L}/]{0,6}[23]?)?)(?P<close>[)-]?)$"
)
_STARTS_LIKE_A_WORD = r"^([A-HJ-QSTV-Za-hj-z]|[Ii][A-MO-Za-mo-z0-9]|R\w|U[A-RT-Za-z0-9])"
"""Of the letters, only those of `inf`, `R$` and `US$` can begin a formatted number."""
_SYMBOLS = str.maketrans({"−": "-", "–": "-", "’": "'", "∞": "inf"})


@dataclass(frozen=True)
class Numerals:
    """The cells of a column, read as numbers."""

    values: Floats
    """NaN where a cell is missing or is no number."""
    other: Mask
    """The cells that hold something else than a number."""
    doubtful: Mask
    """The cells like 1,234, in a file that does not show its decimal mark."""
    units: dict[str, Mask] = field(default_factory=dict)
    """The cells that have each unit or currency sign. Percentages are fractions in `values`."""

    def take(self, places: np.ndarray) -> "Numerals":
        """Select cells by their indices. The index one past the end gives a missing cell."""
        return Numerals(
            np.append(self.values, np.nan)[places],
            np.append(self.other, False)[places],
            np.append(self.doubtful, False)[places],
            {unit: np.append(cells, False)[places] for unit, cells in self.units.items()},
        )


def is_number_type(kind: pa.DataType) -> bool:
    return bool(
        pa.types.is_integer(kind)
        or pa.types.is_floating(kind)
        or pa.types.is_decimal(kind)
        or pa.types.is_boolean(kind)
        or pa.types.is_null(kind)
        or pa.types.is_duration(kind)
    )


def read_numerals(chunk: Chunk, name: str) -> Numerals:
    numerals = _as_written(chunk, name)
    if chunk.style.format < 3:
        return numerals
    if "%" in numerals.units:  # 0 is 0%.
        numerals.units["%"] |= numerals.values == 0
    if chunk.style.missing_numbers:
        return _with_gaps(numerals, chunk.style.missing_numbers)
    return numerals


def _with_gaps(numerals: Numerals, missing: tuple[float, ...]) -> Numerals:
    """Make gaps of the `missing` numbers, however they are spelt: -9,999 or -9999 mm."""
    as_float32 = np.clip(missing, -LARGEST, LARGEST).astype(np.float32)
    gaps = np.isin(numerals.values, [*missing, *as_float32])
    units = {}
    for unit, cells in numerals.units.items():
        remaining = cells & ~gaps
        if remaining.any():
            units[unit] = remaining
    values = np.where(gaps, np.nan, numerals.values)
    return Numerals(values, numerals.other, numerals.doubtful & ~gaps, units)


def _as_written(chunk: Chunk, name: str) -> Numerals:
    column = arrays.whole(chunk.table[name])
    nowhere = np.zeros(len(column), bool)
    if pa.types.is_duration(column.type):
        per_second = TICKS_PER_SECOND[column.type.unit]
        return Numerals(arrays.floats(column.cast(pa.int64())) / per_second, nowhere, nowhere)
    if is_number_type(column.type):
        return Numerals(arrays.floats(column), nowhere, nowhere)
    if not arrays.is_text(column):
        return Numerals(np.full(len(column), np.nan), arrays.present(column), nowhere)
    if name in chunk.parsed_numbers:
        return Numerals(chunk.parsed_numbers[name], nowhere, nowhere)
    mark = chunk.style.decimals.get(name, chunk.style.decimal)
    values = _all_plain(column, mark) if mark else None
    if values is not None:
        chunk.parsed_numbers[name] = values
        return Numerals(values, nowhere, nowhere)
    spellings, places = arrays.distinct(column)
    return parse(spellings, mark).take(places)


def numbers(chunk: Chunk, column: str, unit: str | None = None) -> Floats:
    """Return a column's numbers, with NaN where one is missing. Any other cell is an error.

    True and yes are 1. With `unit`, a cell that has another unit is an error too, and so is
    a bare number among percentages.
    """
    numerals = read_numerals(chunk, column)
    values, wrong = numerals.values, numerals.other
    if wrong.any() and arrays.is_text(chunk.table[column]):
        values, lower = values.copy(), pc.utf8_lower(chunk.table[column])
        for word, value in TRUTHS.items():
            values[arrays.among(lower, [word])] = value
        wrong = wrong & np.isnan(values)
    if wrong.any():
        raise InputError(
            f"{cell(chunk, column, wrong)} is not a number. Correct it, or list it in data.missing."
        )
    if numerals.doubtful.any():
        raise doubtful_decimal(cell(chunk, column, numerals.doubtful))
    for found, cells in numerals.units.items():
        is_accepted = unit is None or found == unit or (unit == "" and is_currency(found))
        if not is_accepted:
            expected = f"numbers in {unit}" if unit else "plain numbers"
            raise InputError(
                f"{cell(chunk, column, cells)} has a unit, but the model was trained on {expected}."
            )
    if unit == "%" and column not in chunk.style.percentages:
        bare = np.isfinite(values) & (values != 0) & ~numerals.units.get("%", np.False_)
        if bare.any():
            raise InputError(
                f"{cell(chunk, column, bare)} has no % sign, but the model was trained on "
                "percentages, so it could be one or a fraction. Write it as in 5%."
            )
    return values


def cell(chunk: Chunk, column: str, cells: Mask) -> str:
    """Describe the first of some cells, for a message."""
    index = int(cells.argmax())
    value = str(chunk.table[column][index].as_py())
    return f"{chunk.where(index)}: {value[:60]!r} in column {column!r}"


def doubtful_decimal(where: str) -> InputError:
    return InputError(
        f"{where} has either a decimal mark or a thousands mark, and the file does not show "
        "which. Set data.decimal to '.' or ','."
    )


def is_currency(unit: str) -> bool:
    return unicodedata.category(unit[-1]) == "Sc"


def parse(spellings: pa.Array, mark: str | None) -> Numerals:
    """Read strings without nulls as numbers that have the decimal `mark`, if that is known."""
    values, doubtful = np.full(len(spellings), np.nan), np.zeros(len(spellings), bool)
    units: dict[str, Mask] = {}
    plain = arrays.matches(spellings, _PLAIN)
    if mark != ".":
        plain &= ~arrays.matches(spellings, r"\.")
    values[plain] = arrays.floats(spellings.filter(arrays.to_arrow(plain)))
    # Compiling the pattern of formatted numbers is slow, so words such as `cat12` are spared it.
    rest = ~plain & ~arrays.matches(spellings, _STARTS_LIKE_A_WORD)
    if rest.any():
        rest &= arrays.matches(spellings, r"\p{Nd}|∞|^−(?i:inf)")
    if rest.any():
        formatted = spellings.filter(arrays.to_arrow(rest))
        values[rest], doubtful[rest], cell_units = _formatted(formatted, mark)
        names, places = arrays.distinct(arrays.without(cell_units, np.isnan(values[rest])))
        if len(names) > _MOST_UNITS:  # These are codes such as 12AB, not measurements.
            has_unit = ~arrays.among(cell_units, [""])
            values[np.flatnonzero(rest)[has_unit]] = np.nan
        else:
            for place, unit in enumerate(names.to_pylist()):
                if unit:
                    units[unit] = np.zeros(len(spellings), bool)
                    units[unit][rest] = places == place
    gaps = arrays.among(pc.utf8_lower(spellings), sorted(NO_NUMBER))
    return Numerals(values, np.isnan(values) & ~gaps, doubtful, units)


def _all_plain(column: pa.Array, mark: str) -> Floats | None:
    """Parse a column quickly if it holds only numbers as programs write them, or return None."""
    if mark == ",":
        if arrays.mask(pc.match_substring(column, ".")).any():
            return None
        column = pc.replace_substring(column, ",", ".")
    try:
        column.slice(0, 16).cast(pa.float64())  # Failing is slow, so fail early.
        return arrays.floats(column)
    except pa.ArrowInvalid:
        return None


def _formatted(spellings: pa.Array, mark: str | None) -> tuple[Floats, Mask, pa.Array]:
    """Parse cells such as (1,234.50), 12 kg and 1.234,5 €.

    Return their values, a mask of those whose decimal mark is in doubt, and their units.
    """
    if not pc.all(pc.string_is_ascii(spellings)).as_py():
        plain = (unicodedata.normalize("NFKC", text) for text in spellings.to_pylist())
        spellings = arrays.texts([text.translate(_SYMBOLS) for text in plain])
    part = arrays.struct_fields(pc.extract_regex(spellings, _FORMATTED))
    nothing = arrays.texts([""])[0]
    values = np.full(len(spellings), np.nan)
    for point in mark or ",.":
        other = "," if point == "." else r"\."
        grouped = rf"[1-9]\d{{0,2}}(([{other}' ]\d{{3}})+|(,\d\d)+,\d{{3}})"
        fits = arrays.matches(part["digits"], rf"^((\d*|{grouped})([{point}]\d*)?|[a-zA-Z]+)$")
        bare = pc.replace_substring_regex(part["digits"], f"[{other}' ]", "")
        joined = pc.binary_join_element_wise(
            pc.replace_substring(bare, ",", "."), part["exponent"], nothing
        )
        fits &= arrays.matches(joined, _PLAIN)
        values[fits] = arrays.floats(joined.filter(arrays.to_arrow(fits)))
    # Accountants write a negative number in parentheses, or with the minus at its end.
    opened = arrays.among(part["open"], ["("])
    closed = arrays.among(part["close"], [")"])
    negations = opened.astype(int)
    for name in ("sign", "inner", "close"):
        negations += arrays.among(part[name], ["-"])
    values[(opened != closed) | (negations > 1)] = np.nan
    values[negations == 1] *= -1
    values[arrays.among(part["unit"], ["%"])] /= 100
    doubtful = arrays.matches(part["digits"], _EITHER_MARK) & ~np.isnan(values) & (mark is None)
    doubtful &= arrays.among(part["exponent"], [""])
    return values, doubtful, pc.binary_join_element_wise(part["currency"], part["unit"], nothing)
